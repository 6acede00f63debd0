"""The `gasgd` and `model_average` modes: after each span, owners merge and publish the rows."""

import torch
from torch import Tensor

from mf_triton.distributed.messages import Message
from mf_triton.distributed.replicas import Copies
from mf_triton.distributed.sharded import Sharded
from mf_triton.ops.changes import Term, add
from mf_triton.ops.contract import Span, Step
from mf_triton.ops.optimisers import damping, progress


def merge(arrivals: list[Message], size: int, rule: str, pace: float) -> list[Term]:
    """Return one message from each worker as a term, with a weight for each row's change.

    The messages' rows must be slots below `size`. The rule "damped" scales the sum of the changes
    by `damping`, "mean" weights each by its share of the row's steps, and "average" gives every
    worker the same weight.
    """
    steps, progressed = arrivals[0].rows.new_zeros(2, size, dtype=torch.float64)
    for _, slots, own_steps, _ in arrivals:
        steps.index_add_(0, slots, own_steps.double())
        progressed.index_add_(0, slots, progress(own_steps, pace))
    scales = {
        "damped": damping(steps, progressed, pace),
        "mean": 1 / steps,
        "average": torch.full_like(steps, 1 / len(arrivals)),
    }[rule].float()
    return [
        Term(slots, packed, scales[slots] * own_steps if rule == "mean" else scales[slots])
        for _, slots, own_steps, packed in arrivals
    ]


class Gasgd(Sharded[Copies]):
    """A synchronous exchange that merges the workers' changes by the rule `distributed.merge`."""

    copies_class = Copies
    reports_objective = True

    @property
    def rule(self) -> str:
        return self.settings.merge

    def after_span(self, step: Step, span: Span, steps: dict[str, Tensor]) -> None:
        self.random.manual_seed(step.key * span.parts + span.part)
        for side, copies in self.copies.items():
            originals = self.originals[side]
            outgoing = copies.progress(steps[side])
            messages = self.world.all_to_all([message.words for message in outgoing])
            arrivals = [Message.read(words, copies.table) for words in messages]
            arrivals = [sent._replace(rows=originals.slots(sent.rows)) for sent in arrivals]
            terms = merge(arrivals, len(originals.rows), self.rule, step.pace(side))
            self.publish(side, add(originals.table, terms, self.random, moved=True))
        self.world.count(syncs=1)


class ModelAverage(Gasgd):
    """A synchronous exchange that averages each shared row over all the workers."""

    reports_objective = False
    rule = "average"

    def count_spans(self) -> int:
        period = self.settings.sync_period
        return -(-max(self.loads) // period) if period else self.settings.syncs_per_epoch
