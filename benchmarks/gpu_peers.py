"""The GPU baselines: our own CUDA Hogwild, a PyTorch embedding loop, and the published programs."""

import re
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from benchmarks.common import Result, rmse, shuffled
from benchmarks.cpu_peers import write_text
from mf_triton.data.dataset import Dataset
from mf_triton.objective.schedules import Schedule
from mf_triton.settings import RECIPES, TrainSettings
from mf_triton.training.timers import Timer

CUDA_SOURCE = Path(__file__).with_name("hogwild.cu")
WARPS_PER_BLOCK = 4
BATCH = 2**16  # ratings in a step of the PyTorch loop


class Baselines:
    """Models without biases, on standardised ratings that are shuffled once."""

    def __init__(self, dataset: Dataset, device: torch.device) -> None:
        self.dataset, self.device = dataset, device
        order = torch.randperm(len(dataset.values), device=device)
        users, items, values = (torch.tensor(x, device=device)[order] for x in dataset.triples())
        self.columns = users, items, (values - dataset.metadata.mean) / dataset.metadata.deviation

    def cuda(self, train: TrainSettings, half: bool, warps: int) -> Result:
        import cupy

        kernel = cupy.RawKernel(
            CUDA_SOURCE.read_text(), "hogwild", cuda_options(train.factors, half)
        )
        kernel.compile()

        def epoch(p: Tensor, q: Tensor, lr: float) -> None:
            users, items, values, p_at, q_at = (
                np.uint64(x.data_ptr()) for x in (*self.columns, p, q)
            )
            count, rates = np.int64(len(self.columns[0])), map(np.float32, (lr, train.reg))
            kernel(
                (warps // WARPS_PER_BLOCK,),
                (32 * WARPS_PER_BLOCK,),
                (users, items, values, count, p_at, q_at, *rates),
            )

        return self._time(epoch, train, torch.float16 if half else torch.float32) | {"lanes": warps}

    def pytorch(self, train: TrainSettings) -> Result:
        """Sparse embeddings and SGD. A batch sums its gradients, so its rate must be lower."""

        def epoch(p: Tensor, q: Tensor, lr: float) -> None:
            tables = [
                torch.nn.Embedding.from_pretrained(x, freeze=False, sparse=True) for x in (p, q)
            ]
            optimiser = torch.optim.SGD([table.weight for table in tables], lr / 10)
            for users, items, values in zip(*(x.split(BATCH) for x in self.columns), strict=True):
                x, y = tables[0](users), tables[1](items)
                loss = (values - (x * y).sum(1)).square().sum() + train.reg * (
                    x.square() + y.square()
                ).sum()
                optimiser.zero_grad()
                (loss / 2).backward()
                optimiser.step()

        return self._time(epoch, train, torch.float32)

    def _time(
        self,
        epoch: Callable[[Tensor, Tensor, float], None],
        train: TrainSettings,
        dtype: torch.dtype,
    ) -> Result:
        dataset, seconds = self.dataset, []
        p, q = (
            (torch.randn(len(ids), train.factors, device=self.device) * train.init_scale).to(dtype)
            for ids in (dataset.user_ids, dataset.item_ids)
        )
        for index in range(train.epochs):
            with (timer := Timer(self.device))("update"):
                epoch(p, q, Schedule(train).rate(index))
            seconds.append(timer.seconds["update"])
        users, items, _ = (torch.tensor(x, device=self.device) for x in dataset.held_out["test"])
        products = (p[users].float() * q[items].float()).sum(1).cpu().numpy()
        error = rmse(dataset.metadata.mean + dataset.metadata.deviation * products, dataset)
        return {"epoch_seconds": seconds, "rmse": error, "factor_bytes": p.nbytes + q.nbytes}


def cuda_options(k: int, half: bool) -> tuple[str, ...]:
    return f"-DK={k}", f"-DHALF={int(half)}", "--std=c++17"


def published(kind: str, program: Path, dataset: Dataset, lanes: int) -> Result:
    """MASCOT's `quantized_mf` or `cumf_sgd` at k = 128, with the paper's settings.

    An epoch's time is that of a long run less that of a short one, which cancels the loading.
    The RMSE is the last that the program prints, if it prints any.
    """
    paper, spent = RECIPES["paper"], []
    with tempfile.TemporaryDirectory() as name:
        train, test, model = (Path(name, file) for file in ("train", "test", "model"))
        if kind == "mascot":
            write_text(shuffled(dataset), train, "\t")
            write_text(dataset.held_out["test"], test, "\t")
        else:
            np.rec.fromarrays(list(shuffled(dataset))).tofile(train)
        for epochs in (1, paper.epochs):
            options: dict[str, list[Any]] = {
                "mascot": [
                    *("-i", train, "-y", test, "-o", model, "-wg", lanes, "-bl", 128, "-l", epochs)
                ]
                + [
                    *(
                        "-d",
                        paper.decay,
                        "-ug",
                        100,
                        "-ig",
                        100,
                        "-e",
                        20,
                        "-s",
                        0.05,
                        "-it",
                        2,
                        "-v",
                        1,
                    )
                ],
                "cumf": [
                    "-t",
                    epochs,
                    "-l",
                    paper.reg,
                    "-b",
                    paper.decay,
                    "-s",
                    lanes,
                    train,
                    model,
                ],
            }
            began = time.perf_counter()
            output = subprocess.check_output(
                list(map(str, [program, "-k", 128, "-a", paper.lr, *options[kind]])), text=True
            )
            spent.append(time.perf_counter() - began)
    printed = re.findall(r"rmse\D{0,9}(\d+\.\d+)", output, re.IGNORECASE)
    seconds = (spent[1] - spent[0]) / (paper.epochs - 1)
    return {
        "epoch_seconds": [seconds],
        "rmse": float(printed[-1]) if printed else None,
        "lanes": lanes,
    }
