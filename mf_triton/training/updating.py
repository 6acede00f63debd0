"""Continuing to train a fitted model on more ratings or pairs, for `partial_fit`."""

from dataclasses import replace

import numpy as np
from scipy.sparse import csr_matrix

from mf_triton.data.dataset import Dataset
from mf_triton.data.ratings import Ratings
from mf_triton.model.base import M, Model
from mf_triton.model.formats import SIDES, Format
from mf_triton.model.ids import appended, find
from mf_triton.model.losses import unit_length
from mf_triton.model.matrices import Matrix
from mf_triton.model.sides import Side
from mf_triton.pieces import Arrays
from mf_triton.training.fitting import orders_of
from mf_triton.training.kind import Callback, Kind, Record
from mf_triton.training.trainer import Trainer
from mf_triton.training.warm import known_pieces


def update(
    model: Model, ratings: Ratings, kind: Kind, callback: Callback | None
) -> tuple[Model, list[Record]]:
    """Check a batch of ratings, and return the model that knows them, with each epoch's metrics."""
    kind.check_update(model)
    model.check_batch(ratings)
    if (refitted := kind.afresh(model, ratings, callback)) is None:
        return trained_on(model, ratings, kind, callback)
    new, history = refitted
    if _formats_of(model) == {Format.INT8} and kind.settings.precision != "int8":  # saved as int8
        narrowed = (
            _stored_as(x.take(slice(0)), x, Format.INT8, kind.normalised) for x in new.matrices()
        )
        new = new.with_matrices([*narrowed])
    return new, history


def _formats_of(model: Model) -> set[Format]:
    return {Format(x) for side in SIDES for x in np.unique(model.side(side).factors.formats)}


def trained_on(
    model: M, ratings: Ratings, kind: Kind[M], callback: Callback | None
) -> tuple[M, list[Record]]:
    """Return the model after further training on these ratings, and each epoch's metrics.

    The rows of the ratings' users and items are trained, and are added if they are new.
    """
    settings = kind.settings
    stored = _formats_of(model)
    settings = replace(settings, train=replace(settings.train, safeguard=False))
    given = settings.method
    has_budget = given.budget_bytes or given.headroom or given.rule == "busiest"
    is_fixed = has_budget or settings.precision == "int8" or Format.INT8 in stored
    if is_fixed:  # A budget covers the whole model, but only some of its rows are trained here.
        method = replace(settings.method, budget_bytes=None)
        settings = replace(
            settings, method=method, precision=settings.precision.replace("int8", "fp16_sr")
        )
    new, history = kind.with_settings(settings).train_on(model, ratings, callback)
    narrowest = min(stored, key=lambda x: x.bits) if is_fixed else None
    pairs = zip(model.matrices(), new.matrices(), strict=True)
    return new.with_matrices(
        [_stored_as(*pair, narrowest, kind.normalised) for pair in pairs]
    ), history


def _stored_as(old: Matrix, new: Matrix, narrowest: Format | None, unit: bool) -> Matrix:
    """Return the updated rows, converted to the formats they should be stored in.

    If `narrowest` is None, rows that were fp32 stay fp32, and the rest stay as they were just
    trained. Otherwise every old row returns to its old format, and added rows take `narrowest`.
    With `unit`, the converted rows are scaled to unit length again.
    """
    formats, known = new.formats.copy(), slice(len(old))
    if narrowest is None:
        formats[known][old.formats == Format.FP32] = Format.FP32
    else:
        formats[:], formats[known] = narrowest, old.formats
    changed, sources = np.flatnonzero(formats != new.formats), np.arange(len(formats))
    if not len(changed):
        return new
    rows = new.take(changed).mapped(to=formats[changed]).mapped(unit_length if unit else None)
    sources[changed] = len(formats) + np.arange(len(changed))
    return Matrix.joined([new, rows]).take(sources)


def copy_known_rows(trainer: Trainer, dataset: Dataset, model: Model, columns: Arrays) -> None:
    """Initialise the trainer's rows from the model, for the ids that the model knows.

    `columns` maps each side to an array with a value for each of the model's ids. It fills the
    table's extra column: the bias, or the Adagrad accumulator.
    """
    trainer.start_from(known_pieces(model, dataset, orders_of(trainer.rows), columns))


def merged_with(old: M, new: Model) -> M:
    """Return `old` with the rows of `new` replacing those of the same ids, and the rest appended.

    The rated pairs are the union of both models'.
    """
    (users, user_at), (items, item_at) = (
        merge_side(old.users, new.users),
        merge_side(old.items, new.items),
    )
    shape = len(users.ids), len(items.ids)
    offsets = np.pad(old.rated_offsets, (0, shape[0] - len(old.users.ids)), "edge")
    earlier = csr_matrix((np.ones(offsets[-1], bool), old.rated_items, offsets), shape)
    pairs = np.repeat(user_at, np.diff(new.rated_offsets)), item_at[new.rated_items]
    rated = earlier + csr_matrix((np.ones(len(pairs[0]), bool), pairs), shape)  # with no sorting
    merged = replace(old, users=users, items=items)
    return replace(merged, rated_offsets=rated.indptr.astype(np.int64), rated_items=rated.indices)


def merge_side(old: Side, new: Side) -> tuple[Side, np.ndarray]:
    """Return the merged side, and an int64 array of the positions of `new`'s ids in it."""
    positions = find(new.ids, old.ids).astype(np.int64)
    added = positions < 0
    positions[added] = len(old.ids) + np.arange(added.sum())
    sources = np.arange(len(old.ids) + added.sum())
    sources[positions] = len(old.ids) + np.arange(len(new.ids))
    factors = Matrix.joined([old.factors, new.factors]).take(sources)
    biases = np.concatenate([old.biases, new.biases])[sources]
    return Side(appended(old.ids, new.ids.filter(added)), factors, biases), positions
