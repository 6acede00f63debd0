"""How torchrun's workers agree on each job, in a store that outlives jobs and restarts.

The store may still have the keys of an earlier attempt, and the nodes count restarts differently.
So each worker asks under a new random name, and rank 0 answers with a new prefix for the job's
keys.
"""

import pickle
import secrets
import time
from functools import cache
from typing import Any, NamedTuple

import torch.distributed as dist

from mf_triton.distributed.world import PATIENCE

POLL_SECONDS = 0.05


class Meeting(NamedTuple):
    """What a worker needs to take part in one job."""

    store: Any  # has only this job's keys
    rank: int
    size: int
    job: Any


def meet(job: Any = None) -> Meeting:
    """Wait for all the workers, and return with rank 0's `job`, which must be picklable."""
    store, rank, size = _connect()
    name = secrets.token_hex(8)
    if rank:
        store.set(f"asking/{rank}", name)
        store.wait([f"answer/{name}"], PATIENCE)
        prefix, job = pickle.loads(store.get(f"answer/{name}"))
        store.set(f"{prefix}/joined/{rank}", "")
        return Meeting(dist.PrefixStore(prefix, store), rank, size, job)
    waiting = list(range(1, size))
    while waiting := [x for x in waiting if not store.check([f"{name}/joined/{x}"])]:
        for other in waiting:
            # An asker that was answered before keeps that answer.
            asker = store.get(f"asking/{other}").decode()
            store.compare_set(f"answer/{asker}", "", pickle.dumps((name, job)))
        time.sleep(POLL_SECONDS)
    return Meeting(dist.PrefixStore(name, store), rank, size, job)


@cache
def _connect() -> tuple[Any, int, int]:
    """Return torchrun's store, this worker's rank and the number of workers."""
    store, rank, size = next(dist.rendezvous("env://"))
    return dist.PrefixStore("mf_triton", store), rank, size
