"""The held-out parts of a data set, as a finished model knows their ids."""

from mf_triton.data.dataset import Dataset, HeldOut
from mf_triton.data.ids import find
from mf_triton.model.factors import Factors
from mf_triton.storage.tables import SIDES


def held_out_parts(model: Factors, dataset: Dataset) -> dict[str, HeldOut]:
    """The held-out parts, by position in a model that may know more ids than training did."""
    if not dataset.features:
        return dataset.held_out
    parts = {}
    for name, part in dataset.held_out.items():
        table = dataset.as_table(name)
        users, items = (find(table[x].combine_chunks(), model.side(x).ids) for x in SIDES)
        parts[name] = HeldOut(users, items, part.values)
    return parts
