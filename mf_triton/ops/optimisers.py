"""How gradients change a row, and how concurrent changes to one are combined."""

from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from mf_triton.ops.tables import BIAS

SQUARES = "squares"
EPSILON = 1e-6


class SideRates(NamedTuple):
    """One side's learning rates for an epoch."""

    factors: float
    biases: float


@dataclass(frozen=True)
class Sgd:
    """SGD with weight decay: x += lr (g - reg x)."""

    columns: ClassVar[tuple[str, ...]] = (BIAS,)  # per-row values trained beside the factors

    lr: float
    reg: float
    biases: bool = True
    sides: dict[str, SideRates] = field(default_factory=dict)  # per-side rates, which override lr

    def factor_lr(self, side: str) -> float:
        return self.sides[side].factors if self.sides else self.lr

    def bias_lr(self, side: str) -> float:
        return (self.sides[side].biases if self.sides else self.lr) * self.biases

    def highest_lr(self, side: str) -> float:
        return max(self.factor_lr(side), self.bias_lr(side))

    def rates(self, side: str, columns: dict[str, Tensor]) -> Tensor | float:
        """Return the number that every row's gradient is multiplied by."""
        return self.factor_lr(side)


@dataclass(frozen=True)
class Adagrad:
    """Row-wise Adagrad for rows of unit length, where g is the gradient less its part along x.

    squares += |g|^2;  x -= lr g / sqrt(squares + EPSILON);  x /= |x|
    """

    columns: ClassVar[tuple[str, ...]] = (SQUARES,)

    lr: float

    def highest_lr(self, side: str) -> float:
        return self.lr

    def rates(self, side: str, columns: dict[str, Tensor]) -> Tensor | float:
        """Return the number that each row's gradient is multiplied by, as (rows,) fp32."""
        return self.lr * (columns[SQUARES] + EPSILON).rsqrt()


Optimiser = Sgd | Adagrad


class RowStep(NamedTuple):
    """Row-wise Adagrad for an embedding, where g is a row's gradient plus `weight_decay` times x.

    squares += mean(g^2);  x -= lr g / (sqrt(squares) + eps)
    """

    squares: Tensor  # (rows,) fp32
    lr: float
    eps: float
    weight_decay: float


def progress(steps: Tensor, pace: float) -> Tensor:
    """Estimate the fraction of the way to its target that a row moves in `steps` steps."""
    return -torch.expm1(-pace * steps.double())


def damping(total_steps: Tensor, summed_progress: Tensor, pace: float) -> Tensor:
    """Return the factor for each row by which the sum of concurrent changes is scaled.

    It is the `progress` that all the steps would make in sequence, divided by the sum of the
    progress that each writer made on its own. It is 1 for a row that took no steps.
    """
    in_turn = progress(total_steps, pace)
    return torch.where(summed_progress > 0, in_turn / summed_progress, 1).float()
