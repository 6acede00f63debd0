"""The files that a finished run leaves in its folder."""

import json
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from mf_triton.data.dataset import Dataset, HeldOut
from mf_triton.data.ids import find
from mf_triton.errors import warn
from mf_triton.experiment import aside
from mf_triton.experiment.groups import draw_groups, group_table
from mf_triton.experiment.run import GROUPS_FILE, METRICS_FILE, Run, training_seconds
from mf_triton.files import replacing, write_csv, write_text
from mf_triton.machine import peak_memory, usable_cores, versions
from mf_triton.methods.definitions import DEFINITIONS
from mf_triton.model.factors import Factors
from mf_triton.model.file import FILE_NAME, save_model
from mf_triton.model.fitting import as_factors
from mf_triton.model.metrics import BASELINE, evaluate
from mf_triton.model.params import params_of
from mf_triton.model.ranking import Ranker
from mf_triton.scoring.quality import METRICS, baseline_key
from mf_triton.storage.matrices import Snapshot
from mf_triton.storage.tables import SIDES
from mf_triton.training.backends import device_name
from mf_triton.training.trainer import Trainer

FORMAT_VERSION = 1


def write_results(
    run: Run,
    dataset: Dataset,
    trainer: Trainer,
    trained: dict[str, Snapshot],
    extra: dict[str, Any],
) -> tuple[dict[str, Any], list[Path]]:
    """Write the model, the metrics and the groups. Returns the metrics and the files."""
    files = [run.folder / FILE_NAME, run.folder / METRICS_FILE]
    model = as_factors(dataset, trained, trainer)
    save_model(files[0], model, params_of(run.settings))
    with trainer.timer("evaluation"):
        parts = _with_cold_rows(model, dataset) if dataset.features else dataset.held_out
        if model.ranks:
            extra = _list_metrics(model, parts, trainer) | extra
        elif dataset.features:
            extra = {f"{x}_rmse": _rmse(model, part, trainer) for x, part in parts.items()} | extra
    for name in dataset.held_out if run.settings.save_held_out else ():
        _write_parquet(dataset.as_table(name), run.folder / f"{name}.parquet")
    metrics = _metrics(run, dataset, trainer) | extra | {"epochs": trainer.history}
    write_text(files[1], json.dumps(metrics, indent=1, allow_nan=False) + "\n")
    files.append(run.folder / GROUPS_FILE)
    write_csv(files[-1], group_table(trainer, {side: model.counts(side) for side in SIDES}))
    if any("group_bits/user/000" in record for record in trainer.history):
        try:
            drawn = aside.call(partial(draw_groups, trainer.history))
        except aside.CallError as error:
            warn(f"groups.svg was not drawn ({error}).")
        else:
            files.append(run.folder / "groups.svg")
            write_text(files[-1], drawn)
    return metrics, files


def _write_parquet(table: pa.Table, path: Path) -> None:
    import pyarrow.parquet as pq

    with replacing(path) as temporary:
        pq.write_table(table, temporary)


def _with_cold_rows(model: Factors, dataset: Dataset) -> dict[str, HeldOut]:
    """The held-out parts, by position in a model that knows more ids than training did."""
    parts = {}
    for name, part in dataset.held_out.items():
        table = dataset.as_table(name)
        users, items = (find(table[x].combine_chunks(), model.side(x).ids) for x in SIDES)
        parts[name] = HeldOut(users, items, part.values)
    return parts


def _rmse(model: Factors, part: HeldOut, trainer: Trainer) -> float | None:
    part = part.select(part.seen | (trainer.settings.train.unseen != "skip"))
    errors = (part.values - model.predict(*part[:2]).astype(np.float64)) / model.unit
    return trainer.loss.measure(float(np.square(errors).sum()), len(errors))


def _list_metrics(model: Factors, parts: dict[str, HeldOut], trainer: Trainer) -> dict[str, Any]:
    """A ranking model's closing metrics, over every user, as `evaluate` gives them."""
    n = trainer.settings.train.top_n
    ranker = Ranker(model, trainer.settings.threads or usable_cores(), trainer.backend.name)
    metrics: dict[str, Any] = {"top_n": n, "temperature": model.temperature}
    for name in ("test", "valid"):
        part = parts.get(name)
        found = evaluate(ranker, *part, n, None) if part else {}
        for metric in ("rmse", *METRICS):
            metrics[f"{name}_{metric}"] = found.get(metric)
            metrics[baseline_key(f"{name}_{metric}")] = found.get(BASELINE + metric)
    return metrics


def _metrics(run: Run, dataset: Dataset, trainer: Trainer) -> dict[str, Any]:
    settings, kept, seconds = run.settings, trainer.kept(), trainer.timer.state_dict()
    method, device = DEFINITIONS[settings.method.name], trainer.tables["user"].device
    metric = trainer.loss.metric
    return {
        "format_version": FORMAT_VERSION,
        "name": run.name,
        "method": settings.method.name,
        "precision": settings.precision,
        "precision_unused": method.unused(settings.precision) or None,
        "backend": trainer.backend.name,
        "device": {"name": device_name(device), "type": device.type, **trainer.backend.details},
        "metric": metric,
        **{f"{part}_{metric}": kept.get(f"{part}_{metric}") for part in ("test", "valid")},
        "kept_epoch": kept["epoch"],
        "updates_per_second": trainer.ratings * len(trainer.history) / seconds["update"],
        "factor_bytes": kept["factor_bytes"],
        "fp32_share": kept["fp32_share"],
        "int8_share": kept.get("int8_share", 0.0),
        "resident_bytes": trainer.resident_bytes,
        "peak_memory_bytes": peak_memory(),
        "peak_gpu_bytes": torch.cuda.max_memory_allocated(device)
        if device.type == "cuda"
        else None,
        "data": dataset.sizes(),
        "seconds": seconds,
        "training_seconds": training_seconds(seconds),
        "settings": asdict(replace(settings, method=method.complete(settings))),
        "versions": versions(),
        "initial": trainer.initial,
    }
