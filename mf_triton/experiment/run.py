"""What identifies a job."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mf_triton.settings import Settings

METRICS_FILE = "metrics.json"


@dataclass(frozen=True)
class Run:
    settings: Settings
    folder: Path
    varied: dict[str, Any] = field(default_factory=dict)  # what sets it apart in its sweep
    parent_id: str | None = None  # the sweep's MLflow run

    @property
    def name(self) -> str:
        settings = self.settings
        varied = " ".join(f"{key}={value}" for key, value in self.varied.items())
        return (
            settings.tracking.run_name
            or varied
            or f"{settings.method.name} {settings.dataset.name}"
        )


def shown(path: Path) -> Path:
    """A path as short as it can be written from here."""
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
