"""The sections on making and serving lists."""

import statistics

from benchmarks.common import Result
from benchmarks.document.markdown import ranged, ratios, setting, table


def serving(results: Result) -> str:
    calls = {
        "plain": "`recommend`, for one user",
        "implicit": "`implicit`'s, from the same rows",
        "history": "With a `history` of 3 clicks",
        "exclude": "With 100 items in `exclude`",
        "candidates": "With 100 `candidates`",
        "similar": "`similar_items`, with 100 in `exclude`",
        "predict": "`predict`, one pair",
        "served": "The logged model's part of a plain request",
        "served live": "The same, with the history and `exclude`",
    }
    everyone = {"product": "The matrix product alone", "lists": "`recommend()`"}

    def compared(title: str, cases: dict[str, str], unit: float) -> str:
        first, rows = next(iter(cases)), [[name] for name in cases.values()]
        for seconds in (results["ranking"], results["next"]):
            for row, case in zip(rows, cases, strict=True):
                row.append(f"{unit * statistics.median(seconds[case]):.2f}")
                row.append("" if case == first else ratios(seconds[case], seconds[first]))
        return table([title, "`ranking`", "times the first", "`next`", "times the first"], rows)

    title = f"seconds for all {results['users']:,} users"
    tables = compared("milliseconds for one call", calls, 1e3), compared(title, everyone, 1)
    return "\n\n".join([*tables, setting(results)])


def index(results: Result) -> str:
    rows = (
        [
            f"HNSW, `efSearch` {x['width']}" if x["width"] else "exact",
            f"{x['recall']:.3f}",
            f"{1e3 * x['seconds']:.2f}",
        ]
        for x in results["searches"]
    )
    header = [f"{results['items']:,} items", "share of the true top 10", "milliseconds a search"]
    return f"{table(header, rows)}\n\nFaiss {results['versions']['faiss-cpu']}. {setting(results)}"


def click(results: Result) -> str:
    return (
        "In a `train=ranking` model of Gowalla's check-ins, a click on a random item keeps "
        f"{results['kept']:.0%} of a user's top 10."
    )


def recommend(results: Result) -> str:
    rows = (
        [name, f"{results[key]['seconds']:.1f}", f"{results[key]['peak_bytes'] / 1e9:.2f}"]
        for name, key in (("mf_triton", "ours"), ("implicit", "implicit"))
    )
    return (
        f"{table(['', 'seconds', 'peak GB'], rows)}\n\n"
        f"{results['same_entries']:.2%} of the two libraries' entries are the same. "
        f"`mf-triton recommend` for one user takes {ranged(results['one_user'])} seconds. "
        f"{setting(results)}"
    )


def nightly(results: Result) -> str:
    rows = (
        [
            f"`{x['recipe']}`",
            f"{x['updated']:.4f} ({x['updated'] / x['retrained'] - 1:+.1%})",
            f"{x['retrained']:.4f}",
            *(f"{x[f'{key}_seconds']:.2f}" for key in ("fit", "update", "share", "one")),
        ]
        for x in results["runs"]
    )
    header = ["recipe", "NDCG, updated", "NDCG, retrained", "CPU seconds: a fit", "a day's update"]
    return f"{table([*header, '1% of the log', 'one event'], rows)}\n\n{setting(results)}"
