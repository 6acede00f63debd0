"""Checks of a caller's tensors. They come before any kernel, so a mistake changes nothing."""

from typing import Any

import torch
from torch import Tensor

from mf_triton.errors import OutOfRangeError, UserError
from mf_triton.model.formats import MOST_FACTORS

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
NUMBERS = (*FLOATS, torch.float64)
INDICES = (torch.int64, torch.int32)
MOST_ROWS = 2**29  # The GPU's kernels keep a row's format in the other bits of an int32.


def check_tensor(
    name: str,
    tensor: Any,
    dtypes: tuple[torch.dtype, ...],
    shape: tuple[int | None, ...] | None = None,
    device: torch.device | None = None,
) -> None:
    """Raise unless this is a dense tensor as described. A size of None may be any."""
    if not isinstance(tensor, Tensor) or tensor.layout != torch.strided:
        found = tensor.layout if isinstance(tensor, Tensor) else type(tensor).__name__
        raise UserError(f"{name} must be a dense tensor, and not {found}.")
    if tensor.dtype not in dtypes:
        raise UserError(f"{name} is {tensor.dtype}, and must be {' or '.join(map(str, dtypes))}.")
    sizes = zip(tensor.shape, shape or (), strict=False)
    if shape and (tensor.ndim != len(shape) or any(x not in (None, own) for own, x in sizes)):
        wanted = ", ".join("any" if size is None else str(size) for size in shape)
        raise UserError(f"{name} has the shape {tuple(tensor.shape)}, and must have ({wanted}).")
    check_device(name, tensor.device, device)


def check_device(name: str, device: torch.device, wanted: torch.device | None = None) -> None:
    if wanted is not None and device != wanted:
        raise UserError(f"{name} is on {device}, and must be on {wanted} with the rest.")
    if device.type not in ("cpu", "cuda"):
        raise UserError(f"{name} is on {device}. The kernels run on the CPU and on NVIDIA GPUs.")


def check_size(name: str, rows: int, factors: int) -> None:
    if rows > MOST_ROWS or not 0 < factors <= MOST_FACTORS:
        raise UserError(
            f"{name} has {rows:,} rows of {factors:,} values. The kernels take up to "
            f"{MOST_ROWS:,} rows, of 1 to {MOST_FACTORS:,} values."
        )


def check_writable(name: str, tensor: Tensor) -> None:
    """Raise unless a kernel may change the tensor in place."""
    if not tensor.is_contiguous():
        raise UserError(
            f"{name} has the strides {tensor.stride()}, and must be contiguous to change in place."
        )
    if tensor.requires_grad and torch.is_grad_enabled():
        raise UserError(f"{name} requires a gradient. Change it under torch.no_grad().")


def check_indices(name: str, indices: Tensor, rows: int) -> None:
    """Raise unless every index is one of that many rows."""
    low, high = torch.stack(indices.aminmax()).tolist() if indices.numel() else (0, -1)
    if low < 0 or high >= rows:
        wrong = low if low < 0 else high
        raise OutOfRangeError(f"{name} has the index {wrong}, out of range for {rows:,} rows.")


def check_finite(name: str, values: Tensor) -> None:
    if values.numel() and not torch.stack(values.aminmax()).isfinite().all():
        raise UserError(f"{name} has values that are infinite or NaN.")
