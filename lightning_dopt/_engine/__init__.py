"""Workers, their data, their exchanges and their checkpoints. Nothing here imports Lightning."""
