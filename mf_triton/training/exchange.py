"""The interface through which the epoch loop communicates with other workers."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch

from mf_triton.data.peers import ALONE
from mf_triton.model.matrices import Snapshot
from mf_triton.ops.contract import Span, Step, Sums
from mf_triton.ops.tables import Table
from mf_triton.ops.transfers import upload
from mf_triton.training.checkpoints import write_checkpoint
from mf_triton.training.shards import TrainingShard

Value = TypeVar("Value")


class Exchange:
    """The exchange of a lone process. The distributed modes override its methods.

    The first worker is the one with rank 0.
    """

    rank = 0
    workers = 1
    peers = ALONE  # the processes that read the data together
    spans = 1  # the number of parts in an epoch, each followed by an exchange
    shared: Sequence[str] = ()  # the sides that have rows on several workers
    reports_objective = False  # whether to measure the training objective in each epoch

    def share(self, whole: TrainingShard | None, scratch: Path | None = None) -> TrainingShard:
        """Return this worker's shard. Only the first worker is given the `whole` data.

        Ratings that would crowd this worker's memory are kept on disk, in the folder `scratch`.
        """
        assert whole is not None
        return whole

    def broadcast(self, value: Any) -> Any:
        """Return the first worker's value on every worker."""
        return value

    def broadcast_each(self, values: Iterable[Value]) -> Iterator[Value]:
        """Yield the first worker's values on every worker, one at a time. No value may be None."""
        source = iter(values if self.rank == 0 else ())
        while (value := self.broadcast(next(source, None))) is not None:
            yield value

    def warnings(self, epochs: int) -> list[str]:
        """Return warnings about settings that do not suit a run of this many epochs."""
        return []

    def attach(self, tables: dict[str, Table]) -> None:
        """Start exchanging rows of these tables. Where copies of a row differ, its owner's wins."""

    def compile(self) -> None:
        """Compile the kernels that an exchange uses, by running them on no rows."""

    def after_span(self, step: Step, span: Span, steps: dict[str, torch.Tensor]) -> None:
        """Exchange the updates made in a span. After an epoch's last, all copies of a row agree.

        `steps` gives, for each shared side, the number of steps that each local row took.
        """

    def reconcile(self) -> None:
        """Overwrite every copy of a row with its owner's, after rows change between epochs."""

    def promote(self, side: str, groups: list[int]) -> None:
        """Apply a table's promotion to any copies of its rows that the exchange keeps."""

    def metrics(self, seconds: dict[str, float]) -> dict[str, float]:
        """Return the exchange's metrics for the epoch just ended, given its seconds by phase."""
        return {}

    def all_reduce(self, values: Sums) -> Sums:
        """Return the sum of an array over all workers."""
        return values

    def sum_on_device(self, values: torch.Tensor) -> torch.Tensor:
        """Return the sum of a float64 tensor over all workers. A lone worker makes no copy."""
        if self.workers == 1:
            return values
        return upload(self.all_reduce(values.cpu().numpy()), values.device)

    def summary(self) -> dict[str, Any] | None:
        """Return a description of the whole distributed run, or None if it is not distributed."""
        return None

    def gather(self, side: str, table: Table, wanted: np.ndarray | None = None) -> Snapshot | None:
        """Return a snapshot of a side's rows on the first worker, and None on the others.

        `wanted` is an integer array of global row numbers, or None for all rows.
        """
        return table.snapshot(None if wanted is None else upload(wanted, table.device).long())

    def checkpoint(self, folder: Path, header: dict[str, Any], tables: dict[str, Table]) -> None:
        """Save the tables, with the first worker's header."""
        write_checkpoint(folder, header, {name: table.snapshot() for name, table in tables.items()})

    def close(self) -> None:
        """Shut the exchange down cleanly."""
