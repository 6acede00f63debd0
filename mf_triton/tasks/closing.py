"""Preparing a data set's held-out pairs for the evaluation of a finished model."""

from mf_triton.data.dataset import Dataset, HeldOut
from mf_triton.data.ids import find
from mf_triton.model.factors import Factors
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
