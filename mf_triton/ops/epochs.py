"""An epoch of training on a caller's own tensors, by the back ends that the trainer uses."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import combinations

import numpy as np
import torch
from torch import Tensor

from mf_triton.errors import OutOfRangeError, UserError, check_number
from mf_triton.model.formats import COLDEST, SIDES
from mf_triton.model.losses import TILT, Loss, RankingLoss, SquaredLoss
from mf_triton.ops import devices
from mf_triton.ops.checks import (
    INDICES,
    MOST_ROWS,
    NUMBERS,
    check_device,
    check_finite,
    check_indices,
    check_tensor,
    check_writable,
)
from mf_triton.ops.contract import Backend, Shard, Span, Step
from mf_triton.ops.grouping import offsets_of
from mf_triton.ops.groups import Rows
from mf_triton.ops.mixed import MixedTable, Stored, current, key_of, precision_for, untraced
from mf_triton.ops.optimisers import SQUARES, Adagrad, Sgd
from mf_triton.ops.split import Split
from mf_triton.ops.tables import BIAS, Table

RUN_LENGTH = 8
NEGATIVES_AT_ONCE, MOST_NEGATIVES = 64, 4096


class Batch:
    """Ratings that `prepare` has checked and grouped. It keeps the kernels' layout of them."""

    def __init__(self, users: Tensor, items: Tensor, values: Tensor) -> None:
        self.device = users.device
        self._counts = users.bincount(), items.bincount()
        order = users.argsort(stable=True)
        columns = items[order].int().cpu().numpy(), values[order].cpu().numpy()
        self._ratings = Split(offsets_of(self._counts[0].cpu().numpy()), *columns, {})
        self._sizes: list[int] = []  # of the tables that the layout is for
        self._rms = float(np.sqrt(np.square(columns[1], dtype=float).sum() / max(len(users), 1)))
        self._is_positive = bool((columns[1] > 0).all())

    def __len__(self) -> int:
        return len(self._ratings.values)

    def _shard(self, tables: dict[str, Table], loss: Loss) -> Shard:
        """Return the ratings as a shard, in which each id is its own row."""
        rows = {}
        for (side, table), counts in zip(tables.items(), self._counts, strict=True):
            if (spare := len(table) - len(counts)) < 0:
                raise OutOfRangeError(
                    f"The batch has the {side} {len(counts) - 1}, out of range for the "
                    f"{len(table):,} rows of {'P' if side == 'user' else 'Q'}."
                )
            own = torch.arange(len(table), dtype=torch.int32, device=self.device)
            rows[side] = Rows(own, torch.nn.functional.pad(counts, (0, spare)), table.ends)
        if (sizes := [*map(len, tables.values())]) != self._sizes:
            offsets = self._ratings.offsets[: len(self._counts[0]) + 1]
            offsets = np.pad(offsets, (0, sizes[0] + 1 - len(offsets)), "edge")
            self._sizes, self._ratings = sizes, replace(self._ratings, offsets=offsets)
        return Shard(self._ratings, rows, loss)


@untraced
def prepare(users: Tensor, items: Tensor, values: Tensor | None = None) -> Batch:
    """Return a copy of some ratings, for any number of epochs on their device.

    `users` and `items` are (n,) indices of rows. `values` are the ratings or, for
    `sampled_softmax_`, the pairs' weights, and are 1 by default.
    """
    check_tensor("users", users, INDICES, (None,))
    check_tensor("items", items, INDICES, (len(users),), users.device)
    values = torch.ones_like(users) if values is None else values
    check_tensor("values", values, NUMBERS + INDICES, (len(users),), users.device)
    check_indices("users", users, MOST_ROWS)
    check_indices("items", items, MOST_ROWS)
    check_finite("values", values := values.detach().float())
    return Batch(users, items, values)


@untraced
def sgd_(
    P: Tensor | MixedTable,
    Q: Tensor | MixedTable,
    batch: Batch,
    *,
    lr: float,
    reg: float = 0.0,
    stochastic: bool = False,
    seed: int = 0,
    biases: tuple[Tensor, Tensor] | None = None,
) -> float:
    """Take a step on each rating in place, and return the sum of e^2 as each step found it.

    e = r - p.q;  p += lr (e q - reg p);  q += lr (e p - reg q)

    `stochastic` rounds 16-bit rows at random, as int8 rows always are. `seed` decides that and the
    order, so give each epoch its own. `biases` are an fp32 value for each user and each item, which
    are added to p.q and trained in place too.
    """
    check_number("lr", lr, 0)
    check_number("reg", reg, 0)
    key = key_of(seed)
    with _tables(P, Q, batch, stochastic, BIAS, ("biases", biases)) as tables:
        loss = SquaredLoss(rms=batch._rms)
        shard = batch._shard(tables, loss)
        if not len(batch):
            return 0.0
        backend: Backend
        if devices.takes_triton(batch.device):
            from mf_triton.ops.triton.backend import TritonBackend

            backend = TritonBackend(tables, shard, RUN_LENGTH, 0)
        else:
            from mf_triton.ops.cpu.backend import CpuBackend

            backend = CpuBackend(tables, shard, RUN_LENGTH, torch.get_num_threads(), 0)
        step = Step(Sgd(float(lr), float(reg), biases is not None), loss, key=key)
        return backend.train(step, Span()).totals["loss"]


@untraced
def sampled_softmax_(
    P: Tensor | MixedTable,
    Q: Tensor | MixedTable,
    batch: Batch,
    *,
    lr: float,
    reg: float = 0.0,
    stochastic: bool = False,
    seed: int = 0,
    temperature: float = 0.2,
    negatives: int = 256,
    chances: Tensor | None = None,
    squares: tuple[Tensor, Tensor] | None = None,
) -> float:
    """Take a step of row-wise Adagrad on each pair in place, and return the summed loss.

    A pair's loss is its weight times log(1 + sum_j exp((u.j - u.i) / temperature)), for rows scaled
    to unit length. So only a row's direction is trained, and `reg` must be 0.

    The `negatives` j are drawn by each item's relative `chances`, by default the root of its number
    of pairs. `squares` are Adagrad's sums, an fp32 value for each user and each item, and are
    changed in place. Without them, each call starts from zero. The rest is as in `sgd_`.
    """
    check_number("lr", lr, 0)
    check_number("temperature", temperature, COLDEST)
    check_number("negatives", negatives, NEGATIVES_AT_ONCE, MOST_NEGATIVES, whole=True)
    if negatives % NEGATIVES_AT_ONCE:
        raise UserError(f"negatives={negatives} must be a multiple of {NEGATIVES_AT_ONCE}.")
    if reg != 0:
        raise UserError("reg must be 0, since this loss goes by rows of unit length.")
    key, loss = key_of(seed), RankingLoss("softmax", float(temperature), int(negatives), "linear")
    with _tables(P, Q, batch, stochastic, SQUARES, ("squares", squares)) as tables:
        shard = batch._shard(tables, loss)
        if not batch._is_positive:
            raise UserError("The batch's values are its pairs' weights here, and must be above 0.")
        if not len(batch):
            return 0.0
        shard.chances = _chances(chances, shard.rows["item"].counts)
        backend: Backend
        if devices.takes_triton(batch.device):
            from mf_triton.ops.triton.ranking_backend import TritonRankingBackend

            backend = TritonRankingBackend(tables, shard, 0)
        else:
            from mf_triton.ops.cpu.ranking_backend import CpuRankingBackend

            backend = CpuRankingBackend(tables, shard, torch.get_num_threads())
        return backend.train(Step(Adagrad(float(lr)), loss, key=key), Span()).totals["loss"]


def _chances(given: Tensor | None, counts: Tensor) -> Tensor:
    if given is None:
        return counts.double() ** TILT
    check_tensor("chances", given, NUMBERS + INDICES, (len(counts),), counts.device)
    check_finite("chances", chances := given.detach().double().contiguous())
    if chances.min() < 0 or not chances.any():
        raise UserError("chances must be 0 or more, and not all 0.")
    return chances


@contextmanager
def _tables(
    P: Tensor | MixedTable,
    Q: Tensor | MixedTable,
    batch: Batch,
    stochastic: bool,
    column: str,
    named_values: tuple[str, Sequence[Tensor] | None],
) -> Iterator[dict[str, Table]]:
    """Yield the kernels' views of P and Q, whose `column` has any values of the caller's.

    A tensor that had to be padded is copied back afterwards.
    """
    if not isinstance(batch, Batch):
        raise UserError("batch must be what ops.prepare returns.")
    users, items = Stored.of("P", P), Stored.of("Q", Q)
    if users.factors != items.factors:
        raise UserError(f"A row of P has {users.factors} values, and one of Q {items.factors}.")
    check_device("Q", items.device, users.device)
    check_device("The batch", batch.device, users.device)
    precision = precision_for(users.formats + items.formats, stochastic)
    tables = {
        x: own.table(precision, [column]) for x, own in zip(SIDES, (users, items), strict=True)
    }
    changed = {name: x for name, x in (("P", P), ("Q", Q)) if isinstance(x, Tensor)}
    name, values = named_values
    if values is not None and (not isinstance(values, Sequence) or len(values) != 2):
        raise UserError(f"{name} must be two tensors: the users' and the items'.")
    for n, (table, own) in enumerate(zip(tables.values(), values or (), strict=False)):
        check_tensor(f"{name}[{n}]", own, (torch.float32,), (len(table),), batch.device)
        changed[f"{name}[{n}]"], table.columns[column] = own, own.detach()
    for name, tensor in changed.items():
        check_writable(name, tensor)
    if P is Q or any(_overlap(*pair) for pair in combinations(changed.values(), 2)):
        raise UserError("P, Q and the other tensors that are trained must not share memory.")
    with current(batch.device):
        yield tables
    for given, stored in ((P, users), (Q, items)):
        pool = stored.pools[stored.formats[0]]
        if isinstance(given, Tensor) and pool.data_ptr() != given.data_ptr():
            given.detach().copy_(pool[:, : stored.factors])
    torch.autograd.graph.increment_version([*changed.values()])


def _overlap(a: Tensor, b: Tensor) -> bool:
    """Return whether two contiguous tensors share any memory."""
    return max(a.data_ptr(), b.data_ptr()) < min(a.data_ptr() + a.nbytes, b.data_ptr() + b.nbytes)
