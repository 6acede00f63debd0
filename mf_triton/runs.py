"""What identifies a job."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mf_triton.settings import Settings

METRICS_FILE, GROUPS_FILE = "metrics.json", "groups.csv"
PREVIOUS = "previous"  # the folder that keeps the results of the run before
STAGING = ".mf_triton.unfinished"  # the folder of results that are not yet whole
NOT_TRAINING = ("load", "compile", "evaluation", "safeguard", "total")


def training_seconds(seconds: dict[str, float]) -> float:
    """The MASCOT paper's total, from a run's seconds by phase."""
    return sum(spent for phase, spent in seconds.items() if phase not in NOT_TRAINING)


def short_name(varied: dict[str, Any]) -> str:
    return " ".join(
        str(v) if k in ("method", "precision") else f"{k}={v}" for k, v in varied.items()
    )


@dataclass(frozen=True)
class Run:
    settings: Settings
    folder: Path
    varied: dict[str, Any] = field(default_factory=dict)  # what sets it apart in its sweep
    parent_id: str | None = None  # the sweep's MLflow run
    configuration: dict[str, str] = field(default_factory=dict)  # Hydra's files, by name

    @property
    def name(self) -> str:
        settings = self.settings
        method = (settings.method.policy or settings.method.name).rpartition(".")[2]
        return (
            settings.tracking.run_name
            or short_name(self.varied)
            or f"{method} {settings.dataset.name}"
        )


def shown(path: Path) -> Path:
    """A path as short as it can be written from here."""
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
