"""A back end on tables and ratings that a test spells out."""

import numpy as np
import torch

from mf_triton.model.formats import SIDES, Precision
from mf_triton.model.losses import SquaredLoss
from mf_triton.ops.contract import Pairs, Shard, Span, Step
from mf_triton.ops.groups import Rows
from mf_triton.ops.optimisers import Sgd
from mf_triton.ops.split import Split
from mf_triton.ops.tables import Table
from mf_triton.settings import Settings
from mf_triton.training.backends import choose_backend
from mf_triton.training.kinds import training_for
from tests import reference

LR, REG = 0.0625, 0.046875  # exact in every format
POOLS = {"narrow": [0] * 4, "wide": [-1] * 4, "mixed": [0, 1, -1, 0]}
FP32_ERROR = 2e-6


def table_of(ends, pools, k, precision, *rest):
    precision = Precision.parse(precision)
    return Table(ends, [x % len(precision.tiers) for x in POOLS[pools]], k, precision, *rest)


def formats_of(table):
    """Each row's, as the `precision` setting names them."""
    names = [
        x.name.lower() + "_sr" * table.precision.stochastic for x in table.precision.tiers[:-1]
    ]
    return np.array([*names, "fp32"])[table.row_tiers.cpu().numpy()]


def one_each(count, seed=0):
    """Ratings in which no user and no item comes twice."""
    random = np.random.default_rng(seed)
    ratings = random.normal(size=count).astype(np.float32)
    return list(zip(range(count), random.permutation(count), ratings.astype(float), strict=True))


class Rig:
    def __init__(
        self,
        backend,
        triples,
        k=33,
        pools=("wide", "wide"),
        precision="fp16",
        rows=None,
        method="mascot",
        lookup=None,
        **train,
    ):
        self.triples, self.precision = sorted(triples, key=lambda triple: triple[0]), precision
        self.device = choose_backend(backend)[1]
        users, items, values = map(np.array, zip(*self.triples, strict=True))
        sizes = [len(x) for x in rows] if rows else [users.max() + 1, items.max() + 1]
        self.counts = [
            np.bincount(x, minlength=size) for x, size in zip((users, items), sizes, strict=True)
        ]
        random, self.tables = np.random.default_rng(1), []
        for side, (size, pool) in enumerate(zip(sizes, pools, strict=True)):
            ends = [size // 7, size // 2, size // 2 + min(1, size // 2), size]
            table = table_of(ends, pool, k, precision, self.device)
            start = rows[side] if rows else random.normal(0, 0.5 / k**0.25, (size, k + 1))
            table.write(self._tensor(np.arange(size)), self._tensor(start, torch.float32))
            self.tables.append(table)
        offsets = np.concatenate([[0], self.counts[0].cumsum()])
        rows = (
            Rows(
                self._tensor(np.arange(len(counts)), torch.int32), self._tensor(counts), table.ends
            )
            for counts, table in zip(self.counts, self.tables, strict=True)
        )
        ratings = Split(offsets, items.astype(np.int32), values.astype(np.float32), {})
        shard = Shard(ratings, dict(zip(SIDES, rows, strict=True)), SquaredLoss())
        settings = Settings(backend=backend, threads=1)
        settings.method.name, settings.method.lookup = method, lookup
        vars(settings.train).update(train)
        self.backend = training_for(settings).make_backend(
            dict(zip(SIDES, self.tables, strict=True)), shard, 0
        )
        self.damped = backend == "triton" and settings.train.conflicts == "add"
        self.before, self.rates = self.rows(), [(LR, LR)] * 2

    def _tensor(self, values, dtype=None):
        return torch.tensor(values, dtype=dtype, device=self.device)

    def rows(self):
        return [t.read(self._tensor(np.arange(len(t)))).double().cpu().numpy() for t in self.tables]

    def train(self, span=None, lr=LR, reg=REG, biases=True, sides=None, **step):
        self.before = self.rows()
        if sides:
            self.rates = [sides[side] for side in SIDES]
        return self.backend.train(Step(Sgd(lr, reg, biases, sides or {}), **step), span or Span())

    def evaluate(self, users, items, values, *bounds):
        codes = (self._tensor(x, torch.int32) for x in (users, items))
        return self.backend.evaluate(Pairs(*codes, self._tensor(values, torch.float32), *bounds))

    def damping(self, side):
        if not self.damped:
            return 1
        steps = 1 if side else self.backend.details["run_length"]
        shares = np.maximum(self.counts[side] - 1, 0) / max(len(self.triples) - 1, 1)
        lanes = self.backend.details["lanes"]
        damping = reference.damping(shares, lanes, steps, max(self.rates[side]))[:, None]
        stored = formats_of(self.tables[side])[:, None] == "int8"  # and not added, but for its bias
        return np.where(stored & (np.arange(self.tables[side].factors + 1)[::-1] > 0), 1, damping)

    def expected(self, triples=None, **options):
        """The reference's rows, damped as the back end damps, and its steps."""
        triples = triples or self.triples
        *after, steps = reference.train(*self.before, triples, self.rates, REG, **options)
        return [
            old + self.damping(side) * (after[side] - old) for side, old in enumerate(self.before)
        ], steps

    def excess(self, expected):
        """For each side, how many times its allowance each value is from the expected one."""
        found = []
        for table, old, new, wanted in zip(
            self.tables, self.before, self.rows(), expected, strict=True
        ):
            # The stored row is rounded, and so is a change that is added in 16 bits.
            formats, rounding = formats_of(table), np.zeros_like(wanted)
            rounding[:, :-1] = reference.spacings(wanted[:, :-1], formats)
            added = np.where(formats == "int8", "fp32", formats)
            rounding[:, :-1] += reference.spacings((wanted - old)[:, :-1], added)
            found.append(np.abs(new - wanted) / (rounding + FP32_ERROR * (1 + np.abs(wanted))))
        return found

    def matches(self, expected):
        return all(excess.max() <= 1 for excess in self.excess(expected))
