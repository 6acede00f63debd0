"""Where the epoch loop meets other workers. This base class is the case of having none."""

from collections.abc import Sequence
from typing import Any

import torch

from mf_triton.kernels.contract import Shard, Span, Step, Sums
from mf_triton.storage.matrices import Snapshot
from mf_triton.storage.tables import Table


class Exchange:
    rank = 0
    workers = 1
    spans = 1  # in an epoch
    shared: Sequence[str] = ()  # the sides that have rows on several workers
    reports_objective = False

    def share(self, whole: Shard | None) -> Shard:
        """This worker's part of the whole, which only the first worker is given."""
        assert whole is not None
        return whole

    def broadcast(self, value: Any) -> Any:
        """The first worker's value."""
        return value

    def doubts(self, epochs: int) -> list[str]:
        """Warnings about settings that do not suit a run of this length."""
        return []

    def attach(self, tables: dict[str, Table]) -> None:
        """Start from these tables. Where workers differ on a row, its owner's value holds."""

    def compile(self) -> None:
        """Run the kernels of an exchange on no rows."""

    def after_span(self, step: Step, span: Span, steps: dict[str, torch.Tensor]) -> None:
        """Share the progress made in a span. After an epoch's last, all copies of a row agree."""

    def reconcile(self) -> None:
        """After each worker has changed its rows between epochs, let the owners' values hold."""

    def promote(self, side: str, groups: list[int]) -> None:
        """Follow a promotion in any copies of rows that are kept here."""

    def metrics(self, seconds: dict[str, float]) -> dict[str, float]:
        """What the exchange did in the epoch just ended, given its seconds by phase."""
        return {}

    def all_reduce(self, values: Sums) -> Sums:
        """The sum over all workers."""
        return values

    def summary(self) -> dict[str, Any] | None:
        """What describes the whole distributed run."""
        return None

    def gather(self, side: str, table: Table, wanted: Any = None) -> Snapshot | None:
        """On the first worker, a side's `Table.snapshot`: of all rows, or of some ascending."""
        return table.snapshot(None if wanted is None else torch.tensor(wanted).to(table.device))

    def scatter(self, side: str, table: Table, whole: Snapshot | None) -> None:
        """The reverse of `gather`."""
        assert whole is not None
        table.restore(whole)

    def close(self) -> None:
        """End the exchange in good order."""
