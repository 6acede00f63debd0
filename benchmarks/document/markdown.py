"""What the sections share: tables, ranges, and where a figure was measured."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from benchmarks.common import Result, spread

DOCS = Path(__file__).parents[2] / "docs"
TITLES = {
    "synthetic_ml10m": "MovieLens 10M shape (synthetic)",
    "synthetic_netflix": "Netflix shape (synthetic)",
    "jester": "Jester",
}


def table(header: Iterable[str], rows: Iterable[Iterable[Any]]) -> str:
    names = list(header)
    lines = (names, ["---"] * len(names), *rows)
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def ranged(figures: dict[str, float], digits: int = 1) -> str:
    median, low, high = (f"{figures[key]:.{digits}f}" for key in ("median", "low", "high"))
    return median if low == high else f"{median} ({low}–{high})"


def ratios(own: list[float], others: list[float]) -> str:
    """The ratios within each round, or nothing if there are no others."""
    return ranged(spread([a / b for a, b in zip(own, others, strict=True)]), 2) if others else ""


def megabytes(sizes: Iterable[float]) -> str:
    return ", ".join(f"{size / 1e6:,.0f}" for size in sizes)


def setting(results: Result) -> str:
    machine, versions = results["machine"], results["versions"]
    named = ", ".join(f"{name} {versions[name]}" for name in ("torch", "triton", "numba"))
    return f"Measured on {results['date']}: {machine['cpu']}, {machine['cores']} cores; {named}."
