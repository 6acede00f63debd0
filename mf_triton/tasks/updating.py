"""Continuing to train a fitted model on more ratings or pairs, for `partial_fit`."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from mf_triton.data.dataset import Dataset
from mf_triton.data.ids import appended, find
from mf_triton.data.ratings import Ratings
from mf_triton.errors import UserError
from mf_triton.model.factors import Factors, Side, with_rated
from mf_triton.model.params import Callback
from mf_triton.objective.losses import unit_length
from mf_triton.storage.formats import Format
from mf_triton.storage.matrices import Matrix
from mf_triton.storage.tables import SIDES
from mf_triton.tasks.fitting import orders_of
from mf_triton.tasks.training import TaskTraining
from mf_triton.tasks.warm import known_pieces
from mf_triton.training.trainer import Record, Trainer


def update(
    model: Factors, ratings: Ratings, task: TaskTraining, callback: Callback | None
) -> tuple[Factors, list[Record]]:
    """Return the model after further training on these ratings, and each epoch's metrics.

    The rows of the ratings' users and items are trained, and are added if they are new.
    """
    settings = task.settings
    if model.k != settings.train.factors:
        raise UserError(f"The model has {model.k} factors; to change that, call fit.")
    if model.folded and model.of_events:
        raise UserError(
            "A folded-in model lacks the pairs that its items were trained on. Call partial_fit on "
            "the model that it came from."
        )
    stored = {Format(x) for side in SIDES for x in np.unique(model.side(side).factors.formats)}
    task.task.check_batch(model, ratings)
    settings = replace(settings, train=replace(settings.train, safeguard=False))
    given = settings.method
    has_budget = given.budget_bytes or given.headroom or given.rule == "busiest"
    is_fixed = has_budget or settings.precision == "int8" or Format.INT8 in stored
    if is_fixed:  # A budget covers the whole model, but only some of its rows are trained here.
        method = replace(settings.method, budget_bytes=None)
        settings = replace(
            settings, method=method, precision=settings.precision.replace("int8", "fp16_sr")
        )
    new, history = task.with_settings(settings).train_on(model, ratings, callback)
    narrowest = min(stored, key=lambda x: x.bits) if is_fixed else None
    stored_as = partial(_stored_as, narrowest=narrowest, unit=task.normalised)
    users, items = (
        replace(new.side(x), factors=stored_as(model.side(x).factors, new.side(x).factors))
        for x in SIDES
    )
    if model.recency and new.recency:
        contexts = stored_as(model.recency.contexts, new.recency.contexts)
        new = replace(new, recency=replace(new.recency, contexts=contexts))
    return replace(new, users=users, items=items), history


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


def copy_known_rows(
    trainer: Trainer[TaskTraining], dataset: Dataset, model: Factors, columns: Any
) -> None:
    """Initialise the trainer's rows from the model, for the ids that the model knows.

    `columns` maps each side to an array with a value for each of the model's ids. It fills the
    table's extra column: the bias, or the Adagrad accumulator.
    """
    trainer.start_from(known_pieces(model, dataset, orders_of(trainer.rows), columns))


def merged_with(old: Factors, new: Factors) -> Factors:
    """Return `old` with the rows of `new` replacing those of the same ids, and the rest appended.

    The rated pairs are the union of both models', and the clipping range is that of `new`.
    """
    (users, user_at), (items, item_at) = (
        merge_side(old.users, new.users),
        merge_side(old.items, new.items),
    )
    old_users = np.repeat(np.arange(len(old.users.ids)), np.diff(old.rated_offsets))
    new_users = np.repeat(user_at, np.diff(new.rated_offsets))
    rated = np.append(old_users, new_users), np.append(old.rated_items, item_at[new.rated_items])
    return with_rated(replace(old, users=users, items=items, low=new.low, high=new.high), *rated)


def merge_side(old: Side, new: Side) -> tuple[Side, Any]:
    """Return the merged side, and an int64 array of the positions of `new`'s ids in it."""
    positions = find(new.ids, old.ids).astype(np.int64)
    added = positions < 0
    positions[added] = len(old.ids) + np.arange(added.sum())
    sources = np.arange(len(old.ids) + added.sum())
    sources[positions] = len(old.ids) + np.arange(len(new.ids))
    factors = Matrix.joined([old.factors, new.factors]).take(sources)
    biases = np.concatenate([old.biases, new.biases])[sources]
    return Side(appended(old.ids, new.ids.filter(added)), factors, biases), positions
