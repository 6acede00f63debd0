"""A nightly update: judge a model on new events, then forget, train, save and track it."""

import json
import signal
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import pyarrow as pa

from mf_triton.data.inputs import as_later
from mf_triton.data.ratings import Ratings, select, without_unused_ids
from mf_triton.data.removals import ids_to_forget
from mf_triton.errors import NoEventsError, UserError, check_number, warn
from mf_triton.estimator import MatrixFactorization
from mf_triton.experiment.folder import RunFolder
from mf_triton.experiment.signals import terminate
from mf_triton.files import write_text
from mf_triton.machine import versions
from mf_triton.model.file import FILE_NAME, file_of
from mf_triton.model.formats import SIDES
from mf_triton.model.ids import find
from mf_triton.model.quality import POPULAR, RULES
from mf_triton.reports.finding import JOB_FILE, SWEEP_FILE
from mf_triton.runs import METRICS_FILE, METRICS_VERSION, PREVIOUS, Run, listed_name, shown
from mf_triton.settings import TrackingSettings, flatten
from mf_triton.tracking.passwords import hide
from mf_triton.tracking.tracker import Tracker

BASELINES = {"popularity": POPULAR, **RULES}


@dataclass(frozen=True)
class Update:
    """What `mf-triton update` was asked to do. Its files are by side, and may be None."""

    model: Path
    events: str | None
    folder: Path
    forget: dict[str, Path | None]
    features: dict[str, str | None]
    reading: dict[str, Any] = field(default_factory=dict)  # options of `read_ratings`
    epochs: int | None = None
    threads: int | None = None
    tracking: TrackingSettings = field(default_factory=TrackingSettings)

    @property
    def encoding(self) -> str:
        """Return the encoding of all the text files."""
        return self.reading.get("encoding", "utf-8")


def run_update(update: Update) -> dict[str, str]:
    """Write and track the updated model, and return the lines of a summary by their labels."""
    _check(update)
    began, model = time.perf_counter(), MatrixFactorization.load(update.model)
    settings = model.set_params(threads=update.threads)._settings_of_model()
    settings.tracking = update.tracking
    settings.tracking.uri = update.tracking.uri and hide(update.tracking.uri)
    run, tracker = Run(settings, update.folder), Tracker(settings.tracking, warn)
    tracker.prepare()
    gone = {
        side: ids_to_forget(path, side, model._model, update.encoding)
        for side, path in update.forget.items()
        if path
    }
    events, folder = _read_events(update, model), RunFolder(run, "--output")
    signal.signal(signal.SIGTERM, terminate)
    try:
        folder.claim()
        metrics: dict[str, Any] = {"before": {} if events is None else _judged(model, events)}
        metrics["update"] = _change(model, update, events, gone)
        model.save(folder.staging / FILE_NAME)
        metrics["update"]["seconds"] = time.perf_counter() - began
        params = {"train": settings.train.recipe, "model": update.model, "events": update.events}
        name = settings.tracking.run_name or listed_name(f"update {settings.train.recipe}")
        tracker.open(name, {"folder": str(update.folder.absolute())}, params)
        about: dict[str, Any] = {
            "format_version": METRICS_VERSION,
            "run_id": tracker.run_id,
            "versions": versions(),
        }
        about |= {"settings": asdict(settings), "epochs": getattr(model, "history_", [])}
        about["files"] = folder.checksums()
        write_text(folder.staging / METRICS_FILE, json.dumps(metrics | about, indent=1) + "\n")
        folder.publish()
        lines, files = _summary(metrics), [update.folder / x for x in (FILE_NAME, METRICS_FILE)]
        logged = flatten(metrics["before"], "before/") | flatten(metrics["update"], "update/")
        tracker.log_update(logged, [f"{x}. {y}" for x, y in lines.items()], files)
    except BaseException as error:
        tracker.end("KILLED" if isinstance(error, KeyboardInterrupt) else "FAILED")
        raise
    finally:
        folder.release()
    tracker.end("FINISHED")
    served = f"; in MLflow, runs:/{tracker.run_id}/model" if tracker.is_live else ""
    return lines | {"Results": f"{shown(update.folder)}{served}"}


def _check(update: Update) -> None:
    """Raise if there is nothing to do, or if the results could take the place of others."""
    if not any([update.events, *update.forget.values(), *update.features.values()]):
        raise UserError("Give EVENTS, ids to forget, or features, or the update would do nothing.")
    if update.events is None and (
        update.epochs is not None or update.reading.keys() - {"encoding"}
    ):
        raise UserError("--epochs and the options for reading are for EVENTS, and there are none.")
    if update.epochs is not None:
        check_number("--epochs", update.epochs, 1, whole=True)
    if update.folder.is_file():
        raise UserError(f"{update.folder} is a file. Give -o a folder.")
    if any((update.folder / name).exists() for name in (JOB_FILE, SWEEP_FILE)):
        raise UserError(f"{update.folder} belongs to a sweep. Give -o another folder.")
    given, folder = file_of(update.model), update.folder.resolve()
    if {given.parent.resolve(), given.resolve().parent} & {folder, folder / PREVIOUS}:
        raise UserError(f"{update.folder} holds the model that is updated. Give -o another folder.")


def _read_events(update: Update, model: MatrixFactorization) -> Ratings | None:
    """Return the batch, or None if there is none or none of its rows counts as an event."""
    if update.events is None:
        return None
    try:
        events = as_later(update.events, **model._model.reading, **update.reading)
    except NoEventsError as error:
        warn(f"{error} Nothing was trained.")
        return None
    model._model.check_batch(events)
    return events


def _judged(model: MatrixFactorization, events: Ratings) -> dict[str, Any]:
    """Return the model's metrics on the events, with the NDCG of its strongest baseline."""
    found = model.evaluate(events)
    scores = [x for rule in BASELINES if (x := found.get(f"{rule}_baseline_ndcg")) is not None]
    return found | {"ndcg_of_strongest_baseline": max(scores, default=None)}


def _change(
    model: MatrixFactorization, update: Update, events: Ratings | None, gone: dict[str, pa.Array]
) -> dict[str, float]:
    """Change the model, and return counts of what changed. Nothing is trained on forgotten ids."""
    earlier = {side: model._model.side(side).ids for side in SIDES}
    if any(update.features.values()):
        tables: dict[str, Any] = {f"{side}_features": x for side, x in update.features.items()}
        model.partial_fit(**tables, encoding=update.encoding)
    counts: dict[str, float] = {}
    for side, ids in gone.items():
        known = model._model.side(side).ids
        if events is not None:
            own = getattr(events, f"{side}_ids")
            is_kept = (find(own, ids) < 0)[getattr(events, f"{side}s")]
            # An id that only the events have needs no forgetting, and deserves no warning.
            ids = ids.filter((find(ids, known) >= 0) | (find(ids, own) < 0))
            events = without_unused_ids(select(events, is_kept))
        model.forget(**{f"{side}s": ids})
        counts[f"forgotten_{side}s"] = int(
            (find(earlier[side], model._model.side(side).ids) < 0).sum()
        )
    if events:
        model.partial_fit(events, epochs=update.epochs)
    counts["events"] = 0 if events is None else len(events)
    return counts | {f"{side}s": len(model._model.side(side).ids) for side in SIDES}


def _summary(metrics: dict[str, Any]) -> dict[str, str]:
    before, counts, lines = metrics["before"], metrics["update"], {}
    if "rmse" in before:
        lines["Before"] = (
            f"RMSE {before['rmse']:.4f} on the new ratings "
            f"(predicting the mean: {before['mean_baseline_rmse']:.4f})"
        )
    elif before.get("ndcg") is not None:
        best = before["ndcg_of_strongest_baseline"]
        name = next(
            x for rule, x in BASELINES.items() if before.get(f"{rule}_baseline_ndcg") == best
        )
        lines["Before"] = (
            f"NDCG@{before['n']} {before['ndcg']:.4f} on the new events ({name}: {best:.4f})"
        )
    changes = [f"trained on {counts['events']:,} rows"]
    for side in SIDES:
        if (forgotten := counts.get(f"forgotten_{side}s")) is not None:
            changes.append(f"forgot {forgotten:,} {side}s")
    lines["Update"] = f"{', '.join(changes)}, in {counts['seconds']:.1f} s"
    return lines | {"Model": f"{counts['users']:,} users, {counts['items']:,} items"}
