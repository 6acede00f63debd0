"""The choice of back end."""

import warnings

import torch

from mf_triton.errors import DataWarning, UserError
from mf_triton.machine import processor
from mf_triton.ops.devices import triton_device


def choose_backend(wanted: str) -> tuple[str, torch.device]:
    """Return the name and the device of the back end that a `backend` setting selects here."""
    device, lack = triton_device(wanted)
    if device is not None:
        return "triton", device
    if wanted == "triton":
        raise UserError(
            f"backend=triton needs {lack}. Use backend=cpu, or set TRITON_INTERPRET=1 to test the "
            "kernels, very slowly, without a GPU."
        )
    if lack and torch.cuda.is_available():
        message = f"Training on the CPU, since the GPU back end needs {lack}."
        # With stacklevel=1 the warning always comes from this line, so it is shown only once.
        warnings.warn(message, DataWarning, stacklevel=1)
    return "cpu", torch.device("cpu")


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else processor()
