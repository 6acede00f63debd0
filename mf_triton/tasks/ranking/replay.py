"""What a ranking model trains on when it is given more pairs.

New pairs alone would pull their rows away from all that those had learnt, and have only each other
for negatives. So the model's own pairs are replayed with them: all those of the new pairs' users,
and a sample of the rest, weighted to stand for the whole.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from mf_triton.data.ids import appended, encode
from mf_triton.data.ordering import settle_repeats
from mf_triton.data.ratings import Ratings, select
from mf_triton.model.factors import Factors
from mf_triton.objective.losses import RankingLoss

FEWEST_SAMPLED, SAMPLED_PER_OWN = 2**16, 4  # of the other users' pairs
FEWEST_OF_AN_ITEM = 64  # that has a new pair


class Replay(NamedTuple):
    ratings: Ratings  # whose values are weights
    item_counts: Any  # by the item codes of `ratings`: among all pairs, old and new
    estimates: Any  # the same, as the weighted sample has them


def replay(model: Factors, new: Ratings, loss: RankingLoss, seed: int) -> Replay:
    pairs = _with_history(model, new)
    own, fresh_items = np.zeros(len(pairs.user_ids), bool), np.zeros(len(pairs.item_ids), bool)
    own[_codes(model.users.ids, new.user_ids)[0][new.users]] = True
    fresh_items[_codes(model.items.ids, new.item_ids)[0][new.items]] = True
    own, counts = own[pairs.users], np.bincount(pairs.items, minlength=len(fresh_items))
    share = max(FEWEST_SAMPLED, SAMPLED_PER_OWN * own.sum()) / max((~own).sum(), 1)
    by_item = np.maximum(share, fresh_items * FEWEST_OF_AN_ITEM / np.maximum(counts, 1))
    chances = np.where(own, 1, np.minimum(by_item, 1)[pairs.items])
    kept = np.random.default_rng(seed).random(len(pairs)) < chances
    sample, stands_for = select(pairs, kept), 1 / chances[kept]
    weights = loss.as_trained(sample.values) * stands_for
    estimates = np.bincount(sample.items, stands_for, len(counts))
    return Replay(replace(sample, values=weights.astype(np.float32)), counts, estimates)


def _with_history(model: Factors, new: Ratings) -> Ratings:
    """The model keeps no counts, so each of its pairs is one event."""
    user_codes, user_ids = _codes(model.users.ids, new.user_ids)
    item_codes, item_ids = _codes(model.items.ids, new.item_ids)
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


def _codes(old: pa.Array, new: pa.Array) -> tuple[Any, pa.Array]:
    """The new ids' codes, and all the ids, of which the old come first."""
    codes, ids = encode(appended(old, new))
    return codes[len(old) :], ids
