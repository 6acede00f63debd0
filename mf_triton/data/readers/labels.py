"""Parsing a column that may say whether each row's event happened, as in a log of impressions."""

from typing import Any

import numpy as np
import pyarrow as pa

from mf_triton.data.cleaning import Label
from mf_triton.data.ids import TEXT, is_missing
from mf_triton.data.readers.numbers import as_numbers

WORDS = {"false": 0, "no": 0, "f": 0, "n": 0, "true": 1, "yes": 1, "t": 1, "y": 1}
MOST_VALUES = 64  # A column with more distinct values than this does not hold labels.


def as_labels(column: pa.Array) -> Any:
    """Return each row's `Label`, as a uint8 array. Only the distinct values are parsed."""
    try:
        encoded = column.dictionary_encode()
        values = encoded.dictionary.cast(TEXT)
    except pa.ArrowException:  # Lists and similar types cannot be labels.
        return np.full(len(column), Label.OTHER, np.uint8)
    if len(values) > MOST_VALUES:
        return np.full(len(column), Label.OTHER, np.uint8)
    words = [WORDS.get(value.lower(), np.nan) for value in values.to_pylist()]
    numbers = np.fmax(as_numbers(values), words)
    labels = np.select(
        [is_missing(values), numbers == 1, np.isin(numbers, (0, -1)), numbers > 0],
        [Label.MISSING, Label.YES, Label.NO, Label.GRADE],
        Label.OTHER,
    )
    codes = encoded.indices.fill_null(len(values)).to_numpy()
    return np.append(labels, Label.MISSING).astype(np.uint8)[codes]
