"""The prior: between epochs, rows are pulled towards what their patterns and features predict.

SGD decays a row towards zero. Making up for that decay on the predicted part M = X W has it decay
towards M instead. And when W changes, a row with few ratings, which is mostly M, moves with it.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mf_triton.data.dataset import Dataset
from mf_triton.data.features import tested_rows
from mf_triton.kernels.changes import add_to_rows
from mf_triton.kernels.contract import Predictors
from mf_triton.storage.formats import Format
from mf_triton.storage.groups import Rows
from mf_triton.storage.matrices import Matrix
from mf_triton.storage.tables import GPU_BATCH, Table
from mf_triton.storage.transfers import upload
from mf_triton.training.exchange import Exchange
from mf_triton.training.patterns import find_patterns, one_thread_each, repeatably

INTERVAL = 2  # epochs
FOLLOWING = 0.005  # A row with c ratings moves by exp(-c times this) of a change in M.
ROWS_TO_A_COLUMN = 128  # in the sample that W is fitted to
# How much a fit's echo counts against what it predicts; and twice that with so few effective rows.
TRUST_MARGIN, FEW_ROWS = 0.1, 1000.0
FEATURE_PENALTY = 10.0  # in rows of the average weight
SPACINGS = {Format.FP16: 2**-10, Format.BF16: 2**-7}  # between neighbours in 1..2
STALLING = 2  # Rows stall at a rate of so many spacings, and move freely at twice that.
BATCH = 2**19  # values; they stay in cache from their product to their use

Share = Callable[[Tensor], Tensor]  # of each row, from its count


def predictors_of(
    dataset: Dataset,
    sides: dict[str, Rows],
    item_counts: Any,
    threads: int,
    device: torch.device | None,
) -> tuple[dict[str, Predictors], Matrix]:
    """Each side's, and the basis of users' patterns. `device` is Triton's, if that is in use."""
    of_code = {side: rows.of_code.cpu().numpy() for side, rows in sides.items()}
    users, items, basis = find_patterns(dataset, item_counts, of_code["user"], threads, device)
    predictors = {}
    for side, rows in sides.items():
        codes = np.empty(len(rows.counts), np.int32)
        codes[of_code[side]] = np.arange(len(codes))
        own = users if side == "user" else items[codes]
        features: Any = np.zeros((len(own), 0), np.int16), np.zeros((len(own), 0), np.float16), 0
        if side in dataset.features:
            described = dataset.features[side].of(dataset.ids[side])
            tested, weights = tested_rows(rows.counts[rows.of_code].cpu().numpy())
            target = own[of_code[side][tested]].astype(np.float32)
            target = (target - target.mean(0)) / (target.std(0) + 1e-30)
            described = described.only(described.telling(tested, weights, target))
            features = described.columns[codes], described.values[codes], described.width
        predictors[side] = Predictors(rows.counts.float().cpu().numpy(), own, *features)
    return predictors, Matrix.of(basis).mapped(to=Format.INT8)


class Prior:
    """Of one side. `weights` is W, (columns of X, the table's width)."""

    @repeatably()
    def __init__(
        self,
        table: Table,
        rows: Rows,
        predictors: Predictors,
        strength: float,
        exchange: Exchange,
        threads: int,
    ) -> None:
        self._threads = threads if table.device.type == "cpu" else 1
        self._table, self._strength, self._exchange = table, strength, exchange
        self._counts, self._patterns, self._columns, self._values = (
            torch.from_numpy(x).to(table.device) for x in predictors[:4]
        )
        self.rank, self._width = self._patterns.shape[1], predictors.width
        size = self.rank + self._width
        self._batch = BATCH // table.width
        if table.device.type != "cpu":  # A row's predictors, twice, may be wider than the row.
            self._batch = GPU_BATCH // max(table.width, 2 * size)
        self.weights = torch.zeros(size, table.width, device=table.device)
        # Each worker weighs a row by its own ratings of it, so that the sums count it once.
        own, everything = rows.counts.float(), torch.arange(len(table), device=table.device)
        sums = torch.stack([own.double().sum(), own.double() @ self._counts.double()])
        ratings, squares = exchange.sum_on_device(sums)
        is_feature = torch.arange(size, device=table.device) >= self.rank
        penalty = is_feature.double() * FEATURE_PENALTY * ratings / rows.ends[-1]
        effective_rows = ratings**2 / squares  # So many with equal counts would weigh as these do.
        self._margin = TRUST_MARGIN * (1 + FEW_ROWS / effective_rows)
        # A sample must not miss the few rows that decide some direction, so go by their leverage.
        inverse = self._inverted_gram(everything, own, penalty)
        chances = (ROWS_TO_A_COLUMN * own * self._reach(everything, inverse)).clamp(0, 1).double()
        is_chosen = chances.cumsum(0).floor().diff(prepend=chances.new_zeros(1)) > 0
        chosen = is_chosen.nonzero()[:, 0]
        weights, elsewhere = (own / chances).float()[chosen], (self._counts - own)[chosen]
        self._inverse = self._inverted_gram(chosen, weights, penalty)
        # How much of the fit at a row is that row itself, times its weight.
        echoes = weights * (weights + elsewhere) * self._reach(chosen, self._inverse)
        self._sample = list(
            zip(*(x.split(self._batch) for x in (chosen, weights, echoes)), strict=True)
        )

    def compile(self) -> None:
        add_to_rows(self._table, self._sample[0][0][:0], self.weights[:0], 0)

    def pull(self, rates: float, reg: float, key: int) -> None:
        """Refit W, move the rows with it, and make up for the decay of coming epochs' `rates`."""
        before, self.weights = self.weights, self._fitted()
        decay = rates * reg * self._moving(rates / INTERVAL)
        terms = {
            (lambda counts: torch.exp(-FOLLOWING * counts)): self.weights - before,
            (lambda counts: -torch.expm1(-decay * counts)): self.weights,
        }
        self._add(terms, key)

    def fill(self, kept: Share, key: int) -> None:
        """Fit W to rows that hold a share of what they were, and give them M for the rest."""
        self.weights = self._fitted()
        self._add({(lambda counts: 1 - kept(counts)): self.weights}, key)

    def _moving(self, rate: float) -> Tensor:
        """Of each row, from 1 to 0 as its steps are rounded away, and its decay with them."""
        table = self._table
        if table.precision.stochastic:
            return self._counts.new_ones(())
        spacings = upload([SPACINGS.get(x, 0.0) for x in table.precision.tiers], table.device)
        moving = (rate / (STALLING * spacings) - 1).clamp(0, 1).where(spacings > 0, 1)
        return moving[table.row_tiers.int()]

    @repeatably()
    def _fitted(self) -> Tensor:
        """W, less of it the more of the fit is only each row's echo of itself.

        Such a fit predicts nothing, and would just take away the rows' decay.
        """
        table, weights = self._table, torch.zeros_like(self.weights)
        products = weights.new_zeros(len(weights) + 1, table.factors, dtype=torch.float64)
        for rows, row_weights, echoes in self._sample:
            values = table.read(rows)[:, : table.factors]
            weighted = self._predictors(rows) * row_weights[:, None]
            products += torch.cat([weighted.T @ values, echoes[None] @ values.square()])
        products = self._exchange.sum_on_device(products)
        fit = self._inverse @ products[:-1]
        predicted = 1 - products[-1].sum() / (fit * products[:-1]).sum().clamp(min=1e-30)
        predicted = predicted.clamp(min=0)
        trust = predicted / (predicted + self._margin * (1 - predicted))
        weights[:, : table.factors] = self._strength * trust * fit
        return weights

    @repeatably()
    def _add(self, terms: dict[Share, Tensor], key: int) -> None:
        """To each row, for each term: its share of X times those weights."""
        table, weights, size = self._table, torch.cat([*terms.values()]), self._batch
        shares = torch.stack([share(self._counts) for share in terms], 1)[:, :, None]

        @torch.inference_mode(torch.is_inference_mode_enabled())  # Each thread has its own mode.
        def add(first: int) -> None:
            rows = slice(first, min(first + size, len(table)))
            x = (shares[rows] * self._predictors(rows)[:, None]).flatten(1)
            add_to_rows(
                table, torch.arange(first, rows.stop, device=x.device), x @ weights, key ^ first
            )

        with one_thread_each(self._threads) as pool:
            each = pool.map if self._threads > 1 and len(table) > size else map
            list(each(add, range(0, len(table), size)))

    def _predictors(self, rows: Tensor | slice) -> Tensor:
        x = self._patterns[rows].float()
        if not self._width:
            return x
        features = x.new_zeros(len(x), self._width)
        features.scatter_add_(1, self._columns[rows].long(), self._values[rows].float())
        return torch.cat([x, features], 1)

    def _inverted_gram(self, rows: Tensor, weights: Tensor, penalties: Tensor) -> Tensor:
        """The inverse of X' diag(weights) X, over some rows of every worker, in float64."""
        gram = penalties.new_zeros(len(penalties), len(penalties))
        for part, by in zip(rows.split(self._batch), weights.split(self._batch), strict=True):
            x = self._predictors(part)
            gram += (x * by[:, None]).T @ x
        gram = self._exchange.sum_on_device(gram)
        gram += torch.diag(penalties + 1e-5 * gram.diag() + 1e-20)
        # The host inverts it, since a GPU's solver takes longer to load than that.
        return upload(gram.cpu().inverse().numpy(), gram.device)

    def _reach(self, rows: Tensor, inverse: Tensor) -> Tensor:
        """Each row's leverage, for each unit of its weight."""
        blocks, inverse = map(self._predictors, rows.split(self._batch)), inverse.float()
        return torch.cat([((x @ inverse) * x).sum(1) for x in blocks])
