"""``python -m lightning_dopt.check`` tries this machine, alone or under torchrun or SLURM. Nothing here is public."""
