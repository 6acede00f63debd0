"""What a GPU's user waits for: a whole `fit`, by phase, and the top 10 for all users."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from benchmarks.common import Result
from mf_triton import MatrixFactorization
from mf_triton.data.assembly import assemble
from mf_triton.data.inputs import as_ratings
from mf_triton.data.ratings import Ratings
from mf_triton.model.lists import Filters
from mf_triton.ops.device_matrices import DeviceMatrix
from mf_triton.ops.devices import scorer_on
from mf_triton.training.fitting import prepared, run
from mf_triton.training.kinds import training_for
from mf_triton.training.trainer import Trainer

N = 10
PEER_BLOCK = 2**28  # scores in each of PyTorch's products


def timed(function: Callable[[], Any], rounds: int) -> tuple[list[float], Any]:
    """The seconds of each call, and the last one's result, which must be on the host."""
    seconds, result = [], None
    for _ in range(rounds):
        result, began = None, time.perf_counter()
        result = function()
        seconds.append(time.perf_counter() - began)
    return seconds, result


def time_fit(model: MatrixFactorization, ratings: Ratings, rounds: int) -> Result:
    """Fit a data frame, with compiling and then without; and once more, a step at a time."""
    frame = ratings.to_arrow().to_pandas()
    (first, *later), _ = timed(lambda: model.fit(frame), 1 + rounds)
    settings = model._settings()
    (reading,), read = timed(lambda: as_ratings(frame, to_assemble=True), 1)
    (assembling,), dataset = timed(lambda: assemble(read), 1)
    began = time.perf_counter()
    shard, timer = prepared(dataset, training_for(settings))
    run(Trainer(shard, training_for(settings), timer), dataset, None)
    rest = time.perf_counter() - began - sum(timer.seconds.values())
    return {
        "ratings": len(ratings),
        "first_seconds": first,
        "seconds": statistics.median(later),
        "phases": {"reading": reading, "assembling": assembling, **timer.seconds, "rest": rest},
    }


def time_top_n(model: MatrixFactorization, device: torch.device, rounds: int) -> Result:
    """Every contender ends with its lists on the host. All but `recommend` start on the device."""
    factors = model._model
    users, scorer = (
        DeviceMatrix.of_matrix(factors.users.factors, device),
        factors.items.scorer(scorer_on(device)),
    )
    rows = np.arange(len(factors.users.ids))
    unseen = Filters(left_out=[factors.rated_by(rows)])
    contenders = {
        "fused": lambda: scorer.top(users, rows, N, Filters(), 1).items,
        "torch fp32": _with_torch(model, device, torch.float32),
        "torch fp16": _with_torch(model, device, torch.float16),
        "fused, unseen": lambda: scorer.top(users, rows, N, unseen, 1),
        "recommend": lambda: model.recommend(n=N),
    }
    seconds, lists, peaks = {}, {}, {}
    for name, function in contenders.items():
        held = _reset_peak(device)
        spent, lists[name] = timed(function, 1 + rounds)
        seconds[name] = statistics.median(spent[1:])
        peaks[name] = torch.cuda.max_memory_allocated() - held if device.type == "cuda" else 0
    same = {x: float(np.mean(lists[x] == lists["torch fp32"])) for x in ("fused", "torch fp16")}
    shape = {"users": len(rows), "items": len(factors.items.ids)}
    return shape | {"seconds": seconds, "working_bytes": peaks, "same_as_fp32": same}


def _with_torch(
    model: MatrixFactorization, device: torch.device, dtype: torch.dtype
) -> Callable[[], Any]:
    """`torch.topk` of a matrix product, for a block of users at a time."""
    users, items = model._model.users, model._model.items
    p, q, biases = (
        torch.tensor(x, device=device).to(dtype)
        for x in (users.factors[:], items.factors[:], items.biases)
    )

    def lists() -> Any:
        found = [torch.addmm(biases, x, q.T).topk(N) for x in p.split(PEER_BLOCK // len(q))]
        _, columns = (torch.cat(parts).cpu() for parts in zip(*found, strict=True))
        return columns.numpy().ravel()

    return lists


def _reset_peak(device: torch.device) -> int:
    if device.type != "cuda":
        return 0
    torch.cuda.reset_peak_memory_stats()
    return torch.cuda.memory_allocated()
