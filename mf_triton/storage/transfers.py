"""Copying the host's arrays to a device, and threads that work on one."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

MOST_PINNED = 2**22  # bytes in one copy; PyTorch keeps pinned memory once it has had it


def upload(values: Any, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """A copy of an array or a list. A small one is queued, so the host need not wait for a GPU."""
    if device.type != "cuda" or getattr(values, "nbytes", 0) > MOST_PINNED:
        return torch.tensor(values, dtype=dtype, device=device)
    pinned = torch.tensor(values, dtype=dtype, device="cpu").pin_memory()
    return pinned.to(device, non_blocking=True)


def pinned_bytes(size: int) -> int:
    """What PyTorch takes for a pinned buffer of a size, which it rounds up to a power of two."""
    return 1 << max(size - 1, 0).bit_length()


def select_device(device: torch.device) -> None:
    """Make a device this thread's. A new thread starts on GPU 0, and would open a context there."""
    if device.type == "cuda":
        torch.cuda.set_device(device)


def threads_on(device: torch.device, count: int = 1) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(count, "mf-triton", select_device, (device,))
