"""Training speed on the CPU: every method and the peers, in turn, each in a process of its own."""

import argparse
import tempfile
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

from benchmarks import cpu_peers
from benchmarks.common import Result, load, record, run_isolated, settings_for, time_ours
from mf_triton import MatrixFactorization
from mf_triton.machine import peak_memory
from mf_triton.model.formats import padded_width
from mf_triton.settings import METHODS, TrainSettings

# Every contender runs once at each k. The main ones run longer at the largest, and in rounds.
EPOCHS = {"synthetic_ml10m": (20, 20), "jester": (25, 25), "synthetic_netflix": (3, 10)}
ROUNDS = {"synthetic_ml10m": 5, "jester": 5, "synthetic_netflix": 3}
MAIN = ("fp32", "mem_quant", "mascot", "libmf")
# On the CPU, mascot_naive is mascot.
OURS = (*(method for method in METHODS if method != "mascot_naive"), "mem_quant fp16_sr")
PEERS = {"cornac": cpu_peers.cornac, "surprise": cpu_peers.surprise}


def trials(name: str, args: argparse.Namespace) -> Iterator[tuple[str, int, int]]:
    """(contender, k, epochs). Surprise keeps ratings as Python objects, so it gets only Jester."""
    peers = ["libmf"] * bool(args.libmf) + [
        p for p in PEERS if find_spec(p) and (p != "surprise" or name == "jester")
    ]
    (short, long), largest = EPOCHS[name], max(args.factors)
    for k in args.factors:
        yield from ((c, k, short) for c in (*OURS, *peers) if k < largest or c not in MAIN)
    for _ in range(args.rounds or ROUNDS[name]):
        yield from ((c, largest, long) for c in MAIN if c in (*OURS, *peers))


def measure(
    name: str, contender: str, k: int, epochs: int, args: argparse.Namespace, folder: Path
) -> Result:
    dataset, threads = load(name, args.jester), args.threads
    rows = len(dataset.user_ids) + len(dataset.item_ids)
    if contender == "libmf":
        found = cpu_peers.libmf(dataset, k, epochs, threads, args.libmf, folder)
    elif contender in PEERS:
        found = PEERS[contender](dataset, k, epochs, threads)
    else:
        found = time_ours(
            dataset,
            settings_for(contender, "cpu", TrainSettings(factors=k, epochs=epochs), threads),
        )
    sizes = {
        "peak_bytes": peak_memory(),
        "factor_bytes": rows * padded_width(k) * (8 if contender == "surprise" else 4),
    }
    return (
        {
            "data": name,
            "contender": contender,
            "k": k,
            "threads": threads,
            "ratings": len(dataset.values),
        }
        | sizes
        | found
    )


def prepare_files(name: str, args: argparse.Namespace, folder: Path) -> None:
    dataset = load(name, args.jester)
    if args.libmf:
        cpu_peers.write_text(dataset.triples(), folder / "train.txt")
        cpu_peers.write_text(dataset.held_out["test"], folder / "test.txt")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--libmf", type=Path, help="LIBMF's mf-train, built with AVX")
    parser.add_argument("--jester", type=Path, help="a folder with train.parquet and test.parquet")
    parser.add_argument("--data", nargs="+", choices=EPOCHS, default=list(EPOCHS))
    parser.add_argument("--factors", nargs="+", type=int, default=[32, 64, 128])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int)
    args, results = parser.parse_args(), []
    # Load the compiled set-up code before forking, as LIBMF has its code before its clock starts.
    MatrixFactorization(backend="cpu", threads=1, epochs=1).fit([(0, 0, 1)])
    for name in (name for name in args.data if name != "jester" or args.jester):
        with tempfile.TemporaryDirectory() as folder:
            run_isolated(prepare_files, name, args, Path(folder))
            for trial in trials(name, args):
                results.append(found := run_isolated(measure, name, *trial, args, Path(folder)))
                speed = found["ratings"] * len(found["epoch_seconds"]) / sum(found["epoch_seconds"])
                print(name, *trial, f"{speed / 1e6:.1f} M/s, RMSE {found['rmse']:.4f}", flush=True)
        record("cpu", {"trials": results}, "cornac", "scikit-surprise")


if __name__ == "__main__":
    main()
