"""`nn.Embedding` beside PyTorch's and FBGEMM's: a training step's cost, and a model's accuracy.

python -m benchmarks.embedding [--data FOLDER]
"""

import argparse
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from importlib.util import find_spec
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchmarks.common import RESULTS, Result, record
from mf_triton import nn, read_ratings
from mf_triton.machine import peak_memory, resident_memory
from mf_triton.model.ids import find
from mf_triton.training.backends import choose_backend, device_name

ROWS, K, BATCH, STEPS, ROUNDS = 10_000_000, 64, 16_384, 100, 3
SEEDS, LR = range(3), 0.05
# For each set: its files' ending, and the epochs and batch size of its model.
SETS = {"ml-latest-small": ("csv", 4, 256), "jester": ("parquet", 3, 2048)}


def trainer(contender: str, rows: int, device: torch.device) -> Callable[[Tensor, Tensor], None]:
    """A function that looks some rows up, and steps them against a gradient."""
    table: Any
    optimiser: Any
    if contender == "fbgemm":
        table, optimiser = fbgemm(rows, device), None
    elif contender == "torch":
        table = torch.nn.Embedding(rows, K, sparse=True, device=device)
        optimiser = torch.optim.Adagrad(table.parameters(), LR)
    else:
        table = nn.Embedding(rows, K, contender, device=device)
        optimiser = nn.RowAdagrad([table], LR)

    def step(indices: Tensor, gradient: Tensor) -> None:
        table(indices).backward(gradient)
        if optimiser:
            optimiser.step()
            optimiser.zero_grad()

    return step


def fbgemm(rows: int, device: torch.device) -> Callable[[Tensor], Tensor]:
    """FBGEMM's table in fp16, with row-wise Adagrad in its backward pass."""
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as tables
    from fbgemm_gpu.split_embedding_configs import EmbOptimType, SparseType

    place = tables.EmbeddingLocation.HOST, tables.ComputeDevice.CPU
    if device.type == "cuda":
        place = tables.EmbeddingLocation.DEVICE, tables.ComputeDevice.CUDA
    table = tables.SplitTableBatchedEmbeddingBagsCodegen(
        [(rows, K, *place)],
        weights_precision=SparseType.FP16,
        optimizer=EmbOptimType.EXACT_ROWWISE_ADAGRAD,
        learning_rate=LR,
    )
    return lambda indices: table(indices, torch.arange(len(indices) + 1, device=device))


def cost(contender: str) -> Result:
    """Time steps on synthetic indices, of which the nth is drawn in proportion to 1 / n."""
    device = choose_backend("auto")[1]
    ranks = (ROWS ** torch.rand(STEPS, BATCH, dtype=torch.float64)).long() - 1
    batches, gradient = (ranks * 7_368_787 % ROWS).to(device), torch.randn(BATCH, K, device=device)
    trainer(contender, 1000, device)(batches[0] % 1000, gradient)  # This loads the kernels.
    idle, step, seconds = resident_memory(), trainer(contender, ROWS, device), []
    for indices in batches:
        began = time.perf_counter()
        step(indices, gradient)
        if device.type == "cuda":
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - began)
    peak = torch.cuda.max_memory_allocated() if device.type == "cuda" else peak_memory() - idle
    return {"seconds": statistics.median(seconds), "peak_bytes": peak, "idle_bytes": idle}


def in_a_new_process(contender: str) -> Result:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(cost, contender).result()


class RowWise(torch.optim.Optimizer):
    """`nn.RowAdagrad`'s rule for PyTorch's sparse embeddings, so that only the format differs."""

    def __init__(self, tables: list[Any]) -> None:
        super().__init__([table.weight for table in tables], {})
        self.state |= {x.weight: {"sum": torch.zeros(len(x.weight))} for x in tables}

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for weight, state in self.state.items():
            assert weight.grad is not None
            gradient = weight.grad.coalesce()
            rows, g = gradient.indices()[0], gradient.values()
            state["sum"][rows] += g.square().mean(1)
            weight[rows] -= LR * g / (state["sum"][rows, None].sqrt() + 1e-10)


def neural_rmse(
    train: list[Tensor], test: list[Tensor], contender: str, epochs: int, size: int, seed: int
) -> Result:
    """Train p.q plus a small network on both rows. All contenders start from the same values."""
    torch.manual_seed(seed)
    (users, items, ratings), tables = train, list[Any]()
    for counts in (users.bincount(), items.bincount()):
        first = 0.05 * torch.randn(len(counts), K)
        if contender == "torch":
            tables.append(torch.nn.Embedding.from_pretrained(first, False, sparse=True))
        else:
            given = counts if contender.endswith("counts") else None
            tables.append(nn.Embedding.from_pretrained(first, False, counts=given))
    network = torch.nn.Sequential(
        torch.nn.Linear(2 * K, 32), torch.nn.ReLU(), torch.nn.Linear(32, 1)
    )
    sparse = RowWise(tables) if contender == "torch" else nn.RowAdagrad(tables, LR)
    optimisers = sparse, torch.optim.Adam(network.parameters(), 1e-3, fused=True)
    mean, deviation = ratings.mean(), ratings.std()

    def predict(users: Tensor, items: Tensor) -> Tensor:
        p, q = tables[0](users), tables[1](items)
        return mean + deviation * ((p * q).sum(1) + network(torch.cat([p, q], 1))[:, 0])

    for _ in range(epochs):
        for batch in torch.randperm(len(ratings)).split(size):
            (predict(users[batch], items[batch]) - ratings[batch]).square().mean().backward()
            for optimiser in optimisers:
                optimiser.step()
                optimiser.zero_grad()
    with torch.no_grad():
        errors = predict(*test[:2]).clamp(ratings.min(), ratings.max()) - test[2]
    sizes = [x.weight.nbytes if contender == "torch" else x.nbytes for x in tables]
    sizes += [state["sum"].nbytes for state in sparse.state.values()]
    return {"rmse": float(errors.square().mean().sqrt()), "bytes": sum(sizes)}


def accuracy(folder: Path, name: str) -> Result:
    """Each contender's RMSE for each seed, on the test ratings whose ids were trained."""
    ending, *schedule = SETS[name]
    train, test = (read_ratings(folder / name / f"{part}.{ending}") for part in ("train", "test"))
    users = find(test.user_ids, train.user_ids)[test.users]
    items = find(test.item_ids, train.item_ids)[test.items]
    known = (users >= 0) & (items >= 0)
    parts = (
        (train.users, train.items, train.values),
        (users[known], items[known], test.values[known]),
    )
    trained, tested = ([*map(torch.tensor, part)] for part in parts)
    epochs, size = map(int, schedule)
    return {
        contender: [neural_rmse(trained, tested, contender, epochs, size, seed) for seed in SEEDS]
        for contender in ("torch", "int8", "int8, counts")
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help=f"with the folders {', '.join(SETS)}")
    parser.add_argument("--out", type=Path, default=RESULTS, help="the folder for the results")
    args = parser.parse_known_args()[0]
    contenders = ["torch", "int8", "fp16"] + ["fbgemm"] * bool(find_spec("fbgemm_gpu"))
    rounds = [{x: in_a_new_process(x) for x in contenders} for _ in range(ROUNDS)]
    backend, device = choose_backend("auto")
    costs = {"rows": ROWS, "device": device_name(device), "rounds": rounds}
    name = "embedding" if backend == "cpu" else "gpu_embedding"
    record(name, costs, "fbgemm-gpu", "fbgemm-gpu-cpu", folder=args.out)
    if args.data:
        record(
            "embedding_accuracy",
            {"sets": {x: accuracy(args.data, x) for x in SETS}},
            folder=args.out,
        )


if __name__ == "__main__":
    main()
