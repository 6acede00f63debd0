"""Text with a line for each user: their id, and then their items in order."""

from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mf_triton.data.readers.collector import Collector
from mf_triton.data.readers.columns import ROLES, by_name, chosen_column
from mf_triton.data.readers.dialect import BLANKS, chosen_delimiter
from mf_triton.data.sources import Source, line_blocks
from mf_triton.errors import TRY_RANKING, UserError
from mf_triton.model.ids import TEXT, lengths

SEPARATORS = r"[\s,;]+"
WRAPPING = BLANKS + "\"'[]"  # as when a data frame has saved each user's list


def read_sequences(source: Source, collector: Collector) -> None:
    """Read a file of sequences into the collector, as one event for each item on a user's line."""
    settings = collector.settings
    if "rating" in collector.roles or "time" in collector.required:
        raise UserError(
            "dataset.layout=sequences has neither ratings nor times. Its order is used by "
            f"train=next and dataset.split=last. {TRY_RANKING}"
        )
    if "event" in collector.roles:
        raise UserError("dataset.layout=sequences has no kinds of event. Leave out event_weights.")
    if role := next((x for x in ROLES if chosen_column(settings, x) is not None), None):
        raise UserError(f"dataset.layout=sequences has no columns. Leave out {role}_column.")
    delimiter = (chosen_delimiter(settings) or " ").strip(" ")
    for data, numbers in line_blocks(source, settings.encoding):
        lines = pc.utf8_trim(pa.array(data.decode().split("\n")[:-1], TEXT), BLANKS)
        lines = pc.replace_substring_regex(lines, r"^(#|%|//)\s.*", "")
        rows = pc.split_pattern(lines, delimiter) if delimiter else _split(lines)
        fields = pc.utf8_trim(pc.list_flatten(rows), WRAPPING)
        owners, firsts = pc.list_parent_indices(rows).to_numpy(), rows.offsets.to_numpy()[:-1]
        users = pc.utf8_rtrim(fields.take(firsts), ":")
        is_event = (lengths(fields) > 0) & (np.arange(len(fields)) != firsts[owners])
        if not collector.rows and is_event.any():
            first = owners[is_event][0]
            is_header = "user" in by_name([users[first].as_py()], settings)
            is_event &= ~(is_header & (owners == first))
        columns = {"user": users.take(owners[is_event]), "item": fields.filter(is_event)}
        place = partial(source.line, numbers.start + owners[is_event])
        collector.add(collector.check(columns, place))


def _split(lines: pa.Array) -> pa.Array:
    return pc.split_pattern_regex(lines, SEPARATORS)
