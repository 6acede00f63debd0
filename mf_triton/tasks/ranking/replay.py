"""Building the training data for an update of a ranking model.

Training on the new pairs alone would make their rows forget what they had learnt, and would draw
negatives only from the new pairs' items. So the model's earlier pairs are replayed with them: all
the pairs of the users who have new ones, and a sample of the rest, weighted to stand for the whole.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from mf_triton.data.ids import appended, encode, find
from mf_triton.data.ordering import settle_repeats
from mf_triton.data.ratings import Ratings, select
from mf_triton.model.factors import Factors
from mf_triton.objective.losses import RankingLoss

# The sample of the other users' pairs aims at this minimum size, or at this multiple of the updated
# users' pairs if that is more.
FEWEST_SAMPLED, SAMPLED_PER_OWN = 2**16, 4
FEWEST_OF_AN_ITEM = 64  # The sample aims at this many pairs or more of each item with a new pair.


class Replay(NamedTuple):
    ratings: Ratings  # the pairs to train on, with their weights as values
    item_counts: Any  # (items,) each item's count among all old and new pairs, by its code
    estimates: Any  # (items,) those counts as estimated from the weighted sample


def replay(pairs: Ratings, changed: dict[str, pa.Array], loss: RankingLoss, seed: int) -> Replay:
    """Return the pairs of the users who have new ones, and a weighted sample of the other pairs.

    `changed` has, for each side, the ids that have a new pair.
    """
    own = find(pairs.user_ids, changed["user"]) >= 0
    fresh_items = find(pairs.item_ids, changed["item"]) >= 0
    own, counts = own[pairs.users], np.bincount(pairs.items, minlength=len(fresh_items))
    share = max(FEWEST_SAMPLED, SAMPLED_PER_OWN * own.sum()) / max((~own).sum(), 1)
    by_item = np.maximum(share, fresh_items * FEWEST_OF_AN_ITEM / np.maximum(counts, 1))
    chances = np.where(own, 1, np.minimum(by_item, 1)[pairs.items])
    kept = np.random.default_rng(seed).random(len(pairs)) < chances
    sample, stands_for = select(pairs, kept), 1 / chances[kept]
    weights = loss.as_trained(sample.values) * stands_for
    estimates = np.bincount(sample.items, stands_for, len(counts))
    return Replay(replace(sample, values=weights.astype(np.float32)), counts, estimates)


def all_pairs(model: Factors, new: Ratings) -> Ratings:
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


def codes_among(old: pa.Array, new: pa.Array) -> tuple[Any, pa.Array]:
    """Return the codes of the `new` ids, and the distinct ids of both with the `old` ones first."""
    codes, ids = encode(appended(old, new))
    return codes[len(old) :], ids
