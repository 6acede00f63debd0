"""The files that a finished run leaves in its folder."""

import json
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import torch

from mf_triton.data.dataset import Dataset
from mf_triton.data.splits import is_random
from mf_triton.errors import warn
from mf_triton.experiment.folder import FIGURE_FILE, RunFolder
from mf_triton.files import replacing, write_csv, write_text
from mf_triton.machine import peak_memory, versions
from mf_triton.model.base import Model
from mf_triton.model.file import FILE_NAME, save_model
from mf_triton.parameters import params_of
from mf_triton.pieces import Arrays
from mf_triton.reports.groups import draw_groups, group_table
from mf_triton.runs import GROUPS_FILE, METRICS_FILE, METRICS_VERSION, Run, training_seconds
from mf_triton.training.backends import device_name
from mf_triton.training.kind import Record
from mf_triton.training.methods.definitions import DEFINITIONS
from mf_triton.training.timers import Timer
from mf_triton.training.trainer import Trainer


class Outcome(NamedTuple):
    """What the results say of a training. It holds none of the trainer's large arrays."""

    metrics: dict[str, Any]
    groups: list[tuple[Any, ...]]  # the rows of `groups.csv`
    history: list[Record]

    @classmethod
    def of(cls, run: Run, dataset: Dataset, trainer: Trainer, histograms: Arrays) -> "Outcome":
        """Take it from a trainer that has finished. `histograms` is that of `group_table`."""
        groups = [*group_table(trainer, histograms)]
        return cls(_metrics(run, dataset, trainer), groups, trainer.history)


def write_results(
    run: Run, folder: RunFolder, dataset: Dataset, model: Model, outcome: Outcome, timer: Timer
) -> tuple[dict[str, Any], list[Path]]:
    """Write and publish the model, the metrics, the groups and any held-out data asked for.

    Returns the metrics and the published paths, with the model first and without the held-out data.
    """
    names, staging = [FILE_NAME, METRICS_FILE, GROUPS_FILE], folder.staging
    save_model(staging / FILE_NAME, model, params_of(run.settings))
    for name in dataset.held_out if run.settings.save_held_out else ():
        _write_parquet(dataset.as_table(name), staging / f"{name}.parquet")
    metrics = outcome.metrics | _costs(timer)
    if dataset.features:  # Features give the model more rows than were trained.
        metrics["factor_bytes"] = model.factor_bytes()
    write_csv(staging / GROUPS_FILE, outcome.groups)
    if any("group_bits/user/000" in record for record in outcome.history):
        try:
            drawn = draw_groups(outcome.history)
        except Exception as error:  # A failure in matplotlib must not lose the model.
            warn(f"groups.svg was not drawn ({error}).")
        else:
            names.append(FIGURE_FILE)
            write_text(staging / FIGURE_FILE, drawn)
    metrics |= {"files": folder.checksums(), "epochs": outcome.history}
    write_text(staging / METRICS_FILE, json.dumps(metrics, indent=1, allow_nan=False) + "\n")
    folder.publish()
    return metrics, [run.folder / name for name in names]


def _costs(timer: Timer) -> dict[str, Any]:
    """Return the seconds and the peaks of memory so far."""
    seconds, device = timer.state_dict(), timer.device
    on_gpu = torch.cuda.max_memory_allocated(device) if device.type == "cuda" else None
    return {
        "peak_memory_bytes": peak_memory(),
        "peak_gpu_bytes": on_gpu,
        "seconds": seconds,
        "training_seconds": training_seconds(seconds),
    }


def _write_parquet(table: pa.Table, path: Path) -> None:
    import pyarrow.parquet as pq

    with replacing(path) as temporary:
        pq.write_table(table, temporary)


def _metrics(run: Run, dataset: Dataset, trainer: Trainer) -> dict[str, Any]:
    """Return the entries of `metrics.json` that come from the settings, data and trainer."""
    settings, kept, seconds = run.settings, trainer.kept(), trainer.timer.state_dict()
    method, device = DEFINITIONS[settings.method.name], trainer.tables["user"].device
    metric, updating = trainer.loss.metric, seconds["update"] + seconds.get("exchange", 0)
    return {
        "format_version": METRICS_VERSION,
        "name": run.name,
        "method": settings.method.name,
        "precision": method.precision_run(settings.precision),
        "precision_unused": method.unused(settings.precision) or None,
        "backend": trainer.backend.name,
        "device": {"name": device_name(device), "type": device.type, **trainer.backend.details},
        "metric": metric,
        **{f"{part}_{metric}": kept.get(f"{part}_{metric}") for part in ("test", "valid")},
        "kept_epoch": kept["epoch"],
        "updates_per_second": trainer.ratings * len(trainer.history) / updating,
        "resumed": "resuming" in seconds,
        "factor_bytes": kept["factor_bytes"],
        "fp32_share": kept["fp32_share"],
        "int8_share": kept.get("int8_share", 0.0),
        "resident_bytes": trainer.resident_bytes,
        "data": dataset.sizes(),
        "split_is_random": is_random(settings.dataset),
        "columns": dataset.metadata.columns,
        "settings": asdict(replace(settings, method=method.complete(settings))),
        "versions": versions(),
        "initial": trainer.initial,
    }
