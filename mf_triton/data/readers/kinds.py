"""The weights of the kinds of event, such as views and purchases."""

import json
import math

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from mf_triton.errors import UserError
from mf_triton.model.ids import TEXT, find

EXAMPLE = "'dataset.event_weights={view:1,purchase:5}'"


def parse_weights(text: str) -> dict[str, float]:
    """Parse `dataset.event_weights`, which is JSON or is written as {view:1,purchase:5}."""
    try:
        if not (text.startswith("{") and text.endswith("}")):
            raise ValueError("it has no braces, as when a shell has expanded them")
        if text.startswith('{"'):
            entries = json.loads(text).items()
        else:
            entries = [entry.rpartition(":")[::2] for entry in text[1:-1].split(",")]
        weights = {kind.strip(" '\""): float(weight) for kind, weight in entries}
        if len(weights) < len(entries) or "" in weights:
            raise ValueError("each kind must be named once")
        if not all(0 <= weight < math.inf for weight in weights.values()):
            raise ValueError("a weight must be a finite number from 0")
    except (ValueError, TypeError) as error:
        raise UserError(
            f"Cannot read dataset.event_weights={text}: {error}. Write it in quotes, as {EXAMPLE}."
        ) from None
    return weights


def weights_of(kinds: pa.Array, weights: dict[str, float]) -> NDArray[np.float64]:
    """Return the weight of each row's kind, or NaN if it has none."""
    places = find(pc.utf8_trim_whitespace(kinds.cast(TEXT)), pa.array(list(weights), TEXT))
    return np.array([*weights.values(), np.nan])[places]
