"""Where the epoch loop meets other workers. This base class is the case of having none."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch

from mf_triton.data.peers import ALONE
from mf_triton.kernels.contract import Shard, Span, Step, Sums
from mf_triton.storage.matrices import Snapshot
from mf_triton.storage.tables import Table
from mf_triton.storage.transfers import upload
from mf_triton.training.checkpoints import write_checkpoint

Value = TypeVar("Value")


class Exchange:
    rank = 0
    workers = 1
    peers = ALONE  # for reading the data
    spans = 1  # in an epoch
    shared: Sequence[str] = ()  # the sides that have rows on several workers
    reports_objective = False

    def share(self, whole: Shard | None, scratch: Path | None = None) -> Shard:
        """This worker's part of the whole, which only the first worker is given.

        Ratings that would crowd its memory go to the disk of the folder `scratch`.
        """
        assert whole is not None
        return whole

    def broadcast(self, value: Any) -> Any:
        """The first worker's value."""
        return value

    def broadcast_each(self, values: Iterable[Value]) -> Iterator[Value]:
        """The first worker's values, one at a time."""
        source = iter(values if self.rank == 0 else ())
        while (value := self.broadcast(next(source, None))) is not None:
            yield value

    def warnings(self, epochs: int) -> list[str]:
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

    def sum_on_device(self, values: torch.Tensor) -> torch.Tensor:
        """The same for a float64 tensor. A lone worker's never leaves its device."""
        if self.workers == 1:
            return values
        return upload(self.all_reduce(values.cpu().numpy()), values.device)

    def summary(self) -> dict[str, Any] | None:
        """What describes the whole distributed run."""
        return None

    def gather(self, side: str, table: Table, wanted: Any = None) -> Snapshot | None:
        """On the first worker, a side's `Table.snapshot`: of some rows, or of all."""
        return table.snapshot(None if wanted is None else upload(wanted, table.device).long())

    def checkpoint(self, folder: Path, header: dict[str, Any], tables: dict[str, Table]) -> None:
        """Save the tables, with the first worker's header."""
        write_checkpoint(folder, header, {name: table.snapshot() for name, table in tables.items()})

    def close(self) -> None:
        """End the exchange in good order."""
