"""Turning a data set into what the epoch loop needs: rows, groups and a scale."""

from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mf_triton.data.dataset import Dataset, Facts, HeldOut
from mf_triton.data.ordering import count
from mf_triton.errors import UserError
from mf_triton.precision.groups import group_ends, sort_by_count
from mf_triton.precision.methods import DEFINITIONS
from mf_triton.precision.step import Scale
from mf_triton.settings import Settings, TrainSettings
from mf_triton.training.timers import Timer

Number = TypeVar("Number", float, Tensor)
YAHOO_SETS = ("yahoo", "synthetic_yahoo")
YAHOO_SCALE = Scale(offset=-25.0, unit=25.0)  # r / 25 + 1, on which its RMSE is published
YAHOO_START_BITS = 12


@dataclass(frozen=True)
class Calibration:
    """How the model's numbers relate to the user's ratings."""

    scale: Scale
    mean: float
    rms: float  # as trained
    low: float  # predictions are clipped to low..high
    high: float
    rmse_unit: float  # RMSE is reported as that of the trained ratings times this

    def as_trained(self, rating: Number) -> Number:
        return (rating - self.scale.offset) / self.scale.unit


@dataclass
class Rows:
    """One side's rows: all of them, or those that one worker holds."""

    of_code: Tensor  # int32: the row here of each id code
    counts: Tensor  # each row's training ratings here
    ends: list[int]  # of the groups, among all rows
    held: Tensor | None = None  # each row's number among all rows, ascending; None if all are here

    def local_ends(self) -> list[int]:
        if self.held is None:
            return self.ends
        return torch.searchsorted(self.held, self.held.new_tensor(self.ends)).tolist()


@dataclass
class Problem:
    """What one process trains on. Ratings are as in `Dataset`."""

    users: Rows
    items: Rows
    offsets: NDArray[np.int64]
    item_codes: NDArray[np.int32]
    values: NDArray[np.float32]
    held_out: dict[str, HeldOut]
    calibration: Calibration

    def release_ratings(self) -> None:
        """Let go of the training ratings, once a back end has laid out its own copy."""
        self.item_codes, self.values = self.item_codes[:0].copy(), self.values[:0].copy()


def calibrate(facts: Facts, train: TrainSettings, dataset_name: str) -> Calibration:
    published = train.scale == "published" and dataset_name in YAHOO_SETS
    scale = YAHOO_SCALE if published else Scale()
    if train.scale == "standard":
        scale = Scale(facts.mean, facts.deviation or 1.0)
    elif train.biases:  # Biases are deviations from the mean, or they could not answer alone.
        scale = Scale(facts.mean, scale.unit)
    rms = float(np.hypot(facts.mean - scale.offset, facts.deviation)) / scale.unit
    low, high = (facts.low, facts.high) if train.clip else (-np.inf, np.inf)
    return Calibration(scale, facts.mean, rms, low, high, 1.0 if published else scale.unit)


def prepare(dataset: Dataset, settings: Settings, device: torch.device, timer: Timer) -> Problem:
    if settings.train.patience is not None and "valid" not in dataset.held_out:
        raise UserError(
            "Early stopping (train.patience) needs a validation part: set dataset.valid_fraction."
        )
    method = DEFINITIONS[settings.method.name]
    asked = method.complete(settings.method)
    with timer("histogram"):
        histograms = np.diff(dataset.offsets), count(dataset.items, len(dataset.item_ids))
    sides = []
    for histogram, groups in zip(histograms, (asked.groups, asked.item_groups), strict=True):
        with timer("renumbering"):
            of_code, counts = sort_by_count(torch.from_numpy(histogram).to(device))
        with timer("grouping"):
            sides.append(
                Rows(
                    of_code, counts, group_ends(counts, groups if groups and method.grouped else 1)
                )
            )
    users, items = sides
    calibration = calibrate(dataset.facts, settings.train, settings.dataset.name)
    return Problem(
        users, items, dataset.offsets, dataset.items, dataset.values, dataset.held_out, calibration
    )
