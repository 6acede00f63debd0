"""The safeguard, which keeps a model of weak data from doing worse than its baseline.

With k = 128, SGD fits noise as readily as taste. Where the data looks weak, a second model is
trained without a tenth of the ratings, and evaluated on them. Unless it clearly beats the baseline,
the real model is shrunk towards that baseline by the amount that was best for the second model. The
weight that the factors keep is called the model's trust.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from mf_triton.data.assembly import assemble
from mf_triton.data.dataset import Dataset
from mf_triton.data.ratings import Ratings, select
from mf_triton.model.base import Model
from mf_triton.training.kind import Kind, Record

FEWEST_RATINGS, HELD_SHARE, MOST_HELD = 200, 0.1, 2**20
FEWEST_EPOCHS = 5  # A shorter run has not had time to fit noise.


def needs_checking(kind: Kind, model: Model, dataset: Dataset, history: list[Record]) -> bool:
    """Return whether the safeguard should train a second model to check this one.

    It is skipped if the user chose early stopping, which serves the same purpose, and if there are
    too few ratings or epochs.
    """
    train = kind.settings.train
    if not train.safeguard or train.patience:
        return False
    if len(dataset.values) < FEWEST_RATINGS or len(history) < FEWEST_EPOCHS:
        return False
    return kind.looks_weak(model, dataset, history)


def safeguarded(
    kind: Kind, model: Model, dataset: Dataset, train: Callable[[Dataset], Model]
) -> Model:
    """Return the model, shrunk towards its baseline as far as a held-out check calls for.

    `train` fits the second model to the data set without a random share of its ratings.
    """
    ids = dataset.user_ids, dataset.item_ids
    ratings = Ratings(*dataset.triples(), *ids, implicit=dataset.metadata.implicit)
    share = min(HELD_SHARE, MOST_HELD / len(ratings))
    held = np.random.default_rng(kind.settings.seed).random(len(ratings), np.float32) < share
    most = assemble(ratings, ~held, test=select(ratings, held))
    return kind.trusted(model, dataset, train(replace(most, held_out={})), most)
