"""Preparing a data set's held-out pairs for evaluation, and naming the results."""

from collections.abc import Sequence

from mf_triton.data.dataset import Dataset, HeldOut
from mf_triton.data.ids import encode, find
from mf_triton.data.ratings import Ratings
from mf_triton.model.factors import Factors
from mf_triton.model.metrics import BASELINE, FAVOURITES, RECENT, Metrics
from mf_triton.scoring.quality import baseline_key
from mf_triton.storage.tables import SIDES


def held_out_parts(model: Factors, dataset: Dataset) -> dict[str, HeldOut]:
    """Return the validation and test pairs, with their ids as positions in the finished model.

    With features, the model may know ids that had no training rating, so they are looked up again.
    """
    if not dataset.features:
        return dataset.held_out
    parts = {}
    for name, part in dataset.held_out.items():
        table = dataset.as_table(name)
        users, items = (find(table[x].combine_chunks(), model.side(x).ids) for x in SIDES)
        parts[name] = HeldOut(users, items, part.values)
    return parts


def held_out_pairs(dataset: Dataset, name: str) -> Ratings:
    """Return a held-out part's events under their own ids, which tell unknown users apart."""
    table = dataset.as_table(name)
    (users, user_ids), (items, item_ids) = (encode(table[x].combine_chunks()) for x in SIDES)
    return Ratings(users, items, dataset.parts[name].values, user_ids, item_ids, implicit=True)


def as_recorded(part: str, found: Metrics, names: Sequence[str]) -> Metrics:
    """Return some of `evaluate`'s metrics for the part "test" or "valid", under a run's keys.

    Those of the model and of the most popular items are None if they were not found.
    """
    metrics = {}
    for name in names:
        metrics[f"{part}_{name}"] = found.get(name)
        metrics[baseline_key(f"{part}_{name}")] = found.get(BASELINE + name)
        for rule, prefix in (("recent", RECENT), ("favourites", FAVOURITES)):
            if prefix + name in found:
                metrics[baseline_key(f"{part}_{rule}_{name}")] = found[prefix + name]
    return metrics
