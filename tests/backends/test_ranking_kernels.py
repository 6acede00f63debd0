"""Both ranking kernels against the float64 reference."""

import numpy as np
import pytest
import torch

from mf_triton import MatrixFactorization
from mf_triton.model.formats import SIDES
from mf_triton.model.losses import RankingLoss
from mf_triton.ops.contract import Shard, Span, Step
from mf_triton.ops.groups import Rows
from mf_triton.ops.optimisers import Adagrad
from mf_triton.ops.split import Split
from mf_triton.settings import Settings, TrainSettings
from mf_triton.training.backends import choose_backend
from mf_triton.training.kinds import training_for
from tests import reference
from tests.helpers import clicks
from tests.rig import formats_of, table_of

LR, TEMPERATURE, NEGATIVES, PAIRS = 0.5, 0.25, 64, 13
# The error in a slope, relative to it. Tensor cores take fp16, which moves a score by about 2^-11.
SLOPE_ERROR = {"cpu": 1e-5, "triton": 2.0**-11 / TEMPERATURE}


class Tile:
    """Some pairs, and as many other items as there are negatives, which alone can be drawn."""

    def __init__(self, backend, k=33, pools="wide", precision="fp16", loss="softmax", users=None):
        random, device = np.random.default_rng(0), choose_backend(backend)[1]
        self.users = np.arange(PAIRS) if users is None else np.array(users)
        size = len(self.users) + NEGATIVES
        self.items, self.negatives = np.split(random.permutation(size), [len(self.users)])
        self.counts = random.integers(1, 9, len(self.users)).astype(np.float32)
        self.loss, self.tables, rows = RankingLoss(loss, TEMPERATURE, NEGATIVES), {}, {}
        for side, codes, n in zip(
            SIDES, (self.users, self.items), (self.users[-1] + 1, size), strict=True
        ):
            ends = [n // 7, n // 2, n // 2 + 1, n]
            table = table_of(ends, pools, k, precision, device, Adagrad.columns)
            lengths = random.uniform(0.8, 1.25, (n, 1))
            start = reference.unit(random.normal(size=(n, k))) * lengths
            start = np.column_stack([start, random.uniform(0.5, 2, n)])
            table.write(torch.arange(n, device=device), torch.tensor(start, device=device).float())
            counts = torch.tensor(np.bincount(codes, minlength=n), device=device)
            self.tables[side] = table
            rows[side] = Rows(torch.arange(n, device=device).int(), counts, ends)
        offsets = np.searchsorted(self.users, np.arange(self.users[-1] + 2))
        chances = torch.tensor(np.isin(np.arange(size), self.negatives), device=device).double()
        ratings = Split(offsets, self.items.astype(np.int32), self.counts, {})
        settings = Settings(train=TrainSettings(loss=loss), backend=backend, threads=1)
        self.backend = training_for(settings).make_backend(
            self.tables, Shard(ratings, rows, self.loss, chances), 0
        )
        self.before, self.precision = self.rows(), precision

    def rows(self):
        return [
            table.read(torch.arange(len(table), device=table.device)).double().cpu().numpy()
            for table in self.tables.values()
        ]

    def train(self, span=None, lr=LR, **step):
        return self.backend.train(Step(Adagrad(lr), self.loss, **step), span or Span())

    def expected(self, lr=LR):
        pairs = zip(self.users, self.items, np.log2(1 + self.counts.astype(float)), strict=True)
        loss, gradients = reference.ranking_gradients(
            *self.before, pairs, self.negatives, TEMPERATURE, self.loss.name
        )
        return loss, *reference.adagrad(*self.before, gradients, lr)

    def assert_matches(self, expected):
        """A row stands for its direction."""
        error = SLOPE_ERROR[self.backend.name]
        for table, old, new, wanted in zip(
            self.tables.values(), self.before, self.rows(), expected, strict=True
        ):
            moved = np.linalg.norm(wanted[:, :-1] - reference.unit(old[:, :-1]), axis=1)
            gaps = {"fp32": 0, "int8": np.abs(wanted[:, :-1]).max() / 127 * table.factors**0.5}
            rounding = np.array(
                [gaps[x] if x in gaps else 2 * reference.spacing(1.0, x) for x in formats_of(table)]
            )
            missed = np.linalg.norm(reference.unit(new[:, :-1]) - wanted[:, :-1], axis=1)
            assert (missed <= error * moved + rounding + 1e-6).all() and moved.max() > 0.05
            gained = wanted[:, -1] - old[:, -1]
            assert (np.abs(new[:, -1] - wanted[:, -1]) <= 2 * error * gained + 1e-6).all()


@pytest.mark.parametrize("loss", ["softmax", "bpr"])
@pytest.mark.parametrize(
    ("k", "pools", "precision"),
    [
        (16, "wide", "fp16"),
        (13, "narrow", "fp16_sr"),
        (33, "mixed", "bf16"),
        (128, "mixed", "fp16"),
        (16, "mixed", "int8"),
    ],
)
def test_a_tile(backend, loss, k, pools, precision):
    tile = Tile(backend, k, pools, precision, loss)
    statistics, (total, expected, _) = tile.train(), tile.expected()
    tile.assert_matches(expected)
    assert statistics.totals["loss"] == pytest.approx(total, rel=SLOPE_ERROR[backend])
    assert all(
        not pool[:, k : table.width].any() for table in tile.tables.values() for pool in table.pools
    )


def test_statistics_add_up_each_groups_gradients(backend):
    tile = Tile(backend, 16)
    found, error = tile.train(sample_every=1).gradients, SLOPE_ERROR[backend]
    wanted = [np.zeros((4, 17)), np.zeros((4, 17))]
    for side, row, g in tile.expected()[2]:
        wanted[side][np.searchsorted(tile.tables[SIDES[side]].ends, row, "right")] += [*g, g @ g]
    for side, sums in zip(SIDES, wanted, strict=True):
        np.testing.assert_allclose(found[side], sums, rtol=2 * error, atol=4 * error)
    assert not any(sums.any() for sums in tile.train().gradients.values())


def test_a_row_that_comes_twice_takes_two_steps(backend):
    tile = Tile(backend, 16, users=[0, 0, 1, 2, 3])
    steps = tile.train(lr=1e-3, counted=SIDES).steps
    assert steps["user"].tolist() == [2, 1, 1, 1] and (steps["item"] == 1).all()
    np.testing.assert_allclose(tile.rows()[0][:, -1], tile.expected(1e-3)[1][0][:, -1], rtol=5e-3)


def test_spans_use_each_pair_once_and_count_the_negatives_too(backend):
    tile, users = Tile(backend, 16, users=range(256)), 0
    size = tile.backend.details["tile"]
    for span in (Span(part, 4) for part in range(4)):
        before = tile.rows()
        steps = [x.cpu().numpy() for x in tile.train(span, key=5, counted=SIDES).steps.values()]
        for taken, old, new in zip(steps, before, tile.rows(), strict=True):
            assert np.array_equal(taken > 0, (old != new).any(axis=1))
        assert steps[1][tile.items].sum() == steps[0].sum()
        assert steps[1][tile.negatives].sum() == NEGATIVES * -(-steps[0].sum() // size)
        users += steps[0]
    assert (users == 1).all()


def test_promotion_is_followed(backend):
    tile = Tile(backend, 128, "narrow")
    tile.train()
    tile.tables["item"].promote([1, 3])
    tile.before = tile.rows()
    tile.train(key=1)
    tile.assert_matches(tile.expected()[1])


@pytest.mark.parametrize("method", ["fp32", "mem_quant", "switching", "mascot"])
def test_each_method_learns_and_tracks_its_groups(backend, method):
    eager = {"first_check": 1, "interval": 1, "threshold": 0, "sample": 1, "groups": 3}
    model = MatrixFactorization(
        method, recipe="ranking", backend=backend, factors=16, epochs=3, method_options=eager
    )
    history = model.set_params(train_options={"negatives": 64}).fit(*clicks(40, 30, 6)).history_
    assert history[2]["train_loss"] < 0.95 * history[0]["train_loss"]
    assert [epoch["fp32_share"] for epoch in history[:2]] == [
        method == "fp32",
        method != "mem_quant",
    ]
    assert (history[1].get("group_error/item/000", 0) > 0) == (method == "mascot")


@pytest.mark.parametrize(("name", "least"), [("ml-latest-small", 0.285), ("movietweetings", 0.148)])
def test_accuracy_on_real_pairs(real_files, backend, name, least):
    if backend == "triton" and not torch.cuda.is_available():
        pytest.skip("races need a real GPU")
    train, test = real_files(name)
    model = MatrixFactorization(recipe="ranking", backend=backend, threads=2).fit(train)
    assert model.score(test) >= least
