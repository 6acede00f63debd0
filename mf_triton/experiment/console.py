"""What a run tells the person watching, on standard error."""

import sys
import time
from typing import Any

from mf_triton.data.dataset import Dataset
from mf_triton.experiment.run import Run, shown
from mf_triton.machine import in_units
from mf_triton.scoring.quality import METRICS, baseline_key, verdict
from mf_triton.settings import TrainSettings

Record = dict[str, Any]
PROGRESS_SECONDS = 5  # between lines
NO_BETTER = 0.995  # of the RMSE of predicting the mean


class Console:
    """A progress bar on a terminal, and plain lines otherwise. `brief` suits a sweep's jobs."""

    def __init__(self, *, quiet: bool = False, brief: bool = False) -> None:
        self._quiet, self._brief = quiet, brief
        self._bar: Any = None
        self._spoke: float | None = None  # of progress within an epoch, or after the last
        self._latest = ""  # epoch

    def say(self, text: str) -> None:
        if not self._quiet:
            print(text, file=sys.stderr, flush=True)

    def warn(self, text: str) -> None:
        self.say(f"Warning: {text}")

    def begin(self, run: Run, dataset: Dataset) -> None:
        for text in dataset.metadata.warnings:
            self.warn(text)
        if not self._brief:
            if (note := dataset.metadata.note) and note not in "".join(dataset.metadata.warnings):
                self.say(note)
            self.say(
                f"Training {run.settings.method.name} on {len(dataset.values):,} {_rows(run)} "
                f"in {shown(run.folder)}"
            )

    def streaming(self, what: str, done: int, sections: int) -> None:
        if self._spoke is None:
            self.say(f"The ratings are streamed in {sections:,} sections, to save memory.")
            self._spoke = time.monotonic()
        line = f"{what}: {done:,} of {sections:,} sections"
        if self._bar:
            self._bar.update(self._bar.task_ids[0], description=f"{self._latest}  {line}")
        else:
            self.now_and_then(line)

    def now_and_then(self, line: str) -> None:
        """Say how far some work has come, if it has gone on for a while since the last line."""
        self._spoke = self._spoke or time.monotonic()
        if time.monotonic() - self._spoke > PROGRESS_SECONDS and not self._brief:
            self.say(line)
            self._spoke = time.monotonic()

    def epoch(self, record: Record, train: TrainSettings) -> None:
        epochs = train.epochs
        if train.ranks:
            parts = [f"loss {record['train_loss']:.4f}"]
            parts += [
                f"{part} {_lists(record, part, train.top_n)}"
                for part in ("valid", "test")
                if record.get(f"{part}_ndcg") is not None
            ]
        else:
            parts = [
                f"{part} RMSE {value:.4f}"
                for part in ("train", "valid", "test")
                if (value := record.get(f"{part}_rmse")) is not None
            ]
        line = "  ".join(parts)
        line += f"  fp32 rows {record['fp32_share']:.0%}"
        self._latest = line
        if sys.stderr.isatty() and not self._quiet:
            self._bar = self._bar or _progress_bar(epochs)
            self._bar.update(self._bar.task_ids[0], completed=record["epoch"], description=line)
        elif not self._brief:
            self.say(f"epoch {record['epoch']:>{len(str(epochs))}}/{epochs}  {line}")

    def summarise(self, run: Run, metrics: Record, *, tracked: bool) -> None:
        self.close()
        if self._brief:
            self.say(f"{run.name}: {_accuracy(metrics)}; {_speed(metrics)}")
            return
        unused = (
            f" (its {metrics['precision_unused']} unused)" if metrics["precision_unused"] else ""
        )
        unused = unused.replace("rows unused", "rows unused, so as fp16")
        narrowest = f" and {metrics['int8_share']:.0%} in int8" if metrics["int8_share"] else ""
        train = run.settings.train
        loss = f"; {train.loss} at temperature {metrics['temperature']:g}" if train.ranks else ""
        lines = {
            "Data": _data(run, metrics["data"]),
            "Columns": metrics["columns"],
            "Method": f"{metrics['method']}, precision {metrics['precision']}{unused}{loss}",
            "Accuracy": _accuracy(metrics),
            "Speed": f"{_speed(metrics)}, {metrics['seconds']['total']:.1f} s in all, "
            f"on {_device(metrics)}",
            "Memory": f"factors {in_units(metrics['factor_bytes'])} "
            f"with {metrics['fp32_share']:.0%} "
            f"of rows in fp32{narrowest}; process peak {in_units(metrics['peak_memory_bytes'])}",
            "Results": f"{shown(run.folder)}"
            + ("; `mf-triton ui` shows the curves" if tracked else ""),
        }
        self.say("\n" + "\n".join(f"{label:<9} {text}" for label, text in lines.items() if text))

    def close(self) -> None:
        if self._bar:
            self._bar.stop()
            self._bar = None


def _progress_bar(epochs: int) -> Any:
    import rich.console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

    columns = BarColumn(20), MofNCompleteColumn(), TimeRemainingColumn(), "{task.description}"
    bar = Progress(
        *columns, console=rich.console.Console(stderr=True), refresh_per_second=4, transient=True
    )
    bar.add_task("", total=epochs)
    bar.start()
    return bar


def _rows(run: Run) -> str:
    return "pairs" if run.settings.train.ranks else "ratings"


def _data(run: Run, sizes: dict[str, int]) -> str:
    rows = _rows(run)
    counted = {
        "train": f"training {rows}",
        "users": "users",
        "items": "items",
        "valid": f"validation {rows}",
        "test": f"test {rows}",
        "unseen_test": "of them with an unseen id",
        "duplicates": "repeated pairs",
        "skipped": "bad rows skipped",
    }
    parts = [f"{sizes[key]:,} {what}" for key, what in counted.items() if sizes[key]]
    return f"{run.settings.dataset.path or run.settings.dataset.name}: {', '.join(parts)}"


def _lists(metrics: Record, part: str, n: int) -> str:
    keys = [f"{part}_{name}" for name in METRICS]
    own, popular = [metrics[key] for key in keys], [metrics[baseline_key(key)] for key in keys]
    return (
        f"recall@{n} {own[0]:.4f}, NDCG@{n} {own[1]:.4f} "
        f"(most popular: {popular[0]:.4f}, {popular[1]:.4f})"
    )


def _accuracy(metrics: Record) -> str:
    ranks = metrics["metric"] == "ndcg"
    text = _ranking_accuracy(metrics) if ranks else _rating_accuracy(metrics)
    return text + (f". {verdict(metrics['trust'], ranks=ranks)}" if metrics["trust"] < 1 else "")


def _rating_accuracy(metrics: Record) -> str:
    text = "no test ratings to score"
    test, valid, baseline = (metrics[f"{part}_rmse"] for part in ("test", "valid", "baseline"))
    if test is not None:
        text = f"test RMSE {test:.4f} (predicting the mean: {baseline:.4f})"
    if valid is not None:
        text += f", validation RMSE {valid:.4f} at epoch {metrics['kept_epoch']}"
    if test is not None and test > NO_BETTER * baseline:
        text += ". The model does no better than the mean"
    return text


def _ranking_accuracy(metrics: Record) -> str:
    text, n = "no test pairs of known users to score", metrics["top_n"]
    if metrics["test_ndcg"] is not None:
        text = f"test {_lists(metrics, 'test', n)}"
    if metrics["valid_ndcg"] is not None:
        text += f", validation {_lists(metrics, 'valid', n)} at epoch {metrics['kept_epoch']}"
    if "sampled_users" in metrics:
        text += f", for a sample of {metrics['sampled_users']:,} users"
    part = "valid" if metrics["test_ndcg"] is None else "test"
    keys = {"recall": f"{part}_recall", "NDCG": f"{part}_ndcg"}
    worse = [
        x for x, key in keys.items() if (metrics[key] or 0) < (metrics[baseline_key(key)] or 0)
    ]
    if worse:
        text += (
            f". The model loses to recommending the most popular items, in {' and '.join(worse)}"
        )
    return text


def _speed(metrics: Record) -> str:
    if metrics["backend"] == "triton" and metrics["device"]["type"] == "cpu":
        return "not measured, since Triton had no GPU"
    digits = 2 if metrics["metric"] == "ndcg" else 1
    return f"{metrics['updates_per_second'] / 1e6:,.{digits}f} million updates a second"


def _device(metrics: Record) -> str:
    device, team = metrics["device"], metrics["distributed"]
    size = f"threads: {device['threads']}" if "threads" in device else f"lanes: {device['lanes']:,}"
    workers = f"workers: {team['workers']}, " if team else ""
    return f"{device['name']} ({workers}{size})"
