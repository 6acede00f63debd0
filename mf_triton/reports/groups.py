"""A run's table of groups: their sizes and counts, and when and why each was promoted."""

import csv
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from mf_triton.errors import UserError
from mf_triton.pieces import Arrays
from mf_triton.runs import GROUPS_FILE
from mf_triton.training.methods.definitions import DEFINITIONS

if TYPE_CHECKING:
    from mf_triton.training.trainer import Trainer

HEADER = "side", "group", "rows", "least_ratings", "most_ratings", "precision", "promoted", "why"


def group_table(trainer: "Trainer", histograms: Arrays) -> Iterator[tuple[Any, ...]]:
    """Yield the header of `groups.csv`, and then a row for each user group and item group.

    `histograms` has, for each side, how many rows were trained on 0, 1, 2... ratings.
    """
    yield HEADER
    for side, table in trainer.tables.items():
        ends, up_to = trainer.rows[side].ends, histograms[side][1:].cumsum()
        for n, (first, end) in enumerate(zip([0, *ends], ends, strict=False)):
            promotions = list(_promotions(trainer, side, n))
            epochs, reasons = (" and ".join(x[at] for x in promotions) for at in (0, 1))
            format = table.precision.tiers[table.tiers[n]].name.lower()
            yield (
                side,
                n,
                end - first,
                *1 + np.searchsorted(up_to, [first, end - 1], "right"),
                format,
                epochs,
                reasons,
            )


def _promotions(trainer: "Trainer", side: str, n: int) -> Iterator[tuple[str, str]]:
    """Yield the epoch after which each promotion of a side's group `n` came, and the reason."""
    name, bits = f"{side}/{n:03d}", trainer.first_bits[side][n]
    budget, method = trainer.budget, trainer.settings.method
    if DEFINITIONS[method.name].grouped and budget.formats[0].bits < bits:
        if method.rule == "busiest":
            yield "0", f"{budget.ratings[side][n]:.0f} ratings to a row"
        else:
            yield "0", f"{budget.writes[side][n]:.0f} writes to a row in an epoch"
    for record in trainer.history:
        before, bits = bits, record.get(f"group_bits/{name}", bits)
        if before < bits or "switching/epoch" in record:
            ratio = record.get(f"group_ratio/{name}", record.get("switching/ratio"))
            why = (
                "chosen by the policy" if ratio is None else f"error {ratio:.3g} times its baseline"
            )
            if (noise := record.get(f"group_noise/{name}")) is not None:
                why = f"rounding noise {noise:.3g} times its steps"
            yield str(record["epoch"]), why


def read_groups(folder: Path) -> list[list[str]]:
    """Return the rows of `groups.csv`, header first, given a run's folder or a file in it."""
    path = (folder if folder.is_dir() else folder.parent) / GROUPS_FILE
    if not path.is_file():
        raise UserError(
            f"There is no {GROUPS_FILE} in {path.parent}. Name a finished run's folder."
        )
    return list(csv.reader(path.read_text(encoding="utf-8").splitlines()))


def group_of(groups: list[list[str]], side: str, count: int) -> list[str]:
    """Return the table's row for the group of a user or item that has `count` ratings.

    Ids with equal counts are always in one group, so the count identifies it. If no group covers
    the count, the row is blank but for the side.
    """
    own = (row for row in groups if row[0] == side and int(row[3]) <= count <= int(row[4]))
    return next(own, [side, *[""] * (len(HEADER) - 1)])


def draw_groups(epochs: list[dict[str, Any]]) -> str:
    """Return the heat map of a run's groups as SVG text."""
    from mf_triton.reports.figures import as_svg, heat_map

    return as_svg(heat_map(epochs, "Groups"))
