"""Figures that stay legible at the width of a paper's column, and in grey."""

import io
import textwrap
from collections import Counter
from collections.abc import Callable, Iterable
from functools import wraps
from itertools import count, cycle
from typing import Any, NamedTuple, ParamSpec, TypeVar

import matplotlib
import numpy as np
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LogNorm, Normalize
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from mf_triton.runs import COLOURS, nth_colour

# In inches: the width of a paper's column, the height of a plot, and that of a line of text.
WIDTH, HEIGHT, LINE = 3.4, 2.4, 0.14
MARKERS, DASHES = "oPsv^D<X>phd", ("-", "--", "-.", ":")
FILLS: tuple[dict[str, str], ...] = (
    {},
    {"mfc": "white"},
    {"fillstyle": "left", "mfcalt": "white"},
    {"fillstyle": "bottom", "mfcalt": "white"},
)
HATCHES = ("", "////", "....", "xxxx", "\\\\\\\\")
HOTTEST_RATIO = 16
STYLE: Any = {
    "font.size": 7.5,
    "axes.titlesize": 8,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "figure.constrained_layout.use": True,
    "legend.frameon": False,
    "lines.linewidth": 1,
    "lines.markersize": 4,
    "hatch.linewidth": 0.4,
    "pdf.fonttype": 42,
    "svg.fonttype": "none",
    "svg.hashsalt": "mf_triton",
    "text.parse_math": False,  # Labels come from users, so a $ must not start a formula.
}
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class Series(NamedTuple):
    """The repeats of one experiment. x and y are arrays of (repeats,) or (repeats, points)."""

    label: str
    method: str
    x: Any
    y: Any


def styled(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Decorate a function so that it runs with matplotlib's settings taken from `STYLE`."""

    @wraps(function)
    def in_style(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        with matplotlib.rc_context(STYLE):
            return function(*arguments, **options)

    return in_style


@styled
def as_svg(figure: Figure) -> str:
    """Return the figure as an `<svg>` element that a page can embed, and freeze its layout."""
    figure.savefig(
        text := io.StringIO(),
        format="svg",
        metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")),
    )
    figure.set_layout_engine("none")  # Laying it out takes half the time, and once is enough.
    return "<svg" + text.getvalue().partition("<svg")[2]


@styled
def as_pdf(figure: Figure) -> bytes:
    figure.savefig(data := io.BytesIO(), format="pdf", metadata={"CreationDate": None})
    return data.getvalue()


def looks_of(series: Iterable[Series]) -> Iterable[tuple[Series, dict[str, Any]]]:
    """Yield each series with the matplotlib options for its colour, marker and line style.

    A method always has the same marker, and its first series has its colour. Its later ones each
    have a colour that no other series has and, for print, other dashes and another fill.
    """
    series, seen = [*series], Counter[str]()
    taken = {COLOURS.get(each.method) for each in series}
    spare = (colour for colour in map(nth_colour, count()) if colour not in taken)
    for each in series:
        n, again = [*COLOURS, each.method].index(each.method), seen[each.method]
        seen[each.method] += 1
        colour = next(spare) if again or each.method not in COLOURS else COLOURS[each.method]
        look = {"color": colour, "marker": MARKERS[n], "ls": DASHES[again % len(DASHES)]}
        yield each, look | FILLS[again % len(FILLS)]


def new_axes(
    title: str, x_label: str, y_label: str = "", height: float = HEIGHT, labels: Iterable[str] = ()
) -> tuple[Figure, Any]:
    """Return a new figure and its axes, a paper's column wide unless long `labels` need more."""
    longest = max(map(len, labels), default=0)
    figure = Figure((max(WIDTH, 2 + 0.06 * longest), height))
    figure.suptitle(title, x=0.02, ha="left", fontsize=8)
    axes = figure.add_subplot(xlabel=x_label, ylabel=y_label, axisbelow=True)
    axes.grid(color="0.9", linewidth=0.5)
    return figure, axes


def add_legend(figure: Figure, handles: list[Any], labels: list[str]) -> None:
    """Add a legend below the plot, and make the figure taller to hold it."""
    columns = int(np.clip(figure.get_figwidth() / (0.5 + 0.06 * max(map(len, labels))), 1, 4))
    figure.set_figheight(figure.get_figheight() + LINE * -(-len(labels) // columns))
    figure.legend(handles, labels, loc="outside lower center", ncols=columns, columnspacing=1)


def deviation(values: Any) -> Any:
    """Return an array's sample standard deviation over repeats (axis 0), or 0 for one repeat."""
    return np.std(values, axis=0, ddof=min(1, len(values) - 1))


@styled
def curves(
    title: str,
    x_label: str,
    y_label: str,
    series: list[Series],
    level: tuple[str, float] | None = None,
    sign: int = 1,
) -> Figure:
    """Plot each series' mean curve in a band of one standard deviation.

    The y axis is fitted to the second half of the curves and to each one's best point, which is its
    lowest if `sign` is 1 and its highest if -1. `level` is the label and the value of a horizontal
    reference line.
    """
    figure, axes = new_axes(title, x_label, y_label, labels=(x.label for x in series))
    lines, late = [], []
    for n, (each, look) in enumerate(looks_of(series)):
        x, y, spread = each.x.mean(axis=0), each.y.mean(axis=0), deviation(each.y)
        every = max(1, len(x) // 5)
        lines += axes.plot(x, y, **look, markevery=(n * every // len(series) % every, every))
        axes.fill_between(x, y - spread, y + spread, color=look["color"], alpha=0.12, linewidth=0)
        late += [*(y - spread)[len(y) // 2 :], *(y + spread)[len(y) // 2 :]]
        late.append(y[(sign * y).argmin()])
    labels = [each.label for each in series]
    if level:
        lines.append(axes.axhline(level[1], color="0.5", linestyle=":"))
        labels, late = [*labels, level[0]], [*late, level[1]]
    margin = 0.15 * np.ptp(late) or 0.01
    low, high = min(late) - margin, max(late) + margin
    axes.set(ylim=(low, high), xlim=(0, None))
    if any(not low <= y <= high for each in series for y in each.y.mean(axis=0)):
        axes.set_title("Early epochs lie beyond the axis.", fontsize=6.5, color="0.35")
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=x_label == "epochs", steps=[1, 2, 5, 10]))
    add_legend(figure, lines, labels)
    return figure


@styled
def differences(title: str, x_label: str, series: list[Series]) -> Figure:
    """Plot a row for each series, with a tick for each repeat's x and a marker at their mean.

    Here a series' y is the half-width of the error bar around that mean, or None for no bar.
    """
    figure, axes = new_axes(
        title, x_label, "", 0.8 + 1.5 * LINE * len(series), (x.label for x in series)
    )
    axes.axvline(0, color="0.4", linewidth=0.6)
    for row, (each, look) in enumerate(looks_of(series)):
        axes.plot(each.x, np.full(len(each.x), row + 0.3), "|", color="0.5", markersize=3)
        axes.errorbar(each.x.mean(), row, xerr=each.y, **look | {"ls": ""}, capsize=2)
    axes.set_yticks(range(len(series)), [each.label for each in series])
    axes.set_ylim(len(series) - 0.4, -0.6)
    axes.xaxis.set_major_locator(MaxNLocator(4))
    return figure


@styled
def scatter(title: str, x_label: str, y_label: str, series: list[Series]) -> Figure:
    """Plot each series' mean point, with error bars of one standard deviation.

    The labels stand in a column beside the plot, so that none hides another.
    """
    height = max(HEIGHT, 0.9 + LINE * len(series))
    figure, axes = new_axes(title, x_label, y_label, height, (x.label for x in series))
    looks = sorted(looks_of(series), key=lambda pair: pair[0].y.mean())
    for n, (each, look) in enumerate(looks):
        point = each.x.mean(), each.y.mean()
        bars = deviation(each.y), deviation(each.x)
        axes.errorbar(*point, *bars, **look | {"ls": ""}, elinewidth=0.5, alpha=0.8)
        line = {
            "arrowstyle": "-",
            "color": look["color"],
            "lw": 0.4,
            "alpha": 0.6,
            "relpos": (0, 0.5),
        }
        place = 1.08, (n + 0.5) / len(looks)
        axes.annotate(
            each.label, point, place, textcoords="axes fraction", va="center", arrowprops=line
        )
    return figure


@styled
def bars(title: str, x_label: str, stacks: dict[str, dict[str, float]]) -> Figure:
    """Plot a horizontal stacked bar for each entry of `stacks`, which gives its segments' sizes."""
    kinds = list({kind: None for stack in stacks.values() for kind in stack})
    figure, axes = new_axes(title, x_label, "", 1 + 1.3 * LINE * len(stacks), stacks)
    reached, drawn, fills = np.zeros(len(stacks)), [], matplotlib.colormaps["Set3"].colors  # type: ignore[attr-defined]
    for kind, colour, hatch in zip(kinds, cycle(fills), cycle(HATCHES)):
        sizes = np.array([stack.get(kind, 0) for stack in stacks.values()])
        drawn.append(
            axes.barh(
                range(len(stacks)), sizes, left=reached, color=colour, hatch=hatch, ec="0.2", lw=0.3
            )
        )
        reached = reached + sizes
    axes.bar_label(drawn[-1], [f"{total:.3g}" for total in reached], padding=2)
    axes.set_yticks(range(len(stacks)), list(stacks))
    axes.set(ylim=(len(stacks) - 0.5, -0.5), xlim=(0, 1.15 * reached.max()))
    if kinds[1:]:
        add_legend(figure, drawn, kinds)
    return figure


@styled
def heat_map(epochs: list[dict[str, Any]], title: str) -> Figure:
    """Plot the user and item groups against the epochs at which the policy checked them.

    A cell's colour shows the group's error ratio (16 bits) or rounding noise (int8), or its
    precision where neither was measured. Arrows mark promotions.
    """
    checks = [record for record in epochs if "group_bits/user/000" in record]
    scales = {
        "ratio": (ScalarMappable(LogNorm(1, HOTTEST_RATIO), "YlOrRd"), "16 bits: error / baseline"),
        "noise": (ScalarMappable(Normalize(-0.3, 1), "Greens"), "int8: rounding noise"),
    }
    tiers = {8: "0.97", 16: "0.85", 32: "#6baed6"}
    figure, used = Figure((WIDTH, HEIGHT + 0.5)), set()
    figure.set_layout_engine("none")
    figure.suptitle(textwrap.fill(title, 48), x=0.02, ha="left", fontsize=8)
    for left, side in ((0.14, "user"), (0.64, "item")):
        names = [
            key.partition("/")[2] for key in checks[0] if key.startswith(f"group_bits/{side}/")
        ]

        def grid(measure: str, names: list[str] = names) -> Any:
            """Return a (groups, checks) array of one measure, with NaN where it is missing."""
            return np.array(
                [[x.get(f"group_{measure}/{n}", np.nan) for x in checks] for n in names]
            )

        bits = grid("bits")
        image = matplotlib.colors.to_rgba_array([tiers[x] for x in bits.flat]).reshape(
            *bits.shape, 4
        )
        promoted = np.diff(bits, prepend=bits[:, :1]) > 0
        for measure, (scale, _) in scales.items():
            if (known := ~np.isnan(values := grid(measure))).any():
                image[known] = scale.to_rgba(values[known])
                promoted |= known & (bits > (8 if measure == "noise" else 16))
                used.add(measure)
        axes = figure.add_axes(
            (left, 0.38, 0.34, 0.5), xlabel="epoch", ylabel=f"{side} groups, by ratings"
        )
        axes.imshow(image, aspect="auto", origin="lower", interpolation="none")
        axes.plot(*np.nonzero(promoted)[::-1], "k>", markersize=2)
        shown = range(0, len(checks), -(-len(checks) // 4))
        axes.set_xticks(shown, [checks[at]["epoch"] for at in shown])
        axes.yaxis.set_major_locator(MaxNLocator(3, integer=True))
    for left, measure in zip((0.08, 0.58), sorted(used), strict=False):
        scale, label = scales[measure]
        ticks = [0, 0.5, 1] if measure == "noise" else [1, 4, HOTTEST_RATIO]
        bar = figure.colorbar(
            scale,
            figure.add_axes((left, 0.2, 0.34, 0.02)),
            orientation="horizontal",
            label=label,
            ticks=ticks,
            format="%g",
        )
        bar.minorticks_off()
    keys = {
        "fp32": Patch(color=tiers[32]),
        "not measured": Patch(color=tiers[16]),
        "promoted": axes.lines[0],
    }
    figure.legend(keys.values(), keys, loc="lower center", ncols=3, borderaxespad=0)
    return figure
