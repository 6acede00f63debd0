"""The order in which blocks are trained, and how threads share them out.

Only the order of tasks with a partition in common affects the result. So any free thread takes any
task whose two partitions have finished their earlier ones: results repeat, yet a core that is
slowed down does not hold up the others.
"""

import math
from collections.abc import Callable
from threading import Condition
from typing import NamedTuple

import numpy as np

from mf_triton.ops.contract import Span, Step
from mf_triton.ops.cpu.aliases import Flags, Ints

# A user who meets each partition of items all at once ends up fitted to the last: on Jester that
# costs 0.03 RMSE. So an epoch passes over the blocks several times, taking a part of each. With
# many partitions fewer passes do, and tasks stay long enough to be worth scheduling.
MOST_PASSES, ROUNDS_WANTED = 4, 24


class Task(NamedTuple):
    """Some chunks of one block, which one thread trains in one call of the kernel."""

    users: int  # the block's partition of users; `items` is its partition of items
    items: int
    chunks: Ints
    sampled: Flags  # for each chunk, whether to sum its gradients
    key: int  # the seed of the rounding noise


def plan(blocks: list[list[Ints]], step: Step, span: Span) -> list[Task]:
    """Return a span's tasks in order, given each block's chunks as `blocks[users][items]`.

    All the random choices follow from the step's key.
    """
    partitions, random = len(blocks), np.random.default_rng(step.key)
    orders = [[random.permutation(len(chunks)) for chunks in row] for row in blocks]
    passes = (
        math.ceil(min(MOST_PASSES, ROUNDS_WANTED / partitions) / span.parts)
        if partitions > 1
        else 1
    )
    random, tasks = np.random.default_rng([step.key, span.part, 1]), []
    for index in range(span.part * passes, (span.part + 1) * passes):
        for shift in random.permutation(partitions).tolist():
            for users in range(partitions):
                items = (users + shift) % partitions
                order = orders[users][items]
                part = Span(index, span.parts * passes).of(len(order))
                places = np.arange(part.start, part.stop)
                sampled = places % step.sample_every == 0 if step.sample_every else places < 0
                chunks = blocks[users][items][order[part]]
                tasks.append(Task(users, items, chunks, sampled, int(random.integers(2**32))))
    return tasks


class Scheduler:
    """Gives tasks to the threads that call `work`."""

    def __init__(self, tasks: list[Task], train: Callable[[Task], object]) -> None:
        self._waiting, self._train = list(tasks), train
        # Each running task's user partition -> its item partition.
        self._running: dict[int, int] = {}
        self._partitions = len({task.users for task in tasks})
        self._changed = Condition()

    def work(self) -> None:
        """Take tasks until none is left. If one thread fails, the others stop too."""
        try:
            while task := self._take():
                self._train(task)
                with self._changed:
                    del self._running[task.users]
                    self._changed.notify_all()
        finally:
            with self._changed:
                self._waiting.clear()
                self._changed.notify_all()

    def _take(self) -> Task | None:
        """Wait until a task is ready and claim it. Return None if no task is left."""
        with self._changed:
            while self._waiting:
                if (ready := self._first_ready()) is not None:
                    task = self._waiting.pop(ready)
                    self._running[task.users] = task.items
                    return task
                self._changed.wait()
        return None

    def _first_ready(self) -> int | None:
        """Return the index of the first waiting task that can start, or None.

        A task can start if it shares no partition with a running task or an earlier waiting one.
        """
        users, items = set(self._running), set(self._running.values())
        for place, task in enumerate(self._waiting):
            if task.users not in users and task.items not in items:
                return place
            users.add(task.users)
            items.add(task.items)
            if len(users) == self._partitions:
                break
        return None
