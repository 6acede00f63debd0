"""LIBMF, Cornac and Surprise, each timed over its epochs alone."""

import os
import subprocess
import threading
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.csv

from benchmarks.common import Result, rmse, shuffled
from mf_triton.data.dataset import Dataset
from mf_triton.ops.split import HeldOut

# Each peer's penalty is ours on the peer's own scale; their defaults are for five-star ratings.
LIBMF_RATE, SGD_RATE, PENALTY = 0.1, 0.01, 0.05


def write_text(ratings: HeldOut, path: Path, delimiter: str = " ") -> None:
    options = pyarrow.csv.WriteOptions(include_header=False, delimiter=delimiter)
    pyarrow.csv.write_csv(pa.table(ratings._asdict()), path, options)


def libmf(
    dataset: Dataset, k: int, epochs: int, threads: int, program: Path, folder: Path
) -> Result:
    """Its clock starts when it has read its files. Its first epoch trains only 8 factors."""
    train, test = folder / "train.txt", folder / "test.txt"
    penalty = PENALTY * dataset.metadata.deviation
    options = ["-k", k, "-t", epochs, "-s", threads, "-r", LIBMF_RATE, "-l2", penalty, "-p", test]
    command = ["stdbuf", "-oL", program, *options, train, os.devnull]
    seen = {"loaded": 0.0, "peak": 0}
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True) as process:

        def watch() -> None:
            with suppress(psutil.Error):
                while process.poll() is None:
                    if any(file.path in (str(train), str(test)) for file in watched.open_files()):
                        seen["loaded"] = time.perf_counter()
                    seen["peak"] = max(seen["peak"], watched.memory_info().rss)
                    time.sleep(0.05)

        watched, lines = psutil.Process(process.pid), []
        threading.Thread(target=watch, daemon=True).start()
        for line in process.stdout or ():
            lines.append((time.perf_counter(), line.split()))
            if len(lines) > epochs:
                process.kill()  # Writing the model takes long, and is not measured.
    curve = [(at - seen["loaded"], float(fields[2])) for at, fields in lines[1:]]
    seconds = np.diff([at for at, _ in curve]).tolist()
    return {
        "epoch_seconds": seconds,
        "curve": curve,
        "rmse": curve[-1][1],
        "peak_bytes": seen["peak"],
    }


def cornac(dataset: Dataset, k: int, epochs: int, threads: int) -> Result:
    from cornac.data import Dataset as CornacData
    from cornac.models import MF

    (users, items, values), test = shuffled(dataset), dataset.held_out["test"]
    sizes = len(dataset.user_ids), len(dataset.item_ids)
    maps = ({code: code for code in range(size)} for size in sizes)
    data = CornacData(*sizes, *maps, (users.astype(np.int64), items.astype(np.int64), values))
    deviation, spent = dataset.metadata.deviation, []
    for count in (0, epochs):  # A seed would make it use one thread.
        rates = {"learning_rate": SGD_RATE / deviation, "lambda_reg": PENALTY * deviation}
        model, began = MF(k=k, max_iter=count, num_threads=threads, **rates), time.perf_counter()
        model.fit(data)
        spent.append(time.perf_counter() - began)
    products = (model.u_factors[test.users] * model.i_factors[test.items]).sum(1)
    predictions = (
        model.global_mean + model.u_biases[test.users] + model.i_biases[test.items] + products
    )
    error = rmse(predictions, dataset)
    return {
        "epoch_seconds": [(spent[1] - spent[0]) / epochs],
        "curve": [(spent[1], error)],
        "rmse": error,
    }


def surprise(dataset: Dataset, k: int, epochs: int, threads: int) -> Result:
    """It has one thread, whatever is asked."""
    import pandas as pd
    import surprise as library

    reader = library.Reader(rating_scale=(dataset.metadata.low, dataset.metadata.high))
    data = library.Dataset.load_from_df(
        pd.DataFrame(shuffled(dataset)._asdict()), reader
    ).build_full_trainset()
    deviation, began = dataset.metadata.deviation, time.perf_counter()
    model = library.SVD(
        k, epochs, lr_all=SGD_RATE / deviation, reg_all=PENALTY * deviation, random_state=0
    ).fit(data)
    spent, test = time.perf_counter() - began, dataset.held_out["test"]
    error = rmse(
        [model.predict(*pair).est for pair in zip(test.users, test.items, strict=True)], dataset
    )
    return {"epoch_seconds": [spent / epochs], "curve": [(spent, error)], "rmse": error}
