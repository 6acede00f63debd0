"""Starting a run from the rows of an earlier model."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from mf_triton.data.dataset import Dataset
from mf_triton.data.ids import find
from mf_triton.errors import UserError
from mf_triton.model.factors import Factors, Side
from mf_triton.model.file import load_model
from mf_triton.model.metrics import overlap
from mf_triton.pieces import pieces
from mf_triton.settings import TrainSettings
from mf_triton.storage.matrices import BATCH
from mf_triton.tasks import task_for, task_of

# The model keeps no Adagrad sums. This is about what training leaves in one, for each of its pairs.
SQUARES_PER_PAIR = 4.0
# Stopping after some epochs is what keeps a row with few ratings from fitting them too closely, so
# such a row is taken part of the way back to the start. With so many ratings it keeps half.
HALF_OF_FACTORS, HALF_OF_BIAS = 35.0, 2.0


def kept_of_factors(counts: Any) -> Any:
    return counts / (counts + HALF_OF_FACTORS)


def load_earlier(path: str, train: TrainSettings) -> Factors:
    model = load_model(path)[0]
    if (own := task_of(model)) is not (asked := task_for(train)):
        is_default = own.recipe == "default"
        remedy = f"Leave out train={asked.recipe}" if is_default else f"Add train={own.recipe}"
        raise UserError(f"warm_start={path} was trained with another kind of loss. {remedy}.")
    if model.k != train.factors:
        raise UserError(f"warm_start={path} has {model.k} factors. Set train.factors={model.k}.")
    return model


def warnings_about_earlier(model: Factors, dataset: Dataset) -> list[str]:
    users, items = (np.append(find(ids, model.side(x).ids), -1) for x, ids in dataset.ids.items())
    if users.max() < 0 or items.max() < 0:
        return ["The model of warm_start knows none of these users, or none of these items."]
    seen = {
        name: overlap(model, users[x.users], items[x.items]) for name, x in dataset.held_out.items()
    }
    return [
        f"The model of warm_start was trained on {count:,} of the {name} pairs, which flatters the "
        "result. Split by time, or give dataset.test_path."
        for name, count in seen.items()
        if count
    ]


def known_rows(
    earlier: Side, ids: pa.Array, order: Any, column: Any = None
) -> Iterator[tuple[Any, Any, Side]]:
    """In pieces: the codes of the ids that a side has, their rows, and that part of the side.

    Any `column` takes the place of its biases.
    """
    positions, column = find(ids, earlier.ids), earlier.biases if column is None else column
    known = np.flatnonzero(positions >= 0)
    for part in pieces(known, size=BATCH // earlier.factors.shape[1]):
        codes, own = known[part], positions[known[part]]
        values = earlier.factors.take(own), column[own].astype(np.float32)
        yield codes, order[codes], Side(earlier.ids.take(own), *values)


def rescaled(side: Side, model: Factors, offset: float, unit: float) -> Side:
    """One side of a model, for ratings that are trained on another scale."""
    ratio, shift = model.unit / unit, (model.offset - offset) / unit
    factors = side.factors.scaled(ratio**0.5)
    return replace(side, factors=factors, biases=side.biases * ratio + shift / 2)
