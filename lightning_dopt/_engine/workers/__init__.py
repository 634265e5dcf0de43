"""The state of the workers, and how one module stands for each in turn."""
