"""`gasgd` and `model_average`: after each fold, owners merge the changes and publish the rows."""

import torch

from mf_triton.distributed.arithmetic import Term, add
from mf_triton.distributed.parcels import Parcel
from mf_triton.distributed.replicas import Copies
from mf_triton.distributed.sharded import Sharded
from mf_triton.precision.damping import damping, pace, progress
from mf_triton.precision.step import Span, Step


def merge(arrivals: list[Parcel], size: int, rule: str, a: float) -> list[Term]:
    """Weigh one parcel from each worker, whose rows are slots below `size`."""
    steps, progressed = arrivals[0].rows.new_zeros(2, size, dtype=torch.float64)
    for _, slots, own_steps, _ in arrivals:
        steps.index_add_(0, slots, own_steps.double())
        progressed.index_add_(0, slots, progress(own_steps, a))
    scales = {
        "damped": damping(steps, progressed, a),
        "mean": 1 / steps,
        "average": torch.full_like(steps, 1 / len(arrivals)),
    }[rule].float()
    return [
        Term(slots, stored, scales[slots] * own_steps if rule == "mean" else scales[slots])
        for _, slots, own_steps, stored in arrivals
    ]


class Gasgd(Sharded[Copies]):
    copies_class = Copies
    reports_objective = True

    @property
    def rule(self) -> str:
        return self.settings.merge

    def after_span(self, step: Step, span: Span) -> None:
        self.random.manual_seed(step.key * span.count + span.index)
        for side, copies in self.copies.items():
            originals = self.originals[side]
            outgoing = copies.progress(self.backend.count_steps(side, step, span))
            messages = self.team.swap([parcel.message for parcel in outgoing])
            arrivals = [Parcel.unpack(message, copies.table) for message in messages]
            arrivals = [parcel._replace(rows=originals.slots(parcel.rows)) for parcel in arrivals]
            terms = merge(arrivals, len(originals.rows), self.rule, pace(step.lr, self.rms))
            self.publish(side, add(originals.table, terms, self.random, moved=True))
        self.team.count(syncs=1)


class ModelAverage(Gasgd):
    reports_objective = False
    rule = "average"

    def count_spans(self) -> int:
        period = self.settings.sync_period
        return -(-max(self.loads) // period) if period else self.settings.syncs_per_epoch
