"""Policies: what arithmetic each epoch uses, and which groups are promoted after it.

Epochs count from 0. A policy's whole memory is the JSON-ready dictionary `state`.
"""

from __future__ import annotations

import copy
import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from mf_triton.errors import warn
from mf_triton.model.formats import SIDES, Format
from mf_triton.ops.arithmetics import Adaptive, Arithmetic, FixedPoint, LossScaled, Plain
from mf_triton.settings import MethodSettings
from mf_triton.training.methods import custom
from mf_triton.training.methods.budget import Budget

if TYPE_CHECKING:  # Reports read the methods' definitions, and need no PyTorch.
    from mf_triton.ops.contract import Statistics, Sums

# The bit widths that MuPPET moves through, in order.
LADDER = (8, 12, 14, 16, 32)
# The largest share of the budget for promotions that may be spent before the first epoch.
SPENT_AT_THE_START = 0.75


@dataclass
class Decision:
    """The groups to promote on each side, and the metrics to record for the epoch."""

    promote: dict[str, list[int]] = field(default_factory=dict)
    metrics: dict[str, float] = field(default_factory=dict)


class EpochPolicy:
    """The base policy, which uses plain fp32 arithmetic and never changes precision."""

    promotes = False

    def __init__(self, settings: MethodSettings, epochs: int, budget: Budget) -> None:
        self.settings, self.epochs, self.budget = settings, epochs, budget
        self.state = self.initial_state()

    def initial_state(self) -> dict[str, Any]:
        return {}

    def start(self) -> None:
        """Before the first epoch, promote in the budget any groups that start in a higher tier."""

    def arithmetic(self, epoch: int) -> Arithmetic:
        """Return the arithmetic that the kernels use in this epoch."""
        return Plain()

    def samples(self, epoch: int) -> bool:
        """Return whether the kernels should gather gradient statistics in this epoch."""
        return False

    def decide(self, epoch: int, statistics: Statistics, ratings: int) -> Decision:
        """Return what to promote and record after an epoch that trained on `ratings` ratings."""
        return Decision()

    def state_dict(self) -> dict[str, Any]:
        return copy.deepcopy(self.state)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.state = copy.deepcopy(state)


class _Promoting(EpochPolicy):
    """The base of the policies that check gradients at intervals and promote rows.

    Gradients that keep pointing the same way are the sign that updates are being rounded away.
    """

    promotes = True

    def initial_state(self) -> dict[str, Any]:
        return {"baselines": {}}

    def samples(self, epoch: int) -> bool:
        assert self.settings.interval is not None
        since = epoch + 1 - self.settings.first_check
        return since >= 0 and since % self.settings.interval == 0 and epoch < self.epochs - 1

    def bits(self) -> dict[str, float]:
        """Return each group's current bits per value, as metrics."""
        budget = self.budget
        return {"group_bits/{}/{:03d}".format(*x): budget.format(x).bits for x in budget.groups()}

    def check(self, name: str, sums: Sums) -> tuple[float, float, float] | None:
        """Measure how aligned the gradients of a set of rows are, and return (error, ratio, need).

        The error is the squared norm of the summed gradients over the sum of their squared norms.
        The ratio is the error over its baseline, which is the first error measured under `name`.
        The need is the ratio over the threshold, so more than 1 calls for promotion; it is 0 at the
        first check, or if there is no threshold. Return None if the rows have no sampled gradient.
        """
        error = float(np.square(sums[:-1]).sum() / sums[-1]) if sums[-1] > 0 else 0.0
        if error == 0:
            return None
        baseline = self.state["baselines"].get(name)
        if baseline is None:
            self.state["baselines"][name] = error
            return error, 1.0, 0.0
        ratio, threshold = error / baseline, self.settings.threshold
        return error, ratio, 0.0 if threshold is None else ratio / (threshold or 1e-30)


class Mascot(_Promoting):
    """Promotes each group separately, once rounding harms its updates.

    A 16-bit group is judged by how aligned its gradients are. An int8 group is rounded
    stochastically and never stalls, so it is judged by the noise that rounding adds.
    """

    def start(self) -> None:
        """Promote the most often written int8 groups at once, as far as the budget allows."""
        budget = self.budget
        needs = {(x, n): budget.writes[x][n] / self.settings.popular for x, n in budget.groups()}
        if budget.formats[0] == Format.INT8:
            budget.grant({x: need for x, need in needs.items() if need >= 1}, SPENT_AT_THE_START)

    def decide(self, epoch: int, statistics: Statistics, ratings: int) -> Decision:
        if not self.samples(epoch):
            is_unchecked = epoch == self.epochs - 1 and not any(map(self.samples, range(epoch)))
            return Decision({side: [] for side in SIDES}, self.bits() if is_unchecked else {})
        names = {group: "{}/{:03d}".format(*group) for group in self.budget.groups()}
        metrics, needs = {}, {}
        for (side, n), name in names.items():
            sums, format = statistics.gradients[side][n], self.budget.format((side, n))
            if format == Format.INT8 and sums[-1] > 0:
                noise = float(statistics.rounding[side][n] * self.settings.sample / sums[-1])
                metrics[f"group_noise/{name}"] = noise
                needs[side, n] = noise / self.settings.noise_threshold
            elif format.bits == 16 and (found := self.check(name, sums)):
                metrics[f"group_error/{name}"], metrics[f"group_ratio/{name}"], needs[side, n] = (
                    found
                )
        promote = self.budget.grant({group: need for group, need in needs.items() if need > 1})
        return Decision(promote, metrics | self.bits())


class Busiest(EpochPolicy):
    """Spends the budget before the first epoch, on the groups whose rows have the most ratings."""

    def start(self) -> None:
        budget = self.budget
        groups = sorted(budget.groups(), key=lambda x: -budget.ratings[x[0]][x[1]])
        for format in budget.formats[:-1]:
            budget.grant_in_order([x for x in groups if budget.format(x) == format])


class Custom(_Promoting):
    """Lets a user's `custom.Policy` choose the promotions, at each of MASCOT's checks."""

    def initial_state(self) -> dict[str, Any]:
        self._own = custom.find_policy(self.settings.policy or "")()
        if not any(map(self.samples, range(self.epochs))):
            warn(
                f"{self.settings.policy} will never be asked: a run of {self.epochs} epochs has no "
                "check. Raise train.epochs, or lower method.first_check and method.interval."
            )
        return getattr(self._own, "state", {})

    def decide(self, epoch: int, statistics: Statistics, ratings: int) -> Decision:
        if not self.samples(epoch):
            return Decision()
        budget, own, groups = self.budget, self._own, []
        for side, n in budget.groups():
            if (bits := budget.format((side, n)).bits) < Format.FP32.bits:
                sums, size = (
                    statistics.gradients[side][n],
                    (budget.rows[side][n], budget.ratings[side][n]),
                )
                groups.append(custom.Group(side, n, *size, bits, sums[: budget.factors], sums[-1]))
        own.state = copy.deepcopy(self.state)
        chosen, metrics = custom.ask(own, epoch + 1, groups)
        self.state = copy.deepcopy(own.state)
        granted = budget.grant_in_order((x.side, x.number) for x in chosen)
        return Decision(granted, {f"policy/{name}": x for name, x in metrics.items()} | self.bits())


class Switching(_Promoting):
    """Promotes the whole model to fp32 at once, when its gradients have become too aligned."""

    def samples(self, epoch: int) -> bool:
        return super().samples(epoch) and self.budget.format(("user", 0)) != Format.FP32

    def decide(self, epoch: int, statistics: Statistics, ratings: int) -> Decision:
        found = self.check("model", _whole_model(statistics)) if self.samples(epoch) else None
        if not found:
            return Decision()
        budget, metrics = self.budget, {"switching/error": found[0], "switching/ratio": found[1]}
        if found[2] <= 1 or budget.spent() + sum(map(budget.cost, budget.groups())) > budget.limit:
            return Decision(metrics=metrics)
        promote = budget.grant(dict.fromkeys(budget.groups(), found[2]))
        return Decision(promote, metrics | {"switching/epoch": epoch + 1})


class Mpt(EpochPolicy):
    """Mixed-precision training, which takes steps in 16 bits with a fixed loss scale."""

    def arithmetic(self, epoch: int) -> Arithmetic:
        return LossScaled(self.settings.loss_scale)

    def decide(self, epoch: int, statistics: Statistics, ratings: int) -> Decision:
        return Decision(metrics={"mpt/overflows": int(statistics.totals["overflows"])})


class Muppet(EpochPolicy):
    """Uses fixed-point steps, and widens them along `LADDER` as recent gradients lose diversity."""

    def initial_state(self) -> dict[str, Any]:
        return self._at_width(self.settings.start_bits or LADDER[0])

    def arithmetic(self, epoch: int) -> Arithmetic:
        return FixedPoint(2 ** (self.state["bits"] - 1)) if self.samples(epoch) else Plain()

    def samples(self, epoch: int) -> bool:
        return self.state["bits"] < LADDER[-1]

    def decide(self, epoch: int, statistics: Statistics, ratings: int) -> Decision:
        settings, state = self.settings, self.state
        decision = Decision(metrics={"muppet/bits": state["bits"]})
        if not self.samples(epoch):
            return decision
        state["recent"] = [*state["recent"], _whole_model(statistics).tolist()][-settings.window :]
        sums = np.sum(state["recent"], axis=0)
        alignment = np.square(sums[:-1]).sum()
        if len(state["recent"]) < settings.window or alignment == 0:
            return decision
        diversity = float(sums[-1] / alignment)
        state["highest"] = max(state["highest"], diversity)
        ratio = state["highest"] / diversity
        threshold = 1 + settings.margin * math.exp(-settings.margin_decay * epoch)
        state["violations"] += ratio > threshold
        if state["violations"] >= settings.violations:
            self.state = self._at_width(LADDER[LADDER.index(state["bits"]) + 1])
        decision.metrics |= {
            "muppet/diversity": diversity,
            "muppet/ratio": ratio,
            "muppet/threshold": threshold,
        }
        return decision

    @staticmethod
    def _at_width(bits: int) -> dict[str, Any]:
        """Return the fresh state with which training at this bit width starts."""
        return {"bits": bits, "recent": [], "highest": 0.0, "violations": 0}


class Afp(EpochPolicy):
    """Adaptive fixed point, in which the kernels choose between 8 and 16 bits as they train."""

    def arithmetic(self, epoch: int) -> Arithmetic:
        s = self.settings
        eager_share = s.eager_share if epoch == 0 else 0.0
        return Adaptive(s.tolerance, s.momentum, s.check_scale, eager_share)

    def decide(self, epoch: int, statistics: Statistics, ratings: int) -> Decision:
        shares = {x: statistics.totals[f"8bit/{x}"] / ratings for x in (*SIDES, "backward")}
        return Decision(metrics={f"afp/share_8bit/{name}": share for name, share in shares.items()})


def _whole_model(statistics: Statistics) -> Sums:
    """Return sum(g_p + g_q) over all groups, with sum(|g_p|^2 + |g_q|^2) as the last entry."""
    return statistics.gradients["user"].sum(axis=0) + statistics.gradients["item"].sum(axis=0)
