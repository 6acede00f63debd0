"""The GPU baselines: our own CUDA Hogwild, a PyTorch embedding loop, and the published programs."""

import re
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from benchmarks.common import Result, rmse, shuffled
from benchmarks.cpu_peers import write_text
from mf_triton.data.dataset import Dataset
from mf_triton.settings import RECIPES, TrainSettings
from mf_triton.training.schedules import Schedule
from mf_triton.training.timers import Timer

CUDA_SOURCE = Path(__file__).with_name("hogwild.cu")
WARPS_PER_BLOCK = 4
BATCH = 2**16  # ratings in a step of the PyTorch loop
PUBLISHED_VERSIONS = {"mascot": 1, "muppet": 3, "fp32": 5}  # the program's `-v` for each method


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


def published_mascot(program: Path, dataset: Dataset, lanes: int) -> Iterator[tuple[str, Result]]:
    """The published `quantized_mf` with the paper's settings, for each of `PUBLISHED_VERSIONS`.

    It times its own updates, and prints each epoch's number, rate and test RMSE.
    """
    paper = RECIPES["paper"]
    with tempfile.TemporaryDirectory() as name:
        write_text(shuffled(dataset), Path(name, "train"), "\t")
        write_text(dataset.held_out["test"], Path(name, "test"), "\t")
        options = {"i": "train", "y": "test", "o": "model", "wg": lanes, "bl": 128}
        options |= {"k": paper.factors, "l": paper.epochs, "a": paper.lr, "d": paper.decay}
        options |= {"b": paper.reg, "ug": 100, "ig": 100, "e": 20, "s": 0.05, "it": 2}
        for method, version in PUBLISHED_VERSIONS.items():
            output = _output(program, options | {"v": version}, name)
            (microseconds,) = re.findall(r"(?:update|avg) per epoch\)? *: (\S+)", output)
            (error,) = re.findall(rf"(?m)^{paper.epochs} \S+ (\S+)$", output)
            found = {"epoch_seconds": [float(microseconds) / 1e6], "rmse": float(error)}
            yield method, found | {"lanes": lanes}


def published_cumf(program: Path, dataset: Dataset, lanes: int) -> Result:
    """The published `cumf_sgd` with the MASCOT paper's settings. It reports no RMSE.

    An epoch's time is that of a long run less that of a short one, which cancels the loading.
    """
    paper, spent = RECIPES["paper"], []
    options = {"k": paper.factors, "a": paper.lr, "l": paper.reg, "b": paper.decay, "s": lanes}
    with tempfile.TemporaryDirectory() as name:
        np.rec.fromarrays(list(shuffled(dataset))).tofile(Path(name, "train"))
        for epochs in (1, paper.epochs):
            began = time.perf_counter()
            _output(program, options | {"t": epochs}, name, "train", "model")
            spent.append(time.perf_counter() - began)
    seconds = (spent[1] - spent[0]) / (paper.epochs - 1)
    return {"epoch_seconds": [seconds], "rmse": None, "lanes": lanes}


def _output(program: Path, options: Mapping[str, object], folder: str, *files: str) -> str:
    flags = (word for key, value in options.items() for word in (f"-{key}", str(value)))
    return subprocess.check_output([program.absolute(), *flags, *files], cwd=folder, text=True)
