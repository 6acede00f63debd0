"""The choice of back end."""

import os
import sys
import warnings
from importlib.util import find_spec

import torch

from mf_triton.errors import DataWarning, UserError
from mf_triton.machine import processor


def choose_backend(wanted: str) -> tuple[str, torch.device]:
    """The back end that a `backend` setting means here, and the device of its tensors."""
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
        warnings.warn(message, DataWarning, stacklevel=1)  # from one place, so it is shown once
    return "cpu", torch.device("cpu")


def triton_device(wanted: str) -> tuple[torch.device | None, str | None]:
    """Where a `backend` setting would run the Triton kernels, or else what they lack."""
    interpreted = os.environ.get("TRITON_INTERPRET") == "1"
    # Triton takes a while to import, and has no driver unless PyTorch or the program gives it one.
    worth_asking = wanted == "auto" and ("triton" in sys.modules or torch.cuda.is_available())
    if wanted != "triton" and (interpreted or not worth_asking):
        return None, None
    if find_spec("triton") is None:
        return None, "Triton, which runs on Linux only"
    if interpreted:
        return torch.device("cpu"), None

    from mf_triton.kernels.triton.device import NoGpuError, active_gpu

    try:
        return active_gpu().device, None
    except NoGpuError as lack:
        return None, str(lack)


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else processor()
