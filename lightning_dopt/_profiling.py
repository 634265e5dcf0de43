"""Labels for ``torch.profiler``."""

from collections.abc import Callable
from contextlib import AbstractContextManager

import torch

label: Callable[[str], AbstractContextManager[None]] = torch._C._profiler._RecordFunctionFast
"""Unlike ``record_function``, which takes a few percent of a small model's step, it is free while no profiler runs."""
