"""Policies: what arithmetic each epoch uses, and which groups leave 16 bits after it.

Epochs count from 0. A policy's whole memory is the JSON-ready dictionary `state`.
"""

import copy
import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mf_triton.precision.formats import (
    Adaptive,
    Arithmetic,
    FixedPoint,
    LossScaled,
    Plain,
    Precision,
)
from mf_triton.precision.step import BACKWARD_8BIT, ITEM_8BIT, OVERFLOWS, USER_8BIT, Tally
from mf_triton.settings import MethodSettings

SIDES = ("user", "item")
LADDER = (8, 12, 14, 16, 32)


@dataclass
class Verdict:
    """The groups to promote on each side, and the figures that tell the method's story."""

    promote: dict[str, list[int]] = field(default_factory=dict)
    story: dict[str, float] = field(default_factory=dict)


class Policy:
    """Plain fp32 arithmetic, and no changes."""

    promotes = False

    def __init__(self, settings: MethodSettings, precision: Precision, epochs: int) -> None:
        self.settings, self.precision, self.epochs = settings, precision, epochs
        self.state = self.initial_state()

    def initial_state(self) -> dict[str, Any]:
        return {}

    def arithmetic(self, epoch: int) -> Arithmetic:
        return Plain()

    def samples(self, epoch: int) -> bool:
        """Whether the kernels should gather gradient statistics in this epoch."""
        return False

    def judge(self, epoch: int, tally: Tally, ratings: int) -> Verdict:
        return Verdict()

    def state_dict(self) -> dict[str, Any]:
        return copy.deepcopy(self.state)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.state = copy.deepcopy(state)


class _Promoting(Policy):
    """Promotes rows whose gradients line up, the sign that rounding is eating their steps."""

    promotes = True

    def initial_state(self) -> dict[str, Any]:
        return {"baselines": {}, "promoted": []}

    def samples(self, epoch: int) -> bool:
        assert self.settings.interval is not None
        since = epoch + 1 - self.settings.first_check
        return since >= 0 and since % self.settings.interval == 0 and epoch < self.epochs - 1

    def check(self, name: str, sums: Any) -> tuple[float, float] | None:
        """Judge one set of rows: its error and ratio, unless it is promoted or has no sample."""
        error = float(np.square(sums[:-1]).sum() / sums[-1]) if sums[-1] > 0 else 0.0
        if name in self.state["promoted"] or error == 0:
            return None
        baseline = self.state["baselines"].get(name)
        if baseline is None:
            self.state["baselines"][name] = error
            return error, 1.0
        if error / baseline > self.settings.threshold:
            self.state["promoted"].append(name)
        return error, error / baseline


class Mascot(_Promoting):
    def judge(self, epoch: int, tally: Tally, ratings: int) -> Verdict:
        verdict = Verdict({side: [] for side in SIDES})
        if not self.samples(epoch):
            return verdict
        for side, sums in zip(SIDES, (tally.users, tally.items), strict=True):
            for group, group_sums in enumerate(sums):
                name = f"{side}/{group:03d}"
                found = self.check(name, group_sums)
                promoted = name in self.state["promoted"]
                verdict.story[f"group_bits/{name}"] = 32 if promoted else 16
                if found:
                    verdict.story[f"group_error/{name}"], verdict.story[f"group_ratio/{name}"] = (
                        found
                    )
                    verdict.promote[side] += [group] * promoted
        return verdict


class Switching(_Promoting):
    def samples(self, epoch: int) -> bool:
        return super().samples(epoch) and not self.state["promoted"]

    def judge(self, epoch: int, tally: Tally, ratings: int) -> Verdict:
        found = self.check("model", _whole_model(tally)) if self.samples(epoch) else None
        if not found:
            return Verdict()
        story = {"switching/error": found[0], "switching/ratio": found[1]}
        if not self.state["promoted"]:
            return Verdict(story=story)
        return Verdict({side: [0] for side in SIDES}, story | {"switching/epoch": epoch + 1})


class Mpt(Policy):
    def arithmetic(self, epoch: int) -> Arithmetic:
        return LossScaled(self.precision.format, self.settings.loss_scale)

    def judge(self, epoch: int, tally: Tally, ratings: int) -> Verdict:
        return Verdict(story={"mpt/overflows": int(tally.totals[OVERFLOWS])})


class Muppet(Policy):
    """Climbs the ladder of widths when the gradients of recent epochs stop being diverse."""

    def initial_state(self) -> dict[str, Any]:
        return self._at_width(self.settings.start_bits or LADDER[0])

    def arithmetic(self, epoch: int) -> Arithmetic:
        return (
            FixedPoint(self.state["bits"], self.precision.stochastic)
            if self.samples(epoch)
            else Plain()
        )

    def samples(self, epoch: int) -> bool:
        return self.state["bits"] < LADDER[-1]

    def judge(self, epoch: int, tally: Tally, ratings: int) -> Verdict:
        settings, state = self.settings, self.state
        verdict = Verdict(story={"muppet/bits": state["bits"]})
        if not self.samples(epoch):
            return verdict
        state["recent"] = [*state["recent"], _whole_model(tally).tolist()][-settings.window :]
        sums = np.sum(state["recent"], axis=0)
        alignment = np.square(sums[:-1]).sum()
        if len(state["recent"]) < settings.window or alignment == 0:
            return verdict
        diversity = float(sums[-1] / alignment)
        state["highest"] = max(state["highest"], diversity)
        ratio = state["highest"] / diversity
        threshold = 1 + settings.margin * math.exp(-settings.margin_decay * epoch)
        state["violations"] += ratio > threshold
        if state["violations"] >= settings.violations:
            self.state = self._at_width(LADDER[LADDER.index(state["bits"]) + 1])
        verdict.story |= {
            "muppet/diversity": diversity,
            "muppet/ratio": ratio,
            "muppet/threshold": threshold,
        }
        return verdict

    @staticmethod
    def _at_width(bits: int) -> dict[str, Any]:
        return {"bits": bits, "recent": [], "highest": 0.0, "violations": 0}


class Afp(Policy):
    def arithmetic(self, epoch: int) -> Arithmetic:
        s = self.settings
        eager_share = s.eager_share if epoch == 0 else 0.0
        return Adaptive(
            self.precision.stochastic, s.tolerance, s.momentum, s.check_scale, eager_share
        )

    def judge(self, epoch: int, tally: Tally, ratings: int) -> Verdict:
        counters = {"user": USER_8BIT, "item": ITEM_8BIT, "backward": BACKWARD_8BIT}
        shares = {name: float(tally.totals[at]) / ratings for name, at in counters.items()}
        return Verdict(story={f"afp/share_8bit/{name}": share for name, share in shares.items()})


def _whole_model(tally: Tally) -> Any:
    """sum(g_p + g_q), then sum(|g_p|^2 + |g_q|^2)."""
    return tally.users.sum(axis=0) + tally.items.sum(axis=0)
