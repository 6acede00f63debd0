"""The scorer, which every list comes from: in training, in evaluation and in `recommend`."""

from typing import TYPE_CHECKING, Any, Protocol

from mf_triton.errors import warn
from mf_triton.scoring.host import HostScorer
from mf_triton.scoring.lists import Filters, Lists, Positions
from mf_triton.storage.matrices import Floats

if TYPE_CHECKING:  # A saved model is scored without PyTorch.
    import torch

WORTH_A_GPU = 2**30  # scores; the CPU is done with fewer before PyTorch has started


class Scorer(Protocol):
    """Keeps the items where they are scored. A score is query . item + the item's bias."""

    def top(self, queries: Any, rows: Positions, n: int, filters: Filters, threads: int) -> Lists:
        """Up to n items for each of some rows of a matrix. A row of -1 counts as zeros.

        Equal scores go to the earlier item. `threads` is for scoring on the CPU.
        """


def make_scorer(
    items: Any, biases: Floats, device: "torch.device | None", *, cosine: bool = False
) -> Scorer:
    """A scorer that runs Triton kernels on a device or, without one, NumPy on the host.

    The items, and later the queries, are a `Matrix` or, on a device, a `DeviceMatrix`. With
    `cosine`, both are scaled to unit length.
    """
    if device is None:
        return HostScorer(items, biases, cosine=cosine)
    from mf_triton.scoring.device import DeviceScorer

    return DeviceScorer(items, biases, device, cosine=cosine)


def scoring_device(backend: str, scores: int) -> "torch.device | None":
    """Where a `backend` setting computes so many scores. None is NumPy on the host."""
    if backend == "cpu" or (backend == "auto" and scores < WORTH_A_GPU):
        return None
    from mf_triton.kernels.devices import triton_device

    device, lack = triton_device(backend)
    if device is None and backend == "triton":  # The model may have been trained elsewhere.
        warn(f"Scoring on the CPU, since backend=triton needs {lack}.")
    return device
