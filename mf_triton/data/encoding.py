"""Numbering a long column of ids as it is read, so that only the distinct ones are kept."""

from typing import Any

import numpy as np
import pyarrow as pa

from mf_triton.model.ids import TEXT, alike, encode
from mf_triton.pieces import Column, read_only

HASHED_TOGETHER = 2**22  # ids in a batch; with larger batches, an id is hashed again less often
# The lookup table is used if the first batch has this many ids. Fewer do not repay loading Numba.
LOOKED_UP_FROM = 2**12
TABLE_SIZE = 2**25  # Only the pages that are written take memory.


class Encoder:
    """Gives ids codes from 0, a batch at a time, in order of first appearance.

    While the ids are small whole numbers, written plainly, they index a table of codes. That is
    several times faster than hashing. From the first batch that has any other id, all are hashed.
    """

    def __init__(self) -> None:
        self.codes = Column(np.int32)
        self._table: Any = None
        self._numbers = Column(np.int64)  # the ids in the table, in the order of their codes
        self._kind: pa.DataType = None  # of the table's ids: text, if any of its batches was
        self._waiting: list[pa.Array] = []  # batches that are yet to be hashed
        # For each hashed batch: its slice of `codes`, and the ids that its local codes stand for.
        self._pieces: list[tuple[slice, pa.Array]] = []

    def add(self, ids: pa.Array) -> None:
        if self._kind is None:
            self._kind = ids.type
            self._table = np.zeros(TABLE_SIZE, np.int32) if len(ids) >= LOOKED_UP_FROM else None
        is_hashing = self._table is None or self._waiting or self._pieces
        if is_hashing or not self._look_up(ids):
            self._waiting.append(ids)
            if sum(map(len, self._waiting)) >= HASHED_TOGETHER:
                self._hash()

    def finish(self) -> tuple[np.ndarray, pa.Array]:
        """Return the int32 code of every id that was added, and the distinct ids."""
        self._hash()
        if not self.codes:
            return np.zeros(0, np.int32), pa.array([], pa.int64())
        distinct, codes = [ids for _, ids in self._pieces], self.codes.finish()
        if len(self._numbers):
            distinct.insert(0, pa.array(self._numbers.finish()).cast(self._kind))
        merged, ids = encode(pa.concat_arrays(alike(*distinct)))
        merged, self._table = merged[len(self._numbers) :], None
        while self._pieces:
            part, own = self._pieces.pop(0)
            codes[part], merged = merged[codes[part]], merged[len(own) :]
        return codes, ids

    def _look_up(self, ids: pa.Array) -> bool:
        """Encode a batch through the table. Return False, and add nothing, if any id is unfit."""
        from mf_triton.data.ordering import number_in_order, plain_numbers

        if not len(ids):
            return True
        if ids.type == TEXT:
            ends = np.frombuffer(ids.buffers()[1], np.int64)[ids.offset :][: len(ids) + 1]
            numbers = plain_numbers(np.frombuffer(ids.buffers()[2], np.uint8), ends)
        else:
            numbers = ids.to_numpy()
        known, new = len(self._numbers), self._numbers.room_for(len(ids))
        added = number_in_order(
            read_only(numbers), self._table, known, self.codes.room_for(len(ids)), new
        )
        if added < 0:
            return False
        self._kind = TEXT if ids.type == TEXT else self._kind
        self._numbers.advance(added)
        self.codes.advance(len(ids))
        return True

    def _hash(self) -> None:
        """Encode the waiting ids with codes local to this batch, which `finish` renumbers."""
        if self._waiting:
            codes, ids = encode(pa.concat_arrays(alike(*self._waiting)))
            start = len(self.codes)
            self.codes.append(codes)
            self._pieces.append((slice(start, start + len(codes)), ids))
            self._waiting = []
