"""The workers of a job, and their collective operations."""

import os
import pickle
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from mf_triton.distributed.heartbeat import Heartbeat

# Heartbeats notice a lost worker, so a collective may wait as long as loading or compiling takes.
PATIENCE = timedelta(hours=6)


class World:
    """The job's process group, and this worker's counters of bytes sent and seconds spent."""

    def __init__(
        self, store: Any, rank: int, size: int, heartbeat: Heartbeat, *, nccl: bool = False
    ) -> None:
        self.rank, self.size, self.heartbeat = rank, size, heartbeat
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=PATIENCE)
        # NCCL refuses two workers on one GPU, and every worker must make the same choice.
        everyone = self.all_reduce(torch.tensor([int(nccl)])).item() == size
        self._nccl: Any = dist.new_group(backend="nccl", timeout=PATIENCE) if everyone else None
        self._counts: Counter[str] = Counter()
        self._lock, self._sender = threading.Lock(), ThreadPoolExecutor(1)

    def all_reduce(self, values: Tensor) -> Tensor:
        """Return the sum of a CPU tensor over all workers, leaving the tensor unchanged."""
        summed = values.clone()
        dist.all_reduce(summed)
        return summed

    def all_gather(self, value: float) -> list[float]:
        """Return every worker's value, in order of rank."""
        values = torch.zeros(self.size, dtype=torch.float64)
        values[self.rank] = value
        return self.all_reduce(values).tolist()

    def broadcast(self, value: Any) -> Any:
        """Return the first worker's value, which must be picklable, on every worker."""
        box = [value]
        dist.broadcast_object_list(box, src=0)
        return box[0]

    def send(self, value: Any, worker: int) -> None:
        """Send a picklable value to a worker. Its NumPy arrays go separately, without pickling."""
        buffers: list[pickle.PickleBuffer] = []
        outline = pickle.dumps(value, protocol=5, buffer_callback=buffers.append)
        arrays = [np.frombuffer(buffer.raw(), np.uint8) for buffer in buffers]
        dist.send_object_list([outline, [len(array) for array in arrays]], worker)
        for array in arrays:
            dist.send(torch.from_numpy(np.require(array, requirements="W")), worker)

    def receive(self, worker: int) -> Any:
        """Wait for the value that `worker` sends with `send`, and return it."""
        box: list[Any] = [None, None]
        dist.recv_object_list(box, worker)
        arrays = [np.empty(size, np.uint8) for size in box[1]]
        for array in arrays:
            dist.recv(torch.from_numpy(array), worker)
        return pickle.loads(box[0], buffers=arrays)

    def all_to_all_objects(self, make: Callable[[int], Any]) -> list[Any]:
        """Send `make(rank)` to each worker in turn, and return what each sent here, by rank."""
        received = {self.rank: make(self.rank)}
        for shift in range(1, self.size):
            to, source = (self.rank + shift) % self.size, (self.rank - shift) % self.size
            sending = self._sender.submit(self.send, make(to), to)
            received[source] = self.receive(source)
            sending.result()
        return [received[worker] for worker in range(self.size)]

    def all_to_all(self, outgoing: list[Tensor]) -> list[Tensor]:
        """Send each worker its flat int32 message, and receive one from each."""
        own = outgoing[self.rank]
        others = [x for worker, x in enumerate(outgoing) if worker != self.rank]
        sizes = [len(message) * (worker != self.rank) for worker, message in enumerate(outgoing)]
        incoming_sizes = torch.zeros(self.size, dtype=torch.int64)
        with self.timing("waiting"):
            dist.all_to_all_single(incoming_sizes, torch.tensor(sizes))
        with self.timing("copying"):
            sent = others[0] if len(others) == 1 else torch.cat([own[:0], *others])
            sent = sent if self._nccl else sent.cpu()
        received = sent.new_empty(int(incoming_sizes.sum()))
        with self.timing("network"):
            dist.all_to_all_single(received, sent, incoming_sizes.tolist(), sizes, group=self._nccl)
            if self._nccl:
                torch.cuda.synchronize()
        self.count(bytes=4 * sum(sizes))
        with self.timing("copying"):
            incoming = list(received.to(own.device).split(incoming_sizes.tolist()))
        incoming[self.rank] = own
        return incoming

    @contextmanager
    def timing(self, what: str) -> Iterator[None]:
        """Add the seconds that a block takes to the counter named `what`."""
        began = time.perf_counter()
        yield
        self.count(**{what: time.perf_counter() - began})

    def count(self, **amounts: Any) -> None:
        """Add amounts to the named counters. Any thread may call this."""
        with self._lock:
            self._counts.update(amounts)

    def take_counts(self) -> Counter[str]:
        """Return the counters, and reset them."""
        with self._lock:
            counts, self._counts = self._counts, Counter()
        return counts

    def close(self) -> None:
        self.heartbeat.stop()
        dist.barrier()
        dist.destroy_process_group()


def claim_gpu() -> bool:
    """Make this worker's GPU the current one. Returns whether it has that GPU to itself."""
    gpus = torch.cuda.device_count()
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % gpus)
    return gpus >= int(os.environ["LOCAL_WORLD_SIZE"])
