"""Scaling the sum of concurrent changes to a row, so that popular rows do not overshoot.

A row that takes c steps moves about 1 - exp(-a c) of the way to its target.
"""

import torch
from torch import Tensor


def pace(lr: float, rms: float) -> float:
    """The constant a, for ratings with this root mean square as trained."""
    return lr * max(1.0, rms)


def progress(steps: Tensor, a: float) -> Tensor:
    return -torch.expm1(-a * steps.double())


def damping(total_steps: Tensor, summed_progress: Tensor, a: float) -> Tensor:
    """The progress that all the steps would make in turn, over what they made side by side."""
    return torch.where(summed_progress > 0, progress(total_steps, a) / summed_progress, 1).float()
