"""The choice of back end, and the interface that both have."""

import os
from importlib.util import find_spec
from typing import Any, Protocol

import torch
from torch import Tensor

from mf_triton.errors import UserError
from mf_triton.machine import processor, usable_cores
from mf_triton.precision.methods import DEFINITIONS
from mf_triton.precision.step import Pairs, Span, Step, Tally, Workload
from mf_triton.precision.tables import FactorTable
from mf_triton.settings import Settings

OLDEST_GPU = (8, 0)  # the kernels are compiled and checked for this and later


class Backend(Protocol):
    name: str
    details: dict[str, Any]

    def compile(self, step: Step) -> None:
        """Make ready the kernels for a step on the tables as they are."""

    def train(self, step: Step, span: Span) -> Tally:
        """Take one step on each rating of a span."""

    def count_steps(self, side: str, step: Step, span: Span) -> Tensor:
        """How many steps each row of a side takes in a span."""

    def evaluate(self, pairs: Pairs) -> tuple[float, float]:
        """The sum of the pairs' squared errors, and that of their rows' squared norms."""


def choose_backend(wanted: str) -> tuple[str, torch.device]:
    """The back end that a `backend` setting means here, and the device of its tensors."""
    if wanted == "cpu":
        return "cpu", torch.device("cpu")
    has_triton = find_spec("triton") is not None
    has_gpu = torch.cuda.is_available() and torch.cuda.get_device_capability() >= OLDEST_GPU
    interpreted = os.environ.get("TRITON_INTERPRET") == "1"
    if has_triton and has_gpu and not interpreted:
        return "triton", torch.device("cuda", torch.cuda.current_device())
    if wanted == "auto":
        return "cpu", torch.device("cpu")
    if not has_triton:
        raise UserError("backend=triton needs Triton, which runs on Linux only. Use backend=cpu.")
    if not interpreted:
        raise UserError(
            "backend=triton needs an NVIDIA GPU (Ampere or newer), and PyTorch finds none. Use "
            "backend=cpu, or set TRITON_INTERPRET=1 to test the kernels, very slowly, without one."
        )
    return "triton", torch.device("cpu")


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else processor()


def make_backend(
    users: FactorTable, items: FactorTable, work: Workload, settings: Settings, seed: int
) -> Backend:
    train = settings.train
    if choose_backend(settings.backend)[0] == "cpu":
        from mf_triton.cpu.backend import CpuBackend

        return CpuBackend(
            users, items, work, train.run_length, settings.threads or usable_cores(), seed
        )

    from mf_triton.kernels.backend import TritonBackend

    return TritonBackend(
        *(users, items, work, train.run_length, seed),
        overwrite=train.conflicts == "overwrite",
        index_cache=DEFINITIONS[settings.method.name].index_cache,
        lanes=train.lanes,
        warps=train.warps,
    )
