"""Each worker's share of the data. Nothing here imports Lightning."""
