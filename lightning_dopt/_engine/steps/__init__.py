"""A step of every local worker, made of the host's own calls."""
