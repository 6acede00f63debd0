"""How gradients change a row, and how concurrent changes to one are combined."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor


@dataclass(frozen=True)
class Sgd:
    """x += lr (g - reg x)"""

    columns: ClassVar[tuple[str, ...]] = ()  # the state that it keeps for each row of a table

    lr: float
    reg: float
    biases: bool = True

    @property
    def bias_lr(self) -> float:
        return self.lr * self.biases


def progress(steps: Tensor, pace: float) -> Tensor:
    """About how much of the way to its target a row moves in so many steps."""
    return -torch.expm1(-pace * steps.double())


def damping(total_steps: Tensor, summed_progress: Tensor, pace: float) -> Tensor:
    """The progress that all the steps would make in turn, over what they made side by side."""
    in_turn = progress(total_steps, pace)
    return torch.where(summed_progress > 0, in_turn / summed_progress, 1).float()
