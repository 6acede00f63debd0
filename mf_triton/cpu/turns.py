"""The order in which blocks are trained, and how threads share them out.

Only the order of the turns that have a hand in common affects the result. So any free thread takes
any turn whose two hands have finished their earlier ones: results repeat, yet a core that is
slowed down does not hold up the others.
"""

import math
from collections.abc import Callable
from threading import Condition
from typing import Any, NamedTuple

import numpy as np

from mf_triton.precision.step import Span, Step

# A user who meets each hand of items all at once ends up fitted to the last: on Jester that cost
# 0.03 RMSE. So an epoch passes over the blocks several times, taking a part of each. With many
# hands fewer passes do, and turns stay long enough to be worth handing out.
MOST_PASSES, ROUNDS_WANTED = 4, 24


class Turn(NamedTuple):
    """Some chunks of one block."""

    users: int  # the hand
    items: int
    chunks: Any
    sampled: Any  # a flag for each chunk
    key: int  # of the rounding noise


def plan(blocks: list[list[Any]], step: Step, span: Span) -> list[Turn]:
    """A span's turns, given the chunks of `blocks[users][items]`. The step's key decides all."""
    hands, random = len(blocks), np.random.default_rng(step.key)
    orders = [[random.permutation(len(chunks)) for chunks in row] for row in blocks]
    passes = math.ceil(min(MOST_PASSES, ROUNDS_WANTED / hands) / span.count) if hands > 1 else 1
    random, turns = np.random.default_rng([step.key, span.index, 1]), []
    for index in range(span.index * passes, (span.index + 1) * passes):
        for shift in random.permutation(hands).tolist():
            for users in range(hands):
                items = (users + shift) % hands
                order = orders[users][items]
                part = Span(index, span.count * passes).of(len(order))
                places = np.arange(part.start, part.stop)
                sampled = places % step.sample_every == 0 if step.sample_every else places < 0
                chunks = blocks[users][items][order[part]]
                turns.append(Turn(users, items, chunks, sampled, int(random.integers(2**32))))
    return turns


class Queue:
    """Hands out turns to the threads that call `work`."""

    def __init__(self, turns: list[Turn], train: Callable[[Turn], Any]) -> None:
        self._waiting, self._train = list(turns), train
        self._running: dict[int, int] = {}  # the hand of items that each hand of users is on
        self._hands = len({turn.users for turn in turns})
        self._changed = Condition()

    def work(self) -> None:
        """Take turns until none is left. If one thread fails, the others stop too."""
        try:
            while turn := self._take():
                self._train(turn)
                with self._changed:
                    del self._running[turn.users]
                    self._changed.notify_all()
        finally:
            with self._changed:
                self._waiting.clear()
                self._changed.notify_all()

    def _take(self) -> Turn | None:
        with self._changed:
            while self._waiting:
                if (ready := self._first_ready()) is not None:
                    turn = self._waiting.pop(ready)
                    self._running[turn.users] = turn.items
                    return turn
                self._changed.wait()
        return None

    def _first_ready(self) -> int | None:
        users, items = set(self._running), set(self._running.values())
        for place, turn in enumerate(self._waiting):
            if turn.users not in users and turn.items not in items:
                return place
            users.add(turn.users)
            items.add(turn.items)
            if len(users) == self._hands:
                break
        return None
