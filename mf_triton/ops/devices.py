"""Find the device, if any, on which the Triton kernels can run."""

import os
import sys
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

import torch

from mf_triton.model.host import HostScorer
from mf_triton.model.lists import ScorerMaker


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

    from mf_triton.ops.triton.device import NoGpuError, active_gpu

    try:
        return active_gpu().device, None
    except NoGpuError as lack:
        return None, str(lack)


def takes_triton(device: torch.device) -> bool:
    """Return whether tensors on this device go to the Triton kernels, and not to the CPU's."""
    return device.type != "cpu"


def kernels_on(device: torch.device, name: str) -> ModuleType:
    """Import and return the module of this name, from the back end for tensors on a device."""
    return import_module(f"mf_triton.ops.{'triton' if takes_triton(device) else 'cpu'}.{name}")


@cache
def scorer_on(device: torch.device | None) -> ScorerMaker:
    """Return the kind of scorer that runs Triton kernels on `device`, or NumPy if that is None.

    On a device, the items and the queries may be a `DeviceMatrix` as well as a `Matrix`.
    """
    if device is None:
        return HostScorer
    from mf_triton.ops.triton.scorer import DeviceScorer

    return partial(DeviceScorer, device=device)
