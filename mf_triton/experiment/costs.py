"""The one number by which a sweeper compares jobs."""

import math
from typing import Any

from mf_triton.model.file import MODELS
from mf_triton.runs import Run


def cost_of(run: Run, metrics: dict[str, Any]) -> float:
    """Return a run's validation metric, negated if higher is better, or NaN if it has none."""
    measured = metrics.get(f"valid_{metrics.get('metric')}")
    return math.nan if measured is None else MODELS[run.settings.train.recipe].sign * measured
