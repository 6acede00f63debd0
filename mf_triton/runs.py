"""A job's description (`Run`), and the names of the files in its folder."""

import colorsys
import shlex
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mf_triton.settings import METHODS, VARIANTS, Settings, method_label

METRICS_FILE, GROUPS_FILE = "metrics.json", "groups.csv"
METRICS_VERSION = 1
PREVIOUS = "previous"  # the subfolder that keeps the previous run's results
STAGING = ".mf_triton.unfinished"  # the subfolder for results that are still being written
# The first four are done once for all of a sweep's jobs, where their settings allow it.
NOT_TRAINING = (
    "load",
    "patterns",
    "layout",
    "compile",
    "evaluation",
    "safeguard",
    "held_out",
    "resuming",
    "total",
)
REPEATS = ("seed", "dataset.seed", "dataset.fold")  # Runs that differ only in these are averaged.
OF_THE_MACHINE = ("threads", "backend", "train.stream")  # A sweep may be resumed with others.
# The methods' colours, in reports and in MLflow's charts. All show on both white and black.
PALETTE = ["#d55e00", "#e69f00", "#8c8c8c", "#0072b2", "#009e73", "#56b4e9", "#cc79a7", "#8f5fd1"]
PALETTE += ["#a3a500", "#e0245e", "#a6761d"]
COLOURS = dict(zip((*METHODS, *VARIANTS), PALETTE, strict=True))
GOLDEN = 0.381966  # Hues this share of the circle apart never come round to the same.
DIGITS = 4  # of a number in a name


def nth_colour(n: int) -> str:
    """Return one of an endless series of colours, which starts with `PALETTE`."""
    if n < len(PALETTE):
        return PALETTE[n]
    channels = colorsys.hls_to_rgb(n * GOLDEN % 1, 0.45 + 0.1 * (n % 2), 0.6)
    return "#" + bytes(round(255 * channel) for channel in channels).hex()


def training_seconds(seconds: dict[str, float]) -> float:
    """Return the training time as the MASCOT paper counts it, given a run's seconds by phase."""
    return sum(spent for phase, spent in seconds.items() if phase not in NOT_TRAINING)


def short_name(varied: dict[str, Any], digits: int = DIGITS) -> str:
    """Return a label for some settings, such as "mascot seed=1".

    The method and the precision appear as bare values, and the rest as KEY=VALUE. A fraction is cut
    to `digits` significant digits.
    """
    words = (
        str(value) if key in ("method", "precision") else f"{key}={shortened(value, digits)}"
        for key, value in varied.items()
    )
    return " ".join(dict.fromkeys(words))


def shortened(value: Any, digits: int = DIGITS) -> str:
    with suppress(ValueError):
        if "." in (text := str(value)) and len(short := f"{float(text):.{digits}g}") < len(text):
            return short
    return text


@dataclass(frozen=True)
class Run:
    """One job: its settings, its output folder and its place in any sweep."""

    settings: Settings
    folder: Path
    varied: dict[str, Any] = field(default_factory=dict)  # its values of the swept settings
    parent_id: str | None = None  # the sweep's MLflow run
    number: int | None = None  # its place in the sweep
    configuration: dict[str, str] = field(default_factory=dict)  # Hydra's files, by name
    # What stays the same when a scheduler starts this job again, and differs for any other job.
    launch: str | None = None
    sweep: Path | None = None  # the folder of its sweep
    shade: int | None = None  # in a sweep, a number that it shares only with its repeats

    @property
    def method(self) -> str:
        return method_label(vars(self.settings.method))

    @property
    def colour(self) -> str:
        if self.shade is None:
            return COLOURS.get(self.method, COLOURS[self.settings.method.name])
        return nth_colour(self.shade)

    @property
    def name(self) -> str:
        """Return the name that the user gave, or else the swept values, or else what it trains."""
        settings = self.settings
        recipe = "" if settings.train.recipe == "default" else f"{settings.train.recipe} "
        return (
            settings.tracking.run_name
            or short_name(self.varied)
            or f"{recipe}{self.method} {settings.dataset.name}"
        )


def listed_name(name: str, number: int | None = None) -> str:
    """Return a name for MLflow's list of runs, which shows only about 15 characters of each.

    So it starts with the job's number in its sweep, or else with the time.
    """
    return f"{time.strftime('%H:%M:%S') if number is None else number} {name}"


def shown(path: Path) -> Path:
    """Return a path for display: relative to the working folder if it lies inside it."""
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path


def resume_command(folder: Path) -> str:
    return "python -m mf_triton " + shlex.quote(f"resume={shown(folder)}")


def sweep_advice(folder: Path) -> str:
    return f"To finish the sweep:\n  {resume_command(folder)}"
