"""Starting a run from the rows of an earlier model."""

from dataclasses import replace
from typing import Any

import numpy as np

from mf_triton.data.dataset import Dataset
from mf_triton.data.ids import find
from mf_triton.data.ordering import count
from mf_triton.errors import UserError
from mf_triton.model.factors import Factors, Side
from mf_triton.model.file import load_model
from mf_triton.model.metrics import overlap
from mf_triton.objective.losses import Loss, SquaredLoss
from mf_triton.settings import TrainSettings
from mf_triton.storage.matrices import Matrix, Snapshot

# The model keeps no Adagrad sums. This is about what training leaves in one, for each of its pairs.
SQUARES_PER_PAIR = 4.0
# Stopping after some epochs is what keeps a row with few ratings from fitting them too closely, so
# such a row is taken part of the way back to the start. With so many ratings it keeps half.
HALF_OF_FACTORS, HALF_OF_BIAS = 35.0, 2.0


def kept_of_factors(counts: Any) -> Any:
    return counts / (counts + HALF_OF_FACTORS)


def load_earlier(path: str, train: TrainSettings) -> Factors:
    model = load_model(path)[0]
    if model.ranks != train.ranks:
        remedy = "Add train=ranking" if model.ranks else "Leave out train=ranking"
        raise UserError(f"warm_start={path} was trained with another kind of loss. {remedy}.")
    if model.k != train.factors:
        raise UserError(f"warm_start={path} has {model.k} factors. Set train.factors={model.k}.")
    return model


def doubts_of_earlier(model: Factors, dataset: Dataset) -> list[str]:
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


def warm_rows(
    model: Factors, dataset: Dataset, loss: Loss, side: str, of_code: Any, fresh: Snapshot
) -> Snapshot:
    """A side's rows for training on all the data again."""
    earlier, positions = model.side(side), find(dataset.ids[side], model.side(side).ids)
    if not isinstance(loss, SquaredLoss):
        return with_known_rows(
            fresh, of_code, positions, earlier.factors, SQUARES_PER_PAIR * model.counts(side)
        )
    counts = np.zeros(len(earlier.ids) + 1, np.float32)  # The last is for unknown ids.
    counts[positions] = (
        np.diff(dataset.offsets) if side == "user" else count(dataset.items, len(positions))
    )
    earlier, counts = rescaled(earlier, model, loss.offset, loss.unit), counts[:-1]
    factors, biases = (
        earlier.factors.scaled(kept_of_factors(counts)),
        earlier.biases * counts / (counts + HALF_OF_BIAS),
    )
    return with_known_rows(fresh, of_code, positions, factors, biases)


def with_known_rows(
    fresh: Snapshot, of_code: Any, positions: Any, factors: Matrix, column: Any
) -> Snapshot:
    """Fresh rows, but for those of the id codes that have a position among the earlier ones."""
    sources, known = np.arange(len(of_code)), positions >= 0
    sources[of_code[known]] = len(of_code) + positions[known]
    columns = np.concatenate([fresh.columns, column[:, None]], dtype=np.float32)
    return Snapshot(Matrix.joined([fresh.factors, factors]), columns).take(sources)


def rescaled(side: Side, model: Factors, offset: float, unit: float) -> Side:
    """One side of a model, for ratings that are trained on another scale."""
    ratio, shift = model.unit / unit, (model.offset - offset) / unit
    factors = side.factors.scaled(ratio**0.5)
    return replace(side, factors=factors, biases=side.biases * ratio + shift / 2)
