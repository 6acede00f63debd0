"""A job's description (`Run`), and the names of the files in its folder."""

import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mf_triton.settings import METHODS, Settings

METRICS_FILE, GROUPS_FILE = "metrics.json", "groups.csv"
PREVIOUS = "previous"  # the subfolder that keeps the previous run's results
STAGING = ".mf_triton.unfinished"  # the subfolder for results that are still being written
NOT_TRAINING = ("load", "compile", "evaluation", "safeguard", "total")
# Each method's colour, in reports and in MLflow's charts.
_COLOURS = ("#d55e00", "#e69f00", "#000000", "#0072b2", "#009e73", "#56b4e9", "#cc79a7", "#6a3d9a")
COLOURS = dict(zip(METHODS, _COLOURS, strict=True))


def training_seconds(seconds: dict[str, float]) -> float:
    """Return the training time as the MASCOT paper counts it, given a run's seconds by phase."""
    return sum(spent for phase, spent in seconds.items() if phase not in NOT_TRAINING)


def short_name(varied: dict[str, Any]) -> str:
    """Return a label for some settings, such as "mascot seed=1".

    The method and the precision appear as bare values, and the rest as KEY=VALUE.
    """
    return " ".join(
        str(v) if k in ("method", "precision") else f"{k}={v}" for k, v in varied.items()
    )


@dataclass(frozen=True)
class Run:
    """One job: its settings, its output folder and its place in any sweep."""

    settings: Settings
    folder: Path
    varied: dict[str, Any] = field(default_factory=dict)  # its values of the swept settings
    parent_id: str | None = None  # the sweep's MLflow run
    number: int | None = None  # its place in the sweep
    configuration: dict[str, str] = field(default_factory=dict)  # Hydra's files, by name

    @property
    def name(self) -> str:
        """Return the name that the user gave, or else the swept values, or else method and data."""
        settings = self.settings
        method = (settings.method.policy or settings.method.name).rpartition(".")[2]
        return (
            settings.tracking.run_name
            or short_name(self.varied)
            or f"{method} {settings.dataset.name}"
        )


def listed_name(name: str, number: int | None = None) -> str:
    """Return a name for MLflow's list of runs, which shows only about 15 characters of each.

    So it starts with the job's number in its sweep, or else with the time.
    """
    return f"{time.strftime('%H:%M:%S') if number is None else number} {name}"


def shown(path: Path) -> Path:
    """Return a path for display: relative to the working folder if it lies inside it."""
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
