"""Building the training data for an update of a ranking model.

Training on the new pairs alone would make their rows forget what they had learnt, and would draw
negatives only from the new pairs' items. So the model's earlier pairs are replayed with them: all
the pairs of the users who have new ones, and those of a sample of the other users.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from mf_triton.data.ordering import settle_repeats
from mf_triton.data.ratings import Ratings, select
from mf_triton.model.ids import appended, encode, find
from mf_triton.model.losses import RankingLoss
from mf_triton.model.ranking import RankingModel

# The sample of the other users has about this many pairs, or this multiple of the updated users'
# pairs if that is more.
FEWEST_SAMPLED, SAMPLED_PER_OWN = 2**12, 2


class Replay(NamedTuple):
    ratings: Ratings  # the pairs to train on, with their weights as values
    item_counts: np.ndarray  # (items,) each item's count among all old and new pairs, by its code
    replayed_counts: np.ndarray  # (items,) those counts among the pairs to train on


def replay(pairs: Ratings, users: pa.Array, loss: RankingLoss, seed: int) -> Replay:
    """Return the pairs of these users, who have new ones, and of a sample of the other users.

    Whole users are sampled, since a step costs as much for one of a user's pairs as for several.
    """
    is_own = find(pairs.user_ids, users) >= 0
    own = int(is_own[pairs.users].sum())
    share = max(FEWEST_SAMPLED, SAMPLED_PER_OWN * own) / max(len(pairs) - own, 1)
    is_drawn = np.random.default_rng([seed, len(pairs)]).random(len(is_own)) < share
    sample = select(pairs, (is_own | is_drawn)[pairs.users])
    weights = loss.as_trained(sample.values).astype(np.float32)
    counts = (np.bincount(x.items, minlength=len(pairs.item_ids)) for x in (pairs, sample))
    return Replay(replace(sample, values=weights), *counts)


def all_pairs(model: RankingModel, new: Ratings) -> Ratings:
    """Return the model's pairs and the new ones together; a pair in both takes its new count.

    The model does not store event counts, so each of its pairs counts as one event.
    """
    user_codes, user_ids = codes_among(model.users.ids, new.user_ids)
    item_codes, item_ids = codes_among(model.items.ids, new.item_ids)
    old_users = np.arange(len(model.users.ids), dtype=np.int32).repeat(np.diff(model.rated_offsets))
    events = Ratings(
        np.concatenate([old_users, user_codes[new.users]]),
        np.concatenate([model.rated_items, item_codes[new.items]]),
        np.concatenate([np.ones(len(old_users), np.float32), new.values]),
        user_ids,
        item_ids,
        implicit=True,
    )
    return settle_repeats(events, "last")


def codes_among(old: pa.Array, new: pa.Array) -> tuple[np.ndarray, pa.Array]:
    """Return the codes of the `new` ids, and the distinct ids of both with the `old` ones first."""
    codes, ids = encode(appended(old, new))
    return codes[len(old) :], ids
