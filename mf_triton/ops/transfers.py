"""Copies arrays to a device and back, and makes threads that are bound to a device."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mf_triton.machine import in_threads

# Both sizes are in bytes. PyTorch never gives pinned memory back, so a large array is uploaded
# PIECE bytes at a time. One thread copies up to FOR_A_THREAD of them.
PIECE, FOR_A_THREAD = 2**25, 2**22


def upload(values: Any, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Copy an array or a list to a device. A small copy is queued, so the host does not wait."""
    if device.type != "cuda":
        return torch.tensor(values, dtype=dtype, device=device)
    if getattr(values, "nbytes", 0) <= FOR_A_THREAD:
        pinned = torch.tensor(values, dtype=dtype, device="cpu").pin_memory()
        return pinned.to(device, non_blocking=True)
    kind = dtype or torch.from_numpy(values[:0].copy()).dtype
    copy, rows = torch.empty(values.shape, dtype=kind, device=device), len(values)
    size = max(1, rows * PIECE // values.nbytes)
    for first in range(0, rows, size):
        copy[first : first + size].copy_(_pinned(values[first : first + size], kind))
    return copy


def _pinned(values: Any, dtype: torch.dtype) -> Tensor:
    """Copy a NumPy array into pinned memory.

    Several threads do the copying, whereas the driver's own copy from ordinary memory uses one.
    """
    pinned = torch.empty(values.shape, dtype=dtype, device="cpu", pin_memory=True)
    parts = -(-values.nbytes // FOR_A_THREAD)
    pairs = zip(np.array_split(pinned.numpy(), parts), np.array_split(values, parts), strict=True)
    in_threads(lambda pair: np.copyto(*pair), pairs)
    return pinned


def download(values: Tensor) -> Tensor:
    """Return a tensor on the host. NumPy allocates the copy, since it asks Linux for huge pages."""
    if values.is_cpu or not values.numel():
        return values.cpu()
    room = torch.from_numpy(np.empty(values.nbytes, np.uint8))
    return room.view(values.dtype).view(values.shape).copy_(values)


def pinned_bytes(size: int) -> int:
    """Return the bytes that PyTorch takes for a pinned buffer, which it rounds up to 2^n."""
    return 1 << max(size - 1, 0).bit_length()


def select_device(device: torch.device) -> None:
    """Make `device` the calling thread's current device.

    A new thread starts on GPU 0, and would otherwise open a context there.
    """
    if device.type == "cuda":
        torch.cuda.set_device(device)


def threads_on(device: torch.device, count: int = 1) -> ThreadPoolExecutor:
    """Return a thread pool whose threads have `device` as their current device."""
    return ThreadPoolExecutor(count, "mf-triton", select_device, (device,))
