"""Everything that crosses the network. Nothing here imports Lightning."""
