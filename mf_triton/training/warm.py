"""Starting a run from the rows of an earlier model."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa

from mf_triton.data.dataset import Dataset
from mf_triton.errors import UserError
from mf_triton.model.base import Model
from mf_triton.model.file import MODELS, load_model
from mf_triton.model.ids import find
from mf_triton.model.losses import Array
from mf_triton.model.matrices import BATCH, Piece, Snapshot
from mf_triton.model.sides import Side
from mf_triton.pieces import Arrays, pieces
from mf_triton.settings import TrainSettings

# A model does not store Adagrad's accumulators. Training adds about this much for each pair.
SQUARES_PER_PAIR = 4.0
# Only the limited number of epochs keeps a row with few ratings from overfitting, so a warm start
# shrinks such a row. With these numbers of ratings, it keeps half of its factors or of its bias.
HALF_OF_FACTORS, HALF_OF_BIAS = 35.0, 2.0


def kept_of_factors(counts: Array) -> Array:
    """Return the share of its factors that each row keeps, from an array of rating counts."""
    return counts / (counts + HALF_OF_FACTORS)


def load_earlier(path: str, train: TrainSettings) -> Model:
    """Load the `warm_start` model, and raise if its kind or its number of factors differs."""
    model = load_model(path)[0]
    if (own := type(model)) is not (asked := MODELS[train.recipe]):
        is_default = own.recipe == "default"
        verb = "Add" if asked.recipe == "default" else "Choose"
        remedy = f"Leave out train={asked.recipe}" if is_default else f"{verb} train={own.recipe}"
        raise UserError(
            f"warm_start={path} was trained with another kind of loss or recipe. {remedy}."
        )
    if model.k != train.factors:
        raise UserError(f"warm_start={path} has {model.k} factors. Set train.factors={model.k}.")
    return model


def warnings_about_earlier(model: Model, dataset: Dataset) -> list[str]:
    """Return warnings if the warm-start model knows none of the ids, or saw held-out pairs."""
    users, items = (np.append(find(ids, model.side(x).ids), -1) for x, ids in dataset.ids.items())
    if users.max() < 0 or items.max() < 0:
        return ["The model of warm_start knows none of these users, or none of these items."]
    seen = {x: model.knows(events) for x, events in dataset.held_events.items()}
    for name in dataset.held_out.keys() - seen.keys():
        part = dataset.held_out[name]
        seen[name] = model.overlap(users[part.users], items[part.items])
    return [
        f"The model of warm_start was trained on {count:,} of the {name} pairs, which flatters the "
        "result. Split by time, or give dataset.test_path."
        for name, count in sorted(seen.items())
        if count
    ]


def known_pieces(
    model: Model, dataset: Dataset, orders: Arrays, columns: Arrays
) -> Iterator[Piece]:
    """Yield, unchanged, the model's rows for those of the data set's ids that it knows.

    `columns` has, for each side of the model, the value that each row trains beside its factors.
    """
    for side, ids in dataset.ids.items():
        for _, rows, known in known_rows(model.side(side), ids, orders[side], columns[side]):
            yield Piece(side, rows, Snapshot(known.factors, known.biases[:, None]))


def known_rows(
    earlier: Side, ids: pa.Array, order: np.ndarray, column: np.ndarray | None = None
) -> Iterator[tuple[np.ndarray, np.ndarray, Side]]:
    """Yield (codes, rows, side) in batches, for those of `ids` that the earlier model knows.

    Codes are positions in `ids`, and `order` maps them to rows of the training table. The side has
    the earlier values for those ids. If `column` is given, with a value for each of `earlier`'s
    ids, it replaces the biases.
    """
    positions, column = find(ids, earlier.ids), earlier.biases if column is None else column
    known = np.flatnonzero(positions >= 0)
    for part in pieces(known, size=BATCH // earlier.factors.shape[1]):
        codes, own = known[part], positions[known[part]]
        values = earlier.factors.take(own), column[own].astype(np.float32)
        yield codes, order[codes], Side(earlier.ids.take(own), *values)


def rescaled(side: Side, model: Model, offset: float, unit: float) -> Side:
    """Convert one side of a model to a training scale with another offset and unit.

    Converting both sides leaves the scores of known pairs unchanged in the ratings' units.
    """
    ratio, shift = model.unit / unit, (model.offset - offset) / unit
    factors = side.factors.scaled(ratio**0.5)
    return replace(side, factors=factors, biases=side.biases * ratio + shift / 2)
