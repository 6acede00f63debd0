"""Turning a data set into what the epoch loop needs: rows, groups and a calibrated loss."""

import numpy as np
import torch

from mf_triton.data.dataset import Dataset, Split
from mf_triton.errors import UserError
from mf_triton.kernels.contract import Shard
from mf_triton.machine import usable_cores
from mf_triton.methods.definitions import DEFINITIONS
from mf_triton.objective.losses import TILT, RankingLoss, SquaredLoss
from mf_triton.settings import Settings
from mf_triton.storage.groups import Rows, group_ends, sort_by_count
from mf_triton.storage.tables import SIDES
from mf_triton.training.backends import triton_device
from mf_triton.training.prior import predictors_of
from mf_triton.training.ranking_evaluation import sample_users
from mf_triton.training.timers import Timer


def prepare(dataset: Dataset, settings: Settings, device: torch.device, timer: Timer) -> Shard:
    if settings.train.patience is not None and "valid" not in dataset.held_out:
        raise UserError(
            "Early stopping (train.patience) needs a validation part: set dataset.valid_fraction."
        )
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
    cold_rows = dataset.cold_rows()
    if not settings.train.ranks:
        shard = Shard(
            dataset, rows, SquaredLoss.calibrate(dataset.metadata, settings), cold_rows=cold_rows
        )
        if settings.train.prior:
            with timer("prior"):
                threads = settings.threads or usable_cores()
                shard.predictors, shard.basis = predictors_of(
                    dataset, rows, histograms[1], threads, triton_device(settings.backend)[0]
                )
        return shard
    with timer("setup"):
        loss = RankingLoss.calibrate(dataset, histograms[1], settings.train)
        training = Split(dataset.offsets, dataset.items, dataset.values, {})
        chances = rows["item"].counts.double() ** TILT
        return Shard(
            training, rows, loss, chances, sample_users(dataset, rows), cold_rows=cold_rows
        )
