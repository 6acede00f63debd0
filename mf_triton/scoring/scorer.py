"""The scorer interface, which makes the top-N lists in training, evaluation and `recommend`."""

from typing import TYPE_CHECKING, Any, Protocol

from mf_triton.errors import warn
from mf_triton.scoring.host import HostScorer
from mf_triton.scoring.lists import Filters, Lists, Positions
from mf_triton.storage.matrices import Floats

if TYPE_CHECKING:  # A saved model is scored without PyTorch.
    import torch

# The CPU computes fewer scores than this in less time than PyTorch takes to start.
WORTH_A_GPU = 2**30


class Scorer(Protocol):
    """Finds the best items for queries, and keeps the items on the device that scores them.

    A score is the inner product of the query and the item, plus the item's bias.
    """

    def top(self, queries: Any, rows: Positions, n: int, filters: Filters, threads: int) -> Lists:
        """Return up to n items for each of the given rows of `queries`.

        `queries` is a `Matrix` or, on a device, a `DeviceMatrix`. A row of -1 counts as zeros. Ties
        go to the earlier item. `threads` applies only to scoring on the CPU.
        """


def make_scorer(
    items: Any, biases: Floats, device: "torch.device | None", *, cosine: bool = False
) -> Scorer:
    """Return a scorer that runs Triton kernels on `device`, or NumPy if `device` is None.

    The items, and later the queries, are a `Matrix` or, on a device, a `DeviceMatrix`. With
    `cosine`, both are scaled to unit length.
    """
    if device is None:
        return HostScorer(items, biases, cosine=cosine)
    from mf_triton.scoring.device import DeviceScorer

    return DeviceScorer(items, biases, device, cosine=cosine)


def scoring_device(backend: str, scores: int) -> "torch.device | None":
    """Return the device on which to compute this many scores, or None for NumPy on the CPU.

    `backend` is the setting of that name. With "auto", small jobs stay on the CPU.
    """
    if backend == "cpu" or (backend == "auto" and scores < WORTH_A_GPU):
        return None
    from mf_triton.kernels.devices import triton_device

    device, lack = triton_device(backend)
    if device is None and backend == "triton":  # The model may have been trained elsewhere.
        warn(f"Scoring on the CPU, since backend=triton needs {lack}.")
    return device
