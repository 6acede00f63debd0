"""The scorer on a GPU, which launches the top-N kernel for a batch of queries at a time."""

from dataclasses import replace

import numpy as np
import torch
import triton
from torch import Tensor

from mf_triton.model.lists import Filters, ItemSets, Lists, Positions
from mf_triton.model.matrices import Floats, Matrix
from mf_triton.ops.device_matrices import DeviceMatrix
from mf_triton.ops.tables import Table
from mf_triton.ops.transfers import download, upload
from mf_triton.ops.triton.launch import launch_options, plan_top_n
from mf_triton.ops.triton.top_n import EMPTY, WORD, mark_kernel, top_n_kernel

# Limits on one batch of queries: bits in its filter mask, entries in its lists, and factor values.
MOST_BITS, MOST_ENTRIES, MOST_VALUES = 2**30, 2**22, 2**24
PAGE = 32  # One kernel launch finds at most this many entries of each list.


class DeviceScorer:
    """A `Scorer` that runs the Triton top-N kernel.

    The items stay on the device in their stored number formats. A call uploads only its queries and
    filters, and downloads only the lists.
    """

    def __init__(
        self,
        items: Matrix | DeviceMatrix,
        biases: Floats,
        device: torch.device,
        *,
        cosine: bool = False,
    ) -> None:
        self._device, self._cosine = device, cosine
        self._items = self._on_device(items)
        self._biases = upload(biases, device, torch.float32)

    def top(
        self,
        queries: Matrix | DeviceMatrix,
        rows: Positions,
        n: int,
        filters: Filters,
        threads: int,
    ) -> Lists:
        assert filters.boosts is None
        items, biases, column_of = self._items, self._biases, None
        if filters.candidates is not None:
            column_of = upload(filters.columns(len(biases)), self._device)
            items = items.take(filters.candidates)
            biases = biases[upload(filters.candidates, self._device)]
        n = min(n, len(biases))
        if not (n and len(rows)):
            return Lists.empty()
        size = _batch_size(items, n)
        found = torch.empty((2, len(rows), n), dtype=torch.int32, device=self._device)
        for first in range(0, len(rows), size):
            part = slice(first, first + size)
            asked = self._asked(queries, rows[part])
            hidden = self._hidden(filters.take(part), column_of, len(asked.places), len(biases))
            found[:, part] = _decoded(_best_keys(asked, items, biases, hidden, n))
        lists = _as_lists(found)
        if filters.candidates is None:
            return lists
        return replace(lists, items=filters.candidates[lists.items])

    def _on_device(self, matrix: Matrix | DeviceMatrix) -> DeviceMatrix:
        """Return the matrix on the device, with rows of unit length if scores are cosines."""
        if isinstance(matrix, Matrix):
            matrix = DeviceMatrix.of_matrix(matrix, self._device)
        return matrix.at_unit_length() if self._cosine else matrix

    def _asked(self, queries: Matrix | DeviceMatrix, rows: Positions) -> DeviceMatrix:
        """Return the given rows of `queries` on the device. A row of -1 becomes zeros."""
        asked = self._on_device(queries.take(np.maximum(rows, 0)))
        if rows.min() >= 0:
            return asked
        return asked._replace(scales=asked.scales * upload(rows >= 0, self._device))

    def _hidden(
        self, filters: Filters, column_of: Tensor | None, queries: int, columns: int
    ) -> Tensor:
        """Return a (words, queries) int64 mask, with a bit set for each excluded column.

        A column is an item's position among the candidates. `column_of` maps items to columns, and
        is None if every item is a candidate.
        """
        words = _nothing_hidden(queries, columns, self._device)
        if filters.allowed:
            _mark(words, *self._uploaded(filters.allowed, column_of))
            words.bitwise_not_()
        for sets in filters.left_out:
            _mark(words, *self._uploaded(sets, column_of))
        return words

    def _uploaded(self, sets: ItemSets, column_of: Tensor | None) -> tuple[Tensor, Tensor]:
        """Upload the item sets, and return their int32 columns and (2, queries) int64 bounds.

        Query q has `columns[bounds[0, q] : bounds[1, q]]`. An item that is not a candidate is -1.
        """
        first, end = sets.starts.min(), sets.ends.max()
        counts = sets.ends - sets.starts
        # If the sets fill most of their range, uploading it whole is faster than gathering them.
        if end - first <= 2 * counts.sum():
            items, ends = sets.items[first:end], sets.ends - first
        else:
            items, ends = sets.pairs()[1], counts.cumsum()
        columns = upload(items, self._device, torch.int32)
        bounds = upload(np.stack([ends - counts, ends]), self._device, torch.int64)
        return columns if column_of is None else column_of[columns], bounds


def top_k(
    queries: Table, items: Table, biases: Tensor, k: int, offsets: Tensor, excluded: Tensor
) -> tuple[Tensor, Tensor]:
    """Return `ops.top_k`'s result. Query q leaves out `excluded[offsets[q] : offsets[q + 1]]`."""
    asked, offered = DeviceMatrix.of_table(queries), DeviceMatrix.of_table(items)
    size, excluded, parts = _batch_size(offered, k), excluded.int(), []
    for first in range(0, len(queries), size):
        own = offsets[first : first + size + 1]
        hidden = _nothing_hidden(len(own) - 1, len(items), items.device)
        if len(excluded):
            _mark(hidden, excluded, torch.stack([own[:-1], own[1:]]))
        keys = _best_keys(asked.take(slice(first, first + size)), offered, biases, hidden, k)
        parts.append(_decoded(keys))
    columns, bits = torch.cat(parts, 1)
    return bits.view(torch.float32).where(columns >= 0, -torch.inf), columns.long().clamp_(min=-1)


def _batch_size(items: DeviceMatrix, n: int) -> int:
    """Return how many queries to score at a time."""
    by_filter = MOST_BITS // len(items.places)
    return max(1, min(by_filter, MOST_ENTRIES // n, MOST_VALUES // items.width))


def _nothing_hidden(queries: int, columns: int, device: torch.device) -> Tensor:
    return torch.zeros(triton.cdiv(columns, WORD.value), queries, dtype=torch.int64, device=device)


def _mark(words: Tensor, columns: Tensor, bounds: Tensor) -> None:
    """Set, in place, the bits of `words` for each query's columns, which `bounds` delimits."""
    queries = words.shape[1]
    mark_kernel[(queries,)](words, columns, bounds, queries, **launch_options(1))


def _best_keys(
    queries: DeviceMatrix, items: DeviceMatrix, biases: Tensor, hidden: Tensor, n: int
) -> Tensor:
    """Return the (queries, n) int64 keys of each query's best items, best first.

    A key packs a score and a column, as `ops/triton/top_n.py` describes. A list longer than
    `PAGE` takes several launches. Each launch's results are marked in `hidden`, in place, so that
    the next launch skips them.
    """
    count, pages = len(queries.places), []
    launch = plan_top_n(queries, items, min(n, PAGE))
    for done in range(0, n, PAGE):
        wanted = min(PAGE, n - done)
        keys = hidden.new_full((count, launch.grid[1] * wanted), EMPTY.value)
        arguments = queries, items, biases, hidden, keys, count, len(biases), launch.stretch, wanted
        top_n_kernel[launch.grid](
            *arguments, *launch.constants, **launch_options(launch.warps, large=True)
        )
        pages.append(keys.sort(descending=True).values[:, :wanted])
        if done + wanted < n:
            starts = torch.arange(count, device=keys.device) * wanted
            _mark(hidden, _decoded(pages[-1])[0], torch.stack([starts, starts + wanted]))
    return torch.cat(pages, 1)


def _decoded(keys: Tensor) -> Tensor:
    """Unpack (queries, n) keys into a (2, queries, n) int32 tensor of columns and scores.

    The first plane has the columns, which are negative in empty slots. The second has the bits of
    the float32 scores.
    """
    high = (keys >> 32).int()
    return torch.stack([~keys.int(), high ^ (high >> 31 & 0x7FFFFFFF)])


def _as_lists(decoded: Tensor) -> Lists:
    """Download the result of `_decoded` as `Lists`, dropping the empty slots."""
    _, count, n = decoded.shape
    # The host makes these while the device is still scoring.
    queries, ranks = np.arange(count).repeat(n), np.tile(np.arange(1, n + 1), count)
    columns, scores = download(decoded).numpy().reshape(2, -1)
    listed = slice(None) if columns.min() >= 0 else columns >= 0
    return Lists(queries[listed], columns[listed], scores[listed].view(np.float32), ranks[listed])
