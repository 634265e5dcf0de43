"""Labels for ``torch.profiler``."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.profiler import record_function


def label(name: str) -> AbstractContextManager[Any]:
    """Only while a profiler runs: a label costs a few percent of a small model's step."""
    return record_function(f"dopt::{name}") if torch.autograd._profiler_enabled() else nullcontext()
