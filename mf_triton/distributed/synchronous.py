"""`gasgd` and `model_average`: after each fold, owners merge the changes and publish the rows."""

import torch
from torch import Tensor

from mf_triton.distributed.replicas import Changes
from mf_triton.distributed.sharded import Sharded
from mf_triton.precision.damping import damping, pace, progress
from mf_triton.precision.policies import SIDES
from mf_triton.precision.step import Span, Step


def merge(arrivals: list[Changes], size: int, rule: str, a: float) -> tuple[Tensor, Tensor]:
    """Combine one `Changes` from each worker, whose rows are slots below `size`.

    Returns a mask of the slots that anyone changed, and the merged change of each.
    """
    summed = arrivals[0].change.new_zeros(size, arrivals[0].change.shape[1])
    steps, progressed = summed.new_zeros(2, size, dtype=torch.float64)
    for slots, own_steps, change in arrivals:
        summed.index_add_(0, slots, change * own_steps[:, None] if rule == "mean" else change)
        steps[slots] += own_steps
        progressed[slots] += progress(own_steps, a)
    scales = {
        "damped": damping(steps, progressed, a),
        "mean": 1 / steps,
        "average": torch.full_like(steps, 1 / len(arrivals)),
    }
    return steps > 0, summed.mul_(scales[rule].float()[:, None])[steps > 0]


class Gasgd(Sharded):
    reports_objective = True

    @property
    def rule(self) -> str:
        return self.settings.merge

    def after_span(self, step: Step, span: Span) -> None:
        steps = dict(zip(SIDES, self.backend.count_steps(step, span), strict=True))
        self.random.manual_seed(step.key * span.count + span.index)
        for side, copies in self.copies.items():
            originals = self.originals[side]
            messages = self.team.swap(
                [changes.pack() for changes in copies.take_changes(steps[side])]
            )
            arrivals = [Changes.unpack(message, copies.table.factors) for message in messages]
            arrivals = [
                changes._replace(rows=originals.slots(changes.rows)) for changes in arrivals
            ]
            changed, change = merge(
                arrivals, len(originals.rows), self.rule, pace(step.lr, self.rms)
            )
            originals.add(changed.nonzero()[:, 0], change, self.random)
            self.publish(side, changed)
        self.team.count(syncs=1)


class ModelAverage(Gasgd):
    reports_objective = False
    rule = "average"

    def count_spans(self) -> int:
        period = self.settings.sync_period
        return -(-max(self.loads) // period) if period else self.settings.syncs_per_epoch
