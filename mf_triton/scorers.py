"""The choice between making lists on the CPU and on a GPU. Only the second imports PyTorch."""

from functools import partial

from mf_triton.errors import warn
from mf_triton.machine import usable_cores
from mf_triton.model.base import Model
from mf_triton.model.host import HostScorer
from mf_triton.model.lists import ScorerMaker
from mf_triton.model.ranker import Ranker

# The CPU computes fewer scores than this in less time than PyTorch takes to start.
WORTH_A_GPU = 2**30


def ranker_for(model: Model, backend: str, threads: int | None) -> Ranker:
    """Return what makes a model's lists, given the settings `backend` and `threads`."""
    return Ranker(model, usable_cores(threads), partial(scorer_for, backend))


def scorer_for(backend: str, scores: int) -> ScorerMaker:
    """Return the kind of scorer for this many scores. With "auto", small jobs stay on the CPU."""
    if backend == "cpu" or (backend == "auto" and scores < WORTH_A_GPU):
        return HostScorer
    from mf_triton.ops.devices import scorer_on, triton_device

    device, lack = triton_device(backend)
    if device is None and backend == "triton":  # The model may have been trained elsewhere.
        warn(f"Scoring on the CPU, since backend=triton needs {lack}.")
    return scorer_on(device)
