"""What threads, rounding and memory cost the CPU kernel, and what the processor could do at best.

The cases take an epoch each in turn, in one process, so that a change in the machine's own speed
falls on them alike.
"""

import argparse
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numba import njit

from benchmarks.common import load, record, settings_for
from mf_triton.data.dataset import Dataset
from mf_triton.model.formats import Format
from mf_triton.ops.contract import Span, Step
from mf_triton.ops.cpu.rows import FP32, NARROW, narrow, put, storage_of, wide, zeros
from mf_triton.ops.cpu.vectors import pin, total
from mf_triton.ops.optimisers import Sgd
from mf_triton.settings import TrainSettings
from mf_triton.training.kinds import training_for
from mf_triton.training.preparation import prepare
from mf_triton.training.timers import Timer
from mf_triton.training.trainer import Trainer

K, CPU = 128, torch.device("cpu")
FEW_ROWS = 1024  # on each side: a block's rows then fit a core's L2
Epoch = Callable[[int], object]
Groups = Callable[[int], Sequence[int]]  # some of so many, whose counts ascend


def training(
    dataset: Dataset, contender: str, threads: int, promoted: Groups = lambda _: []
) -> Epoch:
    settings, timer = settings_for(contender, "cpu", TrainSettings(factors=K), threads), Timer(CPU)
    trainer = Trainer(
        prepare(dataset, training_for(settings), CPU, timer), training_for(settings), timer
    )
    for table in trainer.tables.values():
        table.promote(promoted(len(table.ends)))
    return lambda key: trainer.backend.train(Step(Sgd(0.02, 0.04), key=key), Span())


def on_few_rows(dataset: Dataset) -> Dataset:
    """As many ratings, on few rows."""
    return replace(
        dataset,
        offsets=np.linspace(0, len(dataset.values), FEW_ROWS + 1).astype(np.int64),
        items=dataset.items % FEW_ROWS,
        user_ids=dataset.user_ids[:FEW_ROWS],
        item_ids=dataset.item_ids[:FEW_ROWS],
        held_out={},
    )


def bare(format: int, steps: int, threads: int, stochastic: int = 0) -> Epoch:
    """A step's vector instructions alone, on six rows in L1, with no error, bias or lookup."""

    @njit(nogil=True)
    def loop(address: int, count: int, keep: Any, pull: Any) -> Any:
        storage, size = storage_of(K, format, stochastic), 4 * K
        products = zeros(storage)
        for at in range(count):
            p = wide(storage, address + (at & 1) * size)
            q = narrow(storage, address + (2 + (at & 3)) * size + NARROW)
            q_next = narrow(storage, address + (2 + (at + 2 & 3)) * size + NARROW)
            products = zeros(storage)
            for c in range(len(p)):
                p_new, q_new = p[c] + pull * q[c], keep * q[c] + pull * p[c]
                put(p, c, p_new, 0)
                put(q, c, q_new, np.uint32(count))
                products = products + p_new * q_next[c]
                pin(products)
        return total(products)

    def run(_: int) -> None:
        rows = torch.zeros(6, K)  # PyTorch aligns them to cache lines.
        loop(rows.data_ptr(), steps // threads, np.float32(1), np.float32(0))

    pool = ThreadPoolExecutor(threads)
    return lambda _: list(pool.map(run, range(threads)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=40)
    args, dataset = parser.parse_args(), load("synthetic_ml10m")
    threads, ratings, small = args.threads, len(dataset.values), on_few_rows(dataset)
    cases = {
        "fp32, one thread": training(dataset, "fp32", 1),
        "fp32": training(dataset, "fp32", threads),
        "fp32, in L2": training(small, "fp32", threads),
        "fp32, bare": bare(FP32, ratings, threads),
        "fp16, bare": bare(int(Format.FP16), ratings, threads),
        "fp16_sr, bare": bare(int(Format.FP16), ratings, threads, stochastic=1),
        "fp16_sr, in L2": training(small, "mem_quant fp16_sr", threads),
        "fp16, in L2": training(small, "mem_quant", threads),
        "mixed": training(dataset, "mascot", threads, lambda n: range(0, n, 2)),
        "mixed, rare": training(dataset, "mascot", threads, lambda n: range(n // 2)),
        "mixed, popular": training(dataset, "mascot", threads, lambda n: range(n // 2, n)),
        "fp16": training(dataset, "mem_quant", threads),
        "fp16_sr": training(dataset, "mem_quant fp16_sr", threads),
    }
    seconds: dict[str, list[float]] = {name: [] for name in cases}
    for key in range(1 + args.rounds):  # The first round compiles.
        for name, epoch in cases.items():
            began = time.perf_counter()
            epoch(key)
            seconds[name].append(time.perf_counter() - began)
    timed = [{"case": name, "epoch_seconds": spent[1:]} for name, spent in seconds.items()]
    record("costs", {"threads": threads, "ratings": ratings, "cases": timed})


if __name__ == "__main__":
    main()
