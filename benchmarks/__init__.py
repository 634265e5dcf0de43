"""Benchmarks. Run each from the repository's root, as ``python -m benchmarks.NAME``."""

import os

# Before torch loads: every contender is a forked process, and several share the cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # c10d warns of every host that has no name
