"""The prior: between epochs, rows are pulled towards what their patterns and features predict.

X holds each row's predictors (its pattern and features), W is a regression of the factors on X, and
M = X W is the prediction. SGD's weight decay shrinks a row towards zero. Adding back the decay of M
makes the row shrink towards M instead. When W changes, a row with few ratings, which is mostly M,
also moves with the change in M.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mf_triton.data.dataset import Dataset
from mf_triton.data.features import tested_rows
from mf_triton.model.formats import Format
from mf_triton.model.matrices import Matrix
from mf_triton.ops.changes import add_to_rows
from mf_triton.ops.groups import Rows
from mf_triton.ops.tables import GPU_BATCH, Table
from mf_triton.ops.transfers import upload
from mf_triton.training.exchange import Exchange
from mf_triton.training.patterns import find_patterns, one_thread_each, repeatably
from mf_triton.training.shards import Predictors
from mf_triton.training.timers import Timer

INTERVAL = 2  # epochs between pulls
FOLLOWING = 0.005  # A row with c ratings moves by exp(-c times this) of a change in M.
ROWS_TO_A_COLUMN = 128  # W is fitted to a sample of about this many rows for each column of X.
# A row's echo is the part of its fitted value that comes from the row itself. TRUST_MARGIN is how
# much echo counts against real prediction. It doubles with only FEW_ROWS effective rows.
TRUST_MARGIN, FEW_ROWS = 0.1, 1000.0
FEATURE_PENALTY = 10.0  # the ridge penalty on features, in units of an average row's weight
SPACINGS = {Format.FP16: 2**-10, Format.BF16: 2**-7}  # the gap between adjacent values in 1..2
# Updates are rounded away at a learning rate of this many spacings, and survive in full at twice
# that rate.
STALLING = 2
BATCH = 2**19  # values per CPU batch: few enough to stay in cache between computing and use

Share = Callable[[Tensor], Tensor]  # maps the rows' counts of ratings to a fraction for each row


def predictors_of(
    dataset: Dataset,
    sides: dict[str, Rows],
    item_counts: np.ndarray,
    threads: int,
    device: torch.device | None,
    timer: Timer,
) -> tuple[dict[str, Predictors], Matrix]:
    """Return each side's predictors, and the basis of the users' patterns as int8 rows.

    `item_counts` is (items,) integers, by item code. `device` is the Triton back end's device, or
    None if that back end is not in use.
    """
    of_code = {side: rows.of_code.cpu().numpy() for side, rows in sides.items()}
    with timer("patterns"):
        users, items, basis = dataset.derive(
            "patterns",
            device,
            lambda: find_patterns(dataset, item_counts, of_code["user"], threads, device),
        )
    with timer("prior"):
        patterns = {"user": users, "item": items[np.argsort(of_code["item"])]}
        predictors = {
            side: _predictors(dataset, side, rows, of_code[side], patterns[side])
            for side, rows in sides.items()
        }
        return predictors, Matrix.of(basis).mapped(to=Format.INT8)


def _predictors(dataset: Dataset, side: str, rows: Rows, of_code: Any, patterns: Any) -> Predictors:
    """Return one side's patterns, which are given by row, with the features that predict them."""
    counts = rows.counts.cpu().numpy()
    shape = len(patterns), 0
    features: Any = np.zeros(shape, np.int16), np.zeros(shape, np.float16), 0
    if side in dataset.features:
        described = dataset.features[side].of(dataset.ids[side])
        tested, weights = tested_rows(counts[of_code])
        target = patterns[of_code[tested]].astype(np.float32)
        target = (target - target.mean(0)) / (target.std(0) + 1e-30)
        described = described.only(described.telling(tested, weights, target))
        codes = np.argsort(of_code)
        features = described.columns[codes], described.values[codes], described.width
    return Predictors(counts.astype(np.float32), patterns, *features)


class Prior:
    """The prior of one side. `weights` is W, with shape (columns of X, the table's width)."""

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
        """Choose the sample of rows that W is fitted to, and invert its Gram matrix."""
        self._threads = threads if table.device.type == "cpu" else 1
        self._table, self._strength, self._exchange = table, strength, exchange
        self._counts, self._patterns, self._columns, self._values = (
            torch.from_numpy(x).to(table.device) for x in predictors[:4]
        )
        self.rank, self._width = self._patterns.shape[1], predictors.width
        size = self.rank + self._width
        self._batch = BATCH // table.width
        # Two copies of a row's predictors may be wider than the row itself, so on a GPU they can
        # limit the batch.
        if table.device.type != "cpu":
            self._batch = GPU_BATCH // max(table.width, 2 * size)
        self.weights = torch.zeros(size, table.width, device=table.device)
        # Each worker weighs a row by its own ratings of it, so that the sums count it once.
        own, everything = rows.counts.float(), torch.arange(len(table), device=table.device)
        sums = torch.stack([own.double().sum(), own.double() @ self._counts.double()])
        ratings, squares = exchange.sum_on_device(sums)
        is_feature = torch.arange(size, device=table.device) >= self.rank
        penalty = is_feature.double() * FEATURE_PENALTY * ratings / rows.ends[-1]
        # The effective sample size: this many rows with equal counts would carry as much weight.
        effective_rows = ratings**2 / squares
        self._margin = TRUST_MARGIN * (1 + FEW_ROWS / effective_rows)
        # Sample rows by their leverage, so as not to miss the few that determine some direction.
        inverse = self._inverted_gram(everything, own, penalty)
        chances = (ROWS_TO_A_COLUMN * own * self._reach(everything, inverse)).clamp(0, 1).double()
        is_chosen = chances.cumsum(0).floor().diff(prepend=chances.new_zeros(1)) > 0
        chosen = is_chosen.nonzero()[:, 0]
        weights, elsewhere = (own / chances).float()[chosen], (self._counts - own)[chosen]
        self._inverse = self._inverted_gram(chosen, weights, penalty)
        # Each row's echo: the share of its fitted value that comes from itself, times its weight.
        echoes = weights * (weights + elsewhere) * self._reach(chosen, self._inverse)
        self._sample = list(
            zip(*(x.split(self._batch) for x in (chosen, weights, echoes)), strict=True)
        )

    def compile(self) -> None:
        """Compile the kernel that adds to rows, by running it on no rows."""
        add_to_rows(self._table, self._sample[0][0][:0], self.weights[:0], 0)

    def pull(self, rates: float, reg: float, key: int) -> None:
        """Refit W, move the rows with the change in M, and add back M's coming weight decay.

        `rates` is the sum of the learning rates of the next `INTERVAL` epochs. `key` seeds the
        rounding noise.
        """
        before, self.weights = self.weights, self._fitted()
        decay = rates * reg * self._moving(rates / INTERVAL)
        terms = {
            (lambda counts: torch.exp(-FOLLOWING * counts)): self.weights - before,
            (lambda counts: -torch.expm1(-decay * counts)): self.weights,
        }
        self._add(terms, key)

    def fill(self, kept: Share, key: int) -> None:
        """Fit W to warm-started rows, and add (1 - kept) M to each row.

        `kept` gives, from the rows' counts, the share of its earlier factors that each row holds.
        """
        self.weights = self._fitted()
        self._add({(lambda counts: 1 - kept(counts)): self.weights}, key)

    def _moving(self, rate: float) -> Tensor:
        """Return a factor for each row: 1 while its updates survive rounding, 0 once they vanish.

        A row whose updates are rounded away loses its weight decay too, so there is none to add
        back. With stochastic rounding the result is a scalar 1.
        """
        table = self._table
        if table.precision.stochastic:
            return self._counts.new_ones(())
        spacings = upload([SPACINGS.get(x, 0.0) for x in table.precision.tiers], table.device)
        moving = (rate / (STALLING * spacings) - 1).clamp(0, 1).where(spacings > 0, 1)
        return moving[table.row_tiers.int()]

    @repeatably()
    def _fitted(self) -> Tensor:
        """Return W fitted to the current rows, shrunk as far as it only echoes each row itself.

        Such a fit predicts nothing, and would just cancel the rows' weight decay.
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
        """Add share(counts) * (X @ weights) to the rows, for each share and weights in `terms`."""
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
        """Return the given rows of X in fp32: each row's pattern, then its dense features."""
        x = self._patterns[rows].float()
        if not self._width:
            return x
        features = x.new_zeros(len(x), self._width)
        features.scatter_add_(1, self._columns[rows].long(), self._values[rows].float())
        return torch.cat([x, features], 1)

    def _inverted_gram(self, rows: Tensor, weights: Tensor, penalties: Tensor) -> Tensor:
        """Return the inverse of X' diag(weights) X + diag(penalties), in float64.

        The product is summed over the `rows` that each worker gives.
        """
        gram = penalties.new_zeros(len(penalties), len(penalties))
        for part, by in zip(rows.split(self._batch), weights.split(self._batch), strict=True):
            x = self._predictors(part)
            gram += (x * by[:, None]).T @ x
        gram = self._exchange.sum_on_device(gram)
        gram += torch.diag(penalties + 1e-5 * gram.diag() + 1e-20)
        # Invert on the host, which takes less time than loading a GPU's solver.
        return upload(gram.cpu().inverse().numpy(), gram.device)

    def _reach(self, rows: Tensor, inverse: Tensor) -> Tensor:
        """Return each row's leverage per unit of its weight, x' inverse x."""
        blocks, inverse = map(self._predictors, rows.split(self._batch)), inverse.float()
        return torch.cat([((x @ inverse) * x).sum(1) for x in blocks])
