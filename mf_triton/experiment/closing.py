"""A finished model's metrics, where they differ from those of its last epoch."""

from collections.abc import Callable
from typing import Any

import numpy as np

from mf_triton.data.dataset import Dataset, HeldOut
from mf_triton.data.ids import find
from mf_triton.machine import usable_cores
from mf_triton.model.factors import Factors
from mf_triton.model.metrics import BASELINE, evaluate, judged_part
from mf_triton.model.ranking import Ranker
from mf_triton.scoring.quality import METRICS, baseline_key
from mf_triton.storage.tables import SIDES
from mf_triton.training.trainer import Trainer

Progress = Callable[[int, int], None]  # so many users of so many have their lists


def closing_metrics(
    model: Factors, dataset: Dataset, trainer: Trainer, progress: Progress
) -> dict[str, Any]:
    metrics: dict[str, Any] = {"trust": model.trust}
    if model.ranks:
        return metrics | _list_metrics(model, _parts(model, dataset), trainer, progress)
    if dataset.features or model.trust < 1:
        parts = _parts(model, dataset).items()
        metrics |= {f"{name}_rmse": _rmse(model, part, trainer) for name, part in parts}
    return metrics


def _parts(model: Factors, dataset: Dataset) -> dict[str, HeldOut]:
    """The held-out parts, by position in a model that may know more ids than training did."""
    if not dataset.features:
        return dataset.held_out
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


def _list_metrics(
    model: Factors, parts: dict[str, HeldOut], trainer: Trainer, progress: Progress
) -> dict[str, Any]:
    """As `evaluate` gives them. The test's lists leave out validation items, as seen before."""
    settings = trainer.settings
    n = settings.train.top_n
    ranker = Ranker(model, settings.threads or usable_cores(), trainer.backend.name)
    metrics: dict[str, Any] = {"top_n": n, "temperature": model.temperature}
    for name in ("test", "valid"):
        found = {}
        if part := parts.get(name):
            judged, earlier = (
                judged_part(model, part),
                parts.get("valid") if name == "test" else None,
            )
            found = evaluate(ranker, *judged, n, None, earlier and earlier[:2], progress)
            if len(judged.users) < len(part.users):
                metrics["sampled_users"] = found["ranked_users"]
        for metric in ("rmse", *METRICS):
            metrics[f"{name}_{metric}"] = found.get(metric)
            metrics[baseline_key(f"{name}_{metric}")] = found.get(BASELINE + metric)
    return metrics
