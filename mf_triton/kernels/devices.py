"""Find the device, if any, on which the Triton kernels can run."""

import os
import sys
from importlib.util import find_spec

import torch


def triton_device(wanted: str) -> tuple[torch.device | None, str | None]:
    """Return the device on which the `backend` setting would run Triton, and what is missing.

    The result is (device, None) if the kernels can run, and (None, a description of what they need)
    if they cannot. It is (None, None) if Triton was not tried.
    """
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
