"""``vectorize``: several workers' steps as one, under ``torch.func.vmap``."""
