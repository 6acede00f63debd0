"""The top-N kernel, which multiplies queries by items and keeps each query's best as it goes.

A score never leaves the chip unless it ends in a list. A list's entry is one int64 *key*: the score
in the high half, with its bits arranged so that integers sort as the scores do, and the inverted
column in the low half. So the larger key is the higher score or, in a tie, the earlier column.

The items that a query may not have are bits, in one int64 word for each 64 columns.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from mf_triton.model.formats import SCALE_BYTES, Format
from mf_triton.ops.triton.rounding import float_of

WORD = tl.constexpr(64)  # columns in a word of bits, and so in a tile of items
# Below the key of any finite score, and above that of -inf. Empty slots count up from here.
EMPTY = tl.constexpr(-0x7F800000 << 32)
UNUSED = tl.constexpr(2**63 - 1)  # for the slots past the n-th, which are then never the worst
FP32, FP16, BF16, INT8 = (tl.constexpr(int(format)) for format in Format)
NO_ROW = tl.constexpr(len(Format))
INT8_MARGIN = tl.constexpr(SCALE_BYTES)
# A value's remainder after rounding to fp16 is multiplied by this, so that it does not underflow.
LOW_PART = tl.constexpr(2.0**11)
MARKED_AT_ONCE = tl.constexpr(128)


@dataclass(frozen=True)
class Stored:
    """How the queries or the items are stored, which is known at compile time."""

    width: int  # of a row
    depth: int  # of each product: the width up to a power of two, or a part of a wider row
    # Whether any row has each `Format`:
    fp32: bool
    fp16: bool
    bf16: bool
    int8: bool

    @property
    def is_split(self) -> bool:
        """Return whether a value may need two fp16 parts. One part holds fp16 and int8 exactly."""
        return self.fp32 or self.bf16


@triton.jit(do_not_specialize=["query_count", "item_count", "stretch", "n"])
def top_n_kernel(
    queries: tl.tuple,
    items: tl.tuple,
    biases: tl.tensor,
    hidden: tl.tensor,
    keys: tl.tensor,
    query_count: tl.int32,
    item_count: tl.int32,
    stretch: tl.int32,
    n: tl.int32,
    QUERIES: tl.constexpr,
    SLOTS: tl.constexpr,
    Q: tl.constexpr,
    V: tl.constexpr,
) -> None:
    """Find the n best items in one stretch of the items, for a block of QUERIES queries.

    Args:
        queries, items: each a `DeviceMatrix`.
        biases: (item_count,) fp32.
        hidden: (words, query_count) int64, with a bit set for each column that is left out.
        keys: (query_count, stretches, n) int64, written in no order.
        stretch: how many items a program takes, a multiple of WORD.
        n: at most SLOTS, which is a power of two.
        Q, V: how the queries and the items are `Stored`.
    """
    asked = tl.program_id(0) * QUERIES + tl.arange(0, QUERIES)
    is_asked = asked < query_count
    query_rows = _locate(queries, asked, is_asked)
    query_scales = tl.load(queries.scales + asked, is_asked, 0.0)
    first_of_queries = _load(queries, query_rows, 0, Q)

    slots = tl.arange(0, SLOTS)
    best = tl.where(slots < n, slots.to(tl.int64) + EMPTY, UNUSED)
    best = best[None, :] + tl.zeros_like(asked)[:, None]
    worst = tl.min(best, 1)

    within = tl.arange(0, WORD)
    first = tl.program_id(1) * stretch
    end = tl.minimum(first + stretch, item_count)
    item_rows = _locate(items, first + within, first + within < end)
    while first < end:
        columns = first + within
        words = tl.load(hidden + (first // WORD).to(tl.int64) * query_count + asked, is_asked, -1)
        item_scales = tl.load(items.scales + columns, columns < end, 0.0)
        item_biases = tl.load(biases + columns, columns < end, -float("inf"))
        products = _multiply(first_of_queries, _load(items, item_rows, 0, V), Q, V)
        if V.width > V.depth:
            for done in tl.range(V.depth, V.width, V.depth, num_stages=1):
                more = _load(queries, query_rows, done, Q)
                products += _multiply(more, _load(items, item_rows, done, V), Q, V)
        item_rows = _locate(items, columns + WORD, columns + WORD < end)

        scores = products * query_scales[:, None] * item_scales[None, :] + item_biases[None, :]
        is_hidden = (words[:, None] & (1 << within.to(tl.int64))[None, :]) != 0
        scores = tl.where(is_hidden, -float("inf"), scores)

        # Move each row's highest score into its list, until none beats its list's worst.
        highest = _highest(scores)
        while tl.max((_ordered(highest) > (worst >> 32).to(tl.int32)).to(tl.int32)) > 0:
            column = tl.min(tl.where(scores == highest[:, None], within[None, :], WORD), 1)
            key = _ordered(highest).to(tl.int64) << 32 | (~(first + column)).to(tl.uint32)
            best = tl.where(best == worst[:, None], tl.maximum(key, worst)[:, None], best)
            worst = tl.min(best, 1)
            scores = tl.where(within[None, :] == column[:, None], -float("inf"), scores)
            highest = _highest(scores)
        first += WORD

    lists = keys + (asked.to(tl.int64) * tl.num_programs(1) + tl.program_id(1)) * n
    tl.store(lists[:, None] + slots[None, :], best, is_asked[:, None] & (slots < n)[None, :])


@triton.jit(do_not_specialize=["query_count"])
def mark_kernel(
    words: tl.tensor, columns: tl.tensor, bounds: tl.tensor, query_count: tl.int32
) -> None:
    """Set the bits of one query's columns.

    Args:
        words: (words, query_count) int64.
        columns: int32, of which -1 is passed over.
        bounds: (2, query_count) int64: where each query's columns start, and where they end.
    """
    query = tl.program_id(0)
    first, end = tl.load(bounds + query), tl.load(bounds + query_count + query)
    while first < end:
        at = first + tl.arange(0, MARKED_AT_ONCE)
        column = tl.load(columns + at, at < end, -1).to(tl.int64)
        word = words + (column >> 6) * query_count + query
        tl.atomic_or(word, 1 << (column & (WORD - 1)), column >= 0, sem="relaxed")
        first += MARKED_AT_ONCE


@triton.jit
def _locate(matrix: tl.tuple, rows: tl.tensor, live: tl.tensor) -> tl.tuple:
    """Return the formats, places and shrinks of some rows of a `DeviceMatrix`."""
    formats, places = (
        tl.load(matrix.formats + rows, live, NO_ROW),
        tl.load(matrix.places + rows, live, 0),
    )
    return formats, places, tl.load(matrix.shrinks + rows, live, 0.0)


@triton.jit
def _stored(
    matrix: tl.tuple, rows: tl.tuple, first: tl.int32, FORMAT: tl.constexpr, V: tl.constexpr
) -> tl.tensor:
    """Load V.depth columns, starting at `first`, of the rows in FORMAT. Other rows give zeros."""
    formats, places, _ = rows
    pitch: tl.constexpr = V.width + INT8_MARGIN if FORMAT == INT8 else V.width
    columns = (first + tl.arange(0, V.depth))[None, :]
    pointers = matrix.pools[FORMAT] + places.to(tl.int64)[:, None] * pitch + columns
    return tl.load(pointers, (formats == FORMAT)[:, None] & (columns < V.width), 0)


@triton.jit
def _load(matrix: tl.tuple, rows: tl.tuple, first: tl.int32, V: tl.constexpr) -> tl.tuple:
    """Load V.depth columns, starting at `first`, of rows in any format, as two fp16 parts.

    The first part has the nearest fp16 values, and the second their remainders times LOW_PART. The
    second is meaningful only if `V.is_split`.
    """
    if V.fp16 or not (V.is_split or V.int8):
        high = _stored(matrix, rows, first, FP16, V)
    else:
        high = tl.full([rows[0].shape[0], V.depth], 0.0, tl.float16)
    if V.int8:
        high += _stored(matrix, rows, first, INT8, V).to(tl.float16)
    if V.is_split:
        wide = _stored(matrix, rows, first, FP32, V)
        if V.bf16:
            bits = _stored(matrix, rows, first, BF16, V).to(tl.uint16, bitcast=True)
            wide += float_of(bits.to(tl.uint32) << 16)
        wide *= rows[2][:, None]
        nearest = wide.to(tl.float16)
        return high + nearest, ((wide - nearest.to(tl.float32)) * LOW_PART).to(tl.float16)
    else:
        return high, high


@triton.jit
def _multiply(queries: tl.tuple, items: tl.tuple, Q: tl.constexpr, V: tl.constexpr) -> tl.tensor:
    """Multiply the queries by the items on tensor cores, which sum in fp32.

    Two fp16 parts keep 22 bits of a value, where fp32 has 24.
    """
    if Q.is_split and V.is_split:
        small = tl.dot(queries[1], tl.trans(items[0]), tl.dot(queries[0], tl.trans(items[1])))
    elif Q.is_split:
        small = tl.dot(queries[1], tl.trans(items[0]))
    elif V.is_split:
        small = tl.dot(queries[0], tl.trans(items[1]))
    if Q.is_split or V.is_split:
        return tl.dot(queries[0], tl.trans(items[0]), small * (1.0 / LOW_PART))
    else:
        return tl.dot(queries[0], tl.trans(items[0]))


@triton.jit
def _highest(scores: tl.tensor) -> tl.tensor:
    """Return each row's highest score, with -0 turned into 0, and -inf for a row of NaN."""
    highest = tl.max(scores, 1)
    return tl.where(highest == highest, highest + 0.0, -float("inf"))


@triton.jit
def _ordered(scores: tl.tensor) -> tl.tensor:
    """Return the scores' bits as int32 that sort as the scores do. The map is its own inverse."""
    bits = scores.to(tl.int32, bitcast=True)
    return bits ^ (bits >> 31 & 0x7FFFFFFF)
