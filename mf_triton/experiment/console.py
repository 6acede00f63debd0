"""A run's progress and summary, printed to standard error."""

import sys
import time
from typing import Any

from mf_triton.data.dataset import Dataset
from mf_triton.machine import in_units
from mf_triton.model.file import MODELS
from mf_triton.runs import Run, shown
from mf_triton.settings import Settings
from mf_triton.training.kind import Kind, Record

PROGRESS_SECONDS = 5  # the least time between progress lines


class Console:
    """Shows progress as a bar on a terminal, and as plain lines elsewhere.

    `quiet` prints nothing. `brief`, which suits a sweep's jobs, leaves out the opening and
    per-epoch lines, and shortens the summary to one line.
    """

    def __init__(self, *, quiet: bool = False, brief: bool = False) -> None:
        self._quiet, self._brief = quiet, brief
        self._bar: Any = None
        self._spoke: float | None = None  # when `now_and_then` last printed, or began to wait
        self._latest = ""  # the latest epoch's line of metrics

    def say(self, text: str) -> None:
        if not self._quiet:
            print(text, file=sys.stderr, flush=True)

    def warn(self, text: str) -> None:
        self.say(f"Warning: {text}")

    def begin(self, run: Run, dataset: Dataset, warnings: list[str]) -> None:
        """Print the data's warnings, and announce what is about to be trained."""
        for text in warnings:
            self.warn(text)
        if not self._brief:
            if (note := dataset.metadata.note) and note not in "".join(warnings):
                self.say(note)
            rows = MODELS[run.settings.train.recipe].rows
            self.say(
                f"Training {run.method} on {len(dataset.values):,} {rows} in {shown(run.folder)}"
            )

    def streaming(self, what: str, done: int, sections: int) -> None:
        """Report that a pass named `what` has finished `done` sections of the streamed ratings."""
        if self._spoke is None:
            self.say(f"The ratings are streamed in {sections:,} sections, to save memory.")
            self._spoke = time.monotonic()
        line = f"{what}: {done:,} of {sections:,} sections"
        if self._bar:
            self._bar.update(self._bar.task_ids[0], description=f"{self._latest}  {line}")
        else:
            self.now_and_then(line)

    def now_and_then(self, line: str) -> None:
        """Print a progress line, but at most once every `PROGRESS_SECONDS`."""
        self._spoke = self._spoke or time.monotonic()
        if time.monotonic() - self._spoke > PROGRESS_SECONDS and not self._brief:
            self.say(line)
            self._spoke = time.monotonic()

    def epoch(self, record: Record, kind: Kind) -> None:
        """Show the metrics of an epoch that has just finished."""
        epochs = kind.settings.train.epochs
        line = "  ".join(kind.describe_epoch(record))
        line += f"  {_precision(record)}"
        self._latest = line
        if sys.stderr.isatty() and not self._quiet:
            self._bar = self._bar or _progress_bar(epochs)
            self._bar.update(self._bar.task_ids[0], completed=record["epoch"], description=line)
        elif not self._brief:
            self.say(f"epoch {record['epoch']:>{len(str(epochs))}}/{epochs}  {line}")

    def summarise(self, run: Run, lines: dict[str, str], *, tracked: bool) -> None:
        """Print a finished run's `summary`. `tracked` says whether MLflow has the run."""
        self.close()
        if self._brief:
            self.say(f"{run.name}: {lines['Accuracy']}; {lines['Speed'].partition(', ')[0]}")
            return
        place = f"{shown(run.folder)}" + "; `mf-triton ui` shows the curves" * tracked
        lines = lines | {"Results": place}
        self.say("\n" + "\n".join(f"{label:<9} {text}" for label, text in lines.items()))

    def close(self) -> None:
        if self._bar:
            self._bar.stop()
            self._bar = None


def summary(run: Run, kind: Kind, metrics: Record) -> dict[str, str]:
    """Return the lines that describe a finished run, by their labels."""
    accuracy, speed = kind.describe_accuracy(metrics), _speed(metrics, kind.speed_digits)
    if metrics["trust"] < 1:
        accuracy += f". {kind.model.verdict(metrics['trust'])}"
    precision, asked = metrics["precision"], run.settings.precision
    if asked not in (precision, Settings.precision):
        precision += f" (it has no {asked})"
    narrowest = f" and {metrics['int8_share']:.0%} in int8" if metrics["int8_share"] else ""
    lines = {
        "Data": _data(run, metrics["data"]),
        "Columns": metrics["columns"],
        "Method": f"{run.method}, precision {precision}{kind.describe_loss(metrics)}",
        "Accuracy": accuracy,
        **kind.describe_lists(metrics),
        "Speed": f"{speed}, {metrics['seconds']['total']:.1f} s in all, on {_device(metrics)}",
        "Memory": f"factors {in_units(metrics['factor_bytes'])} with {metrics['fp32_share']:.0%} "
        f"of rows in fp32{narrowest}; process peak {in_units(metrics['peak_memory_bytes'])}",
    }
    return {label: text for label, text in lines.items() if text}


def _precision(record: Record) -> str:
    """Describe what a method changes as it trains: the width of its arithmetic, or of its rows."""
    if "muppet/bits" in record:
        return f"arithmetic in {record['muppet/bits']} bits"
    if "afp/share_8bit/backward" in record:
        return f"8-bit backward steps {record['afp/share_8bit/backward']:.0%}"
    return f"fp32 rows {record['fp32_share']:.0%}"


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


def _data(run: Run, sizes: dict[str, int]) -> str:
    """Return the summary's line about the data: its source and its sizes."""
    rows = MODELS[run.settings.train.recipe].rows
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


def _speed(metrics: Record, digits: int) -> str:
    """Return the summary's description of the training speed."""
    if metrics["backend"] == "triton" and metrics["device"]["type"] == "cpu":
        return "not measured, since Triton had no GPU"
    return f"{metrics['updates_per_second'] / 1e6:,.{digits}f} million updates a second"


def _device(metrics: Record) -> str:
    """Return the device's name, with the numbers of workers and of threads or GPU lanes."""
    device, team = metrics["device"], metrics["distributed"]
    size = f"threads: {device['threads']}" if "threads" in device else f"lanes: {device['lanes']:,}"
    workers = f"workers: {team['workers']}, " if team else ""
    return f"{device['name']} ({workers}{size})"
