"""The score against the numeric settings that a sweep varied."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from mf_triton.reports.differences import ranked
from mf_triton.reports.figures import Series, add_legend, deviation, looks_of, new_axes, styled
from mf_triton.reports.grouping import Groups, Score, is_tuned, method_of, swept_numbers
from mf_triton.runs import short_name

MOST_MAPS = 6
WIDE = 5  # Positive values that span this ratio are drawn on a logarithmic axis.
MOST_TICKS, MOST_WRITTEN = 7, 42  # values on an axis; cells of a map that have their scores


def draw_settings(groups: Groups, score: Score) -> Iterator[tuple[str, Figure]]:
    """Yield a plot for each swept number and, for two, a map. Each has its file name's suffix."""
    keys, tuned = swept_numbers(groups), is_tuned(groups)
    for key in keys:
        lines = _split(groups, keys if tuned else [key])
        yield "-by-" + re.sub(r"[\W_]+", "-", key), _against(lines, key, score, joined=not tuned)
    if len(keys) == 2:
        for n, (label, own) in enumerate([*_split(groups, keys).items()][:MOST_MAPS]):
            yield f"-map-{n}", (_trials if tuned else _grid)(own, keys, score, label)


def _split(groups: Groups, keys: list[str]) -> dict[str, Groups]:
    """Return the groups that differ only in these keys, under a label of their other settings."""
    found = defaultdict[str, Groups](dict)
    for label, runs in groups.items():
        others = {key: value for key, value in runs[0]["parts"].items() if key not in keys}
        found[short_name(others)][label] = runs
    return found


def _points(groups: Groups, keys: list[str], score: Score) -> Any:
    """Return a row for each key's values, then the mean scores and their deviations, in order."""
    scores = (np.array([*map(score.final, runs)]) for runs in groups.values())
    settings = ([runs[0]["parts"][key] for key in keys] for runs in groups.values())
    rows = ([*own, x.mean(), deviation(x)] for own, x in zip(settings, scores, strict=True))
    return np.array(sorted(rows)).T


def _scale(axis: Any, values: Any) -> None:
    """Choose an axis's scale, and mark the values themselves if they are few."""
    if values.min() > 0 and values.max() >= WIDE * values.min():
        axis.axes.set(**{f"{axis.axis_name}scale": "log"})
        axis.set_major_locator(
            LogLocator(subs=(1, 2, 5) if values.max() < 100 * values.min() else (1,))
        )
        axis.set_minor_formatter(NullFormatter())
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:.4g}"))
    if len(distinct := np.unique(values)) <= MOST_TICKS and all(
        float(f"{x:.4g}") == x for x in distinct
    ):
        axis.set_ticks(distinct)


@styled
def _against(lines: dict[str, Groups], key: str, score: Score, *, joined: bool) -> Figure:
    figure, axes = new_axes(f"{score.name} against {key}", key, score.name, labels=lines)
    series, drawn = [], []
    for label, own in lines.items():
        values, *scores = _points(own, [key], score)
        series.append(Series(label, method_of(next(iter(own.values()))[0]), values, scores))
    for each, look in looks_of(series):
        look["ls"] = look["ls"] if joined else ""
        drawn.append(axes.errorbar(each.x, *each.y, **look, elinewidth=0.5))
    _scale(axes.xaxis, np.concatenate([each.x for each in series]))
    if len(series) > 1:
        add_legend(figure, drawn, [*lines])
    return figure


def _colours(scores: Any, score: Score) -> dict[str, Any]:
    """Return a scale on which better is brighter. The worst quarter would crowd the rest."""
    worst = np.quantile(scores, 0.75 if score.sign > 0 else 0.25, method="nearest")
    bound = {"vmax" if score.sign > 0 else "vmin": worst} if len(np.unique(scores)) > 8 else {}
    return {"cmap": "viridis_r" if score.sign > 0 else "viridis", **bound}


def _add_scale(figure: Figure, drawn: Any, score: Score) -> None:
    values, (low, high) = drawn.get_array(), drawn.get_clim()
    beyond = "max" if values.max() > high else "min" if values.min() < low else "neither"
    figure.colorbar(drawn, label=score.name, extend=beyond)


@styled
def _grid(groups: Groups, keys: list[str], score: Score, label: str) -> Figure:
    """Plot a heat map, in which a run that failed leaves its cell blank and the best is bold."""
    figure, axes = new_axes(": ".join(filter(None, [score.name, label])), keys[0], keys[1])
    *settings, scores, _ = _points(groups, keys, score)
    (across, columns), (up, rows) = (np.unique(x, return_inverse=True) for x in settings)
    cells = np.full((len(up), len(across)), np.nan)
    cells[rows, columns] = scores
    image = axes.imshow(cells, aspect="auto", origin="lower", **_colours(scores, score))
    axes.set_xticks(range(len(across)), [f"{x:.4g}" for x in across])
    axes.set_yticks(range(len(up)), [f"{x:.4g}" for x in up])
    axes.grid(False)
    for at, value in enumerate(scores if cells.size <= MOST_WRITTEN else ()):
        style = {"weight": "bold" if at == (score.sign * scores).argmin() else "normal"}
        style["color"] = "black" if image.to_rgba(value)[1] > 0.6 else "white"
        axes.text(
            columns[at], rows[at], f"{value:.4f}", ha="center", va="center", size=5.5, **style
        )
    _add_scale(figure, image, score)
    return figure


@styled
def _trials(groups: Groups, keys: list[str], score: Score, label: str) -> Figure:
    """Plot each trial at its two settings, coloured by its score, with a ring around the best."""
    figure, axes = new_axes(
        ": ".join(filter(None, [f"{score.name} of each trial", label])), keys[0], keys[1]
    )
    across, up, scores, _ = _points(groups, keys, score)
    _add_scale(figure, axes.scatter(across, up, 22, scores, **_colours(scores, score)), score)
    best = groups[ranked(groups, score)[0]][0]["parts"]
    axes.plot(best[keys[0]], best[keys[1]], "o", markersize=9, mfc="none", color="black")
    _scale(axes.xaxis, across)
    _scale(axes.yaxis, up)
    return figure
