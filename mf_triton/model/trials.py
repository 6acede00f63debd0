"""The users whose lists are judged, and the items that they went on to pick."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from .lists import ItemSets, Positions
from .timelines import Timelines

# The most scores (users times items) that a run evaluates before it samples users.
MOST_SCORES = 2**33
FEWEST_USERS = 1024  # Neither a sample nor a batch is limited to fewer users than this.

Metrics = dict[str, Any]


@dataclass(frozen=True)
class Trial:
    """Some users, and what is relevant to each.

    Attributes:
        users: their positions in the model, with -1 for each newcomer.
        owners, items: item `items[x]` is relevant to `users[owners[x]]`. An unknown item is -1.
        banned: items that each user's list leaves out, beside their own.
        history: each user's events between training and the trial.
    """

    users: Positions
    owners: Positions
    items: Positions
    banned: ItemSets | None = None
    history: Timelines | None = None

    @classmethod
    def of_known(
        cls, users: Positions, items: Positions, banned: tuple[Any, Any] | None = None
    ) -> Self:
        """Return the trial of some pairs of positions, without those of unknown users.

        `banned` has the user and item positions of pairs to leave out of the lists.
        """
        asked, owners = np.unique(users[users >= 0], return_inverse=True)
        return cls(asked, owners, items[users >= 0], banned and ItemSets.of_pairs(*banned, asked))

    def sample(self, most: int) -> "Trial":
        """Return the trial of a fixed sample of `most` users, or of all if there are no more."""
        if len(self.users) <= most:
            return self
        chosen = np.sort(np.random.default_rng(0).choice(len(self.users), most, False))
        kept = np.isin(self.owners, chosen)
        return Trial(
            self.users[chosen],
            np.searchsorted(chosen, self.owners[kept]),
            self.items[kept],
            self.banned and self.banned.take(chosen),
            self.history and self.history.take(chosen),
        )

    def affordable(self, items: int, times: int = 1) -> "Trial":
        """Return a sample, if scoring the items `times` times would exceed `MOST_SCORES`."""
        return self.sample(max(FEWEST_USERS, MOST_SCORES // times // items))
