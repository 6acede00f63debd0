"""The `parameter_server` mode: each worker pushes and pulls at its own pace within an epoch."""

from concurrent.futures import Future

import torch
import torch.distributed as dist
from torch import Tensor

from mf_triton.distributed.messages import Message
from mf_triton.distributed.replicas import DriftingCopies
from mf_triton.distributed.server import Push, Server
from mf_triton.distributed.sharded import Sharded
from mf_triton.distributed.world import PATIENCE
from mf_triton.ops.contract import Span, Step
from mf_triton.ops.tables import Table
from mf_triton.ops.transfers import threads_on
from mf_triton.settings import DistributedSettings

Route = tuple[str, int]  # a side, and the rank of the worker that owns the rows


def warmup_factor(settings: DistributedSettings, sync: int) -> float:
    """Return the share of a change that is applied at a worker's `sync`-th sync, counted from 1."""
    start, length = settings.warmup_start, settings.warmup_syncs
    rising = {
        "none": 1.0,
        "linear": start + (1 - start) * sync / length,
        "staircase": start * (sync // length + 1),
    }
    return min(1.0, rising[settings.warmup])


class ParameterServer(Sharded[DriftingCopies]):
    """An exchange that pushes changes to each row's owner, and pulls the updated rows back.

    With `distributed.pipeline`, the next span trains while a push is in flight.
    """

    copies_class = DriftingCopies

    def count_spans(self) -> int:
        period = self.settings.sync_period
        return (
            max(1, -(-self.loads[self.rank] // period)) if period else self.settings.syncs_per_epoch
        )

    def warnings(self, epochs: int) -> list[str]:
        syncs = epochs * self.spans
        if (reached := warmup_factor(self.settings, syncs)) == 1:
            return []
        return [
            f"The run's {syncs:,} syncs end while the warm-up still takes {reached:.0%} of each "
            f"change. Lower distributed.warmup_syncs, which is {self.settings.warmup_syncs}."
        ]

    def attach(self, tables: dict[str, Table]) -> None:
        super().attach(tables)
        periods = torch.tensor(self.world.all_gather(self.spans), device=self.device)
        self._server = Server(
            self.world, dist.new_group(backend="gloo", timeout=PATIENCE), self.originals, periods
        )
        self._sender = threads_on(self.device)
        self._stream = torch.cuda.Stream() if self.device.type == "cuda" else None
        self._in_flight: Future[dict[Route, Tensor]] | None = None

    def after_span(self, step: Step, span: Span, steps: dict[str, Tensor]) -> None:
        taken = {
            (side, owner): changes
            for side, copies in self.copies.items()
            for owner, changes in enumerate(copies.progress(steps[side]))
            if len(changes.rows)
        }
        if self.settings.pipeline:
            self._land(taken)
        is_last = span.part == span.parts - 1
        messages = {route: changes.words for route, changes in taken.items()}
        del taken  # This lets each message be freed as soon as it is delivered.
        if self._stream:
            self._stream.wait_stream(torch.cuda.current_stream())
        factor = warmup_factor(self.settings, step.epoch * span.parts + span.part + 1)
        self._in_flight = self._sender.submit(self._deliver, messages, step, factor)
        self.world.count(syncs=1)
        if is_last or not self.settings.pipeline:
            self._land({})
        if is_last:
            with self.world.timing("waiting"):
                dist.barrier()  # Every worker's pushes have now been applied.
            self.publish_all()

    def promote(self, side: str, groups: list[int]) -> None:
        super().promote(side, groups)
        if side in self.copies:
            self.copies[side].base.promote(groups)

    def _land(self, unseen: dict[Route, Message]) -> None:
        """Wait for the push in flight, and write the rows that it pulled to the local tables.

        `unseen` holds the changes made here since that push, which are kept on top of those rows.
        """
        with self.world.timing("waiting"):
            pulled, self._in_flight = self._in_flight.result() if self._in_flight else {}, None
        for route in sorted(pulled.keys() | unseen.keys()):
            copies, arrived = self.copies[route[0]], None
            if route in pulled:
                with self.world.timing("copying"):
                    arrived = Message.read(pulled.pop(route).to(self.device), copies.table)
            copies.catch_up(arrived, unseen.get(route), self.random)

    def _deliver(
        self, messages: dict[Route, Tensor], step: Step, factor: float
    ) -> dict[Route, Tensor]:
        """Push each message to its owner, and return the replies. Runs in the sender thread."""
        # Each worker starts with the next rank, so that they do not all queue at one server.
        routes = sorted(messages, key=lambda route: (route[1] - self.rank - 1) % self.workers)
        return {
            (side, owner): self._server.exchange(
                owner,
                Push(side, self._to_host(messages.pop((side, owner))), step.pace(side), factor),
            )
            for side, owner in routes
        }

    def _to_host(self, words: Tensor) -> Tensor:
        """Return a message's words on the host.

        From a GPU they are copied to pinned memory on a second stream, while the training kernel
        runs.
        """
        if self._stream is None:
            return words
        with self.world.timing("copying"), torch.cuda.stream(self._stream):
            return torch.empty(len(words), dtype=words.dtype, pin_memory=True).copy_(words)

    def close(self) -> None:
        self._sender.shutdown()
        self._server.close()
        super().close()
