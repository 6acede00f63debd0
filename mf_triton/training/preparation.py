"""Turning a data set into what the epoch loop needs: rows, groups and a calibrated loss."""

import numpy as np
import torch

from mf_triton.data.dataset import Dataset
from mf_triton.errors import UserError
from mf_triton.model.formats import SIDES
from mf_triton.ops.groups import Rows, group_ends, sort_by_count
from mf_triton.training.kind import Kind
from mf_triton.training.methods.definitions import DEFINITIONS
from mf_triton.training.shards import TrainingShard
from mf_triton.training.timers import Timer


def prepare(dataset: Dataset, kind: Kind, device: torch.device, timer: Timer) -> TrainingShard:
    """Number each side's rows by their counts, group them, and return the calibrated shard."""
    settings = kind.settings
    if settings.train.patience is not None and "valid" not in dataset.held_out:
        raise UserError(
            "Early stopping (train.patience) needs a validation part: set dataset.valid_fraction."
        )
    dataset = kind.training_pairs(dataset, timer)
    method = DEFINITIONS[settings.method.name]
    asked, rows = method.complete(settings), {}
    with timer("histogram"):
        histograms = np.diff(dataset.offsets), dataset.item_counts(len(dataset.item_ids))
    wanted = asked.groups, asked.item_groups
    for side, histogram, groups in zip(SIDES, histograms, wanted, strict=True):
        with timer("renumbering"):
            of_code, counts = sort_by_count(torch.from_numpy(histogram).to(device))
        with timer("grouping"):
            ends = group_ends(counts, groups if groups and method.grouped else 1)
        rows[side] = Rows(of_code, counts, ends)
    return kind.calibrate(dataset, rows, histograms[1], timer)
