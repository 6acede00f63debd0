"""Charts as SVG text, so that a page needs no scripts and a run no plotting library."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from html import escape
from typing import Any

COLOURS = (
    "#0072b2",
    "#d55e00",
    "#009e73",
    "#cc79a7",
    "#e69f00",
    "#56b4e9",
    "#6a3d9a",
    "#444444",
    "#8c564b",
    "#999933",
)
DASHES = ("none", "6 3", "2 3")
PLOT_WIDTH, PLOT_HEIGHT, MARGIN, TOP, ROW = 460, 280, 64, 40, 18
CHARACTER = 6.8  # about how wide one is
HOTTEST_RATIO = 16

Series = dict[str, list[tuple[float, float]]]


def _tag(name: str, content: str = "", **attributes: Any) -> str:
    """An element. Its attributes are escaped here, and its content must be markup already."""
    values = {
        key.replace("_", "-"): f"{v:.1f}" if isinstance(v, float) else str(v)
        for key, v in attributes.items()
    }
    pairs = "".join(f' {key}="{escape(value)}"' for key, value in values.items())
    return f"<{name}{pairs}>{content}</{name}>"


def _text(x: float, y: float, text: object, anchor: str = "start", **attributes: Any) -> str:
    return _tag("text", escape(str(text)), x=x, y=y, text_anchor=anchor, **attributes)


def _svg(title: str, width: float, height: float, parts: Sequence[str]) -> str:
    opening = _tag("rect", width="100%", height="100%", fill="white") + _text(
        12, 22, title, font_size=14, font_weight="bold"
    )
    size = {
        "width": round(width),
        "height": round(height),
        "viewBox": f"0 0 {round(width)} {round(height)}",
    }
    style = {
        "font_family": "sans-serif",
        "font_size": 12,
        "fill": "#222",
        "role": "img",
        "aria_label": title,
    }
    return _tag(
        "svg", "\n".join([opening, *parts]), xmlns="http://www.w3.org/2000/svg", **size, **style
    )


@dataclass
class _Axis:
    """Maps values to pixels from `start` to `end`, over a range that ends on round numbers."""

    low: float
    high: float
    start: float
    end: float

    def __post_init__(self) -> None:
        rough = (self.high - self.low or abs(self.high) or 1) / 6
        power = 10 ** math.floor(math.log10(rough))
        step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
        first = math.floor(self.low / step)
        self.ticks = [
            index * step for index in range(first, max(math.ceil(self.high / step), first + 1) + 1)
        ]

    def __call__(self, value: float) -> float:
        return self.start + (self.end - self.start) * (value - self.ticks[0]) / (
            self.ticks[-1] - self.ticks[0]
        )


def _x_axis(x: _Axis, bottom: float, label: str) -> Iterator[str]:
    for tick in x.ticks:
        yield _tag("line", x1=x(tick), x2=x(tick), y1=TOP, y2=bottom, stroke="#e4e4e4")
        yield _text(x(tick), bottom + 16, f"{tick:.6g}", "middle")
    yield _text((x.start + x.end) / 2, bottom + 34, label, "middle")


def _width_of(labels: Sequence[str]) -> float:
    return CHARACTER * max(map(len, labels), default=0)


def line_chart(title: str, x_label: str, y_label: str, series: Series) -> str:
    """A line for each series, or a dot for one with a single point."""
    xs, ys = zip(*(point for points in series.values() for point in points), strict=True)
    right, bottom = MARGIN + PLOT_WIDTH, TOP + PLOT_HEIGHT
    x, y = _Axis(min(0, *xs), max(xs), MARGIN, right), _Axis(min(ys), max(ys), bottom, TOP)
    parts = [
        *_x_axis(x, bottom, x_label),
        _text(-(TOP + bottom) / 2, 14, y_label, "middle", transform="rotate(-90)"),
    ]
    for tick in y.ticks:
        parts.append(_tag("line", x1=MARGIN, x2=right, y1=y(tick), y2=y(tick), stroke="#e4e4e4"))
        parts.append(_text(MARGIN - 6, y(tick) + 4, f"{tick:.6g}", "end"))
    for index, (name, points) in enumerate(series.items()):
        colour, dash = COLOURS[index % len(COLOURS)], DASHES[index // len(COLOURS) % len(DASHES)]
        level, hint = TOP + 6 + ROW * index, _tag("title", escape(name))
        key = [(right + 14.0, level), (right + 38.0, level)][: len(points)]
        for pixels in ([(x(a), y(b)) for a, b in points], key):
            if len(pixels) == 1:
                fill = colour if dash == "none" else "none"
                parts.append(
                    _tag(
                        "circle",
                        hint,
                        cx=pixels[0][0],
                        cy=pixels[0][1],
                        r=5,
                        fill=fill,
                        stroke=colour,
                        opacity=0.8,
                    )
                )
            else:
                path = " ".join(f"{a:.1f},{b:.1f}" for a, b in pixels)
                parts.append(
                    _tag(
                        "polyline",
                        hint,
                        points=path,
                        fill="none",
                        stroke=colour,
                        stroke_width=1.8,
                        stroke_dasharray=dash,
                    )
                )
        parts.append(_text(right + 44, level + 4, name))
    return _svg(
        title,
        right + 56 + _width_of(list(series)),
        max(bottom + 44, TOP + ROW * len(series) + 10),
        parts,
    )


def bar_chart(title: str, x_label: str, bars: dict[str, dict[str, float]]) -> str:
    """A bar for each name, stacked from its parts and coloured by their kinds."""
    kinds = list({kind: None for bar in bars.values() for kind in bar})
    left, bottom = 24 + _width_of(list(bars)), TOP + (ROW + 4) * len(bars)
    x = _Axis(0, max(sum(bar.values()) for bar in bars.values()), left, left + PLOT_WIDTH)
    parts = list(_x_axis(x, bottom, x_label))
    for row, (name, bar) in enumerate(bars.items()):
        level, reached = TOP + 2 + (ROW + 4) * row, 0.0
        parts.append(_text(left - 8, level + 13, name, "end"))
        for kind, size in bar.items():
            colour, hint = (
                COLOURS[kinds.index(kind) % len(COLOURS)],
                _tag("title", escape(f"{kind}: {size:.3g}")),
            )
            parts.append(
                _tag(
                    "rect",
                    hint,
                    x=x(reached),
                    y=level,
                    width=x(size) - x(0),
                    height=ROW,
                    fill=colour,
                )
            )
            reached += size
        parts.append(_text(x(reached) + 4, level + 13, f"{reached:.3g}"))
    for index, kind in enumerate(kinds):
        parts.append(
            _tag(
                "rect",
                x=x.end + 40,
                y=TOP + ROW * index,
                width=12,
                height=12,
                fill=COLOURS[index % len(COLOURS)],
            )
        )
        parts.append(_text(x.end + 58, TOP + ROW * index + 11, kind))
    return _svg(
        title, x.end + 70 + _width_of(kinds), max(bottom + 44, TOP + ROW * len(kinds) + 10), parts
    )


def heat_map(
    epochs: list[dict[str, Any]], title: str = "Group errors and promotions"
) -> str | None:
    """Each group's tier and measure at each check, or None if the run made no checks."""
    checks = [record for record in epochs if "group_bits/user/000" in record]
    if not checks:
        return None
    width, parts = 300, []
    for left, side in ((MARGIN, "user"), (2 * MARGIN + width, "item")):
        groups = [
            key.removeprefix("group_bits/")
            for key in checks[0]
            if key.startswith(f"group_bits/{side}/")
        ]
        w, h, bottom = width / len(checks), PLOT_HEIGHT / len(groups), TOP + PLOT_HEIGHT
        for column, record in enumerate(checks):
            for row, group in enumerate(groups):
                bits, x, y = (
                    record[f"group_bits/{group}"],
                    left + column * w,
                    bottom - (row + 1) * h,
                )
                ratio, noise = (record.get(f"group_{name}/{group}") for name in ("ratio", "noise"))
                fill = _heat(ratio, bits) if noise is None else _noise(noise)
                parts.append(_tag("rect", x=x, y=y, width=w + 0.4, height=h + 0.4, fill=fill))
                if (bits == 32 and ratio is not None) or (bits == 16 and noise is not None):
                    parts.append(
                        _tag("rect", x=x + w / 3, y=y, width=w / 3, height=h, fill="black")
                    )
            if column % math.ceil(len(checks) / 10) == 0:
                parts.append(
                    _text(left + (column + 0.5) * w, bottom + 16, record["epoch"], "middle")
                )
        parts.append(_text(left + width / 2, bottom + 34, "epoch of the check", "middle"))
        parts += [
            _text(left - 6, bottom, 0, "end"),
            _text(left - 6, TOP + 10, len(groups) - 1, "end"),
        ]
        label = f"{side} groups, from least to most rated"
        parts.append(
            _text(-(TOP + bottom) / 2, left - 26, label, "middle", transform="rotate(-90)")
        )
    keys = {}
    if any(key.startswith("group_noise/") for record in checks for key in record):
        keys = {f"int8, noise {noise:g}": _noise(noise) for noise in (0, 0.5, 1)}
    keys |= {f"16 bits, {x}x its baseline": _heat(x, 16) for x in (1, 2, 4, 8, HOTTEST_RATIO)}
    keys |= {"fp32": _heat(None, 32), "promoted here": "black", "no sample": _heat(None, 16)}
    left = 2 * (MARGIN + width) + 20
    for index, (label, colour) in enumerate(keys.items()):
        parts.append(
            _tag(
                "rect", x=left, y=TOP + ROW * index, width=12, height=12, fill=colour, stroke="#999"
            )
        )
        parts.append(_text(left + 18, TOP + ROW * index + 11, label))
    return _svg(title, left + 190, TOP + PLOT_HEIGHT + 44, parts)


def _heat(ratio: float | None, bits: int) -> str:
    if ratio is None:
        return "#9ecae1" if bits == 32 else "#d9d9d9"
    return _blend((255, 247, 220), (200, 40, 10), math.log(ratio, HOTTEST_RATIO))


def _noise(noise: float) -> str:
    return _blend((199, 233, 192), (0, 109, 44), noise)


def _blend(cold: tuple[int, ...], hot: tuple[int, ...], share: float) -> str:
    share = min(max(share, 0), 1)
    return "#" + "".join(
        f"{round(a + (b - a) * share):02x}" for a, b in zip(cold, hot, strict=True)
    )
