"""Parsing a column that may say whether each row's event happened, as in a log of impressions."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mf_triton.data.cleaning import Label
from mf_triton.data.readers.numbers import as_numbers
from mf_triton.model.ids import TEXT, find, is_missing

WORDS = {"false": 0, "no": 0, "f": 0, "n": 0, "true": 1, "yes": 1, "t": 1, "y": 1}


def as_labels(column: pa.Array) -> np.ndarray:
    """Return each row's `Label`, as a uint8 array. Only the distinct values are parsed."""
    try:
        encoded = column.dictionary_encode()
        values = encoded.dictionary.cast(TEXT)
    except pa.ArrowException:  # Lists and similar types cannot be labels.
        return np.full(len(column), Label.OTHER, np.uint8)
    words = np.array([*WORDS.values(), np.nan])[
        find(pc.utf8_lower(values), pa.array([*WORDS], TEXT))
    ]
    numbers = np.fmax(as_numbers(values), words)
    labels = np.select(
        [is_missing(values), numbers == 1, np.isin(numbers, (0, -1)), numbers > 0],
        [Label.MISSING, Label.YES, Label.NO, Label.GRADE],
        Label.OTHER,
    )
    codes = encoded.indices.fill_null(len(values)).to_numpy()
    return np.append(labels, Label.MISSING).astype(np.uint8)[codes]
