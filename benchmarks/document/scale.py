"""The sections on large data: streaming and several workers."""

import statistics

import numpy as np

from benchmarks.common import Result, spread
from benchmarks.document.markdown import megabytes, ranged, setting, table


def distributed(results: Result) -> str:
    speeds: dict[tuple[str, int, int], list[float]] = {}
    latest = {}
    for run in results["runs"]:
        latest[case := (run["mode"], run["workers"], round(run["syncs"]))] = run
        speeds.setdefault(case, []).extend(run["updates_per_second"])
    alone = speeds["none", 1, 0]
    rows = (
        [
            f"`{case[0]}`",
            *case[1:],
            ranged(spread([speed / 1e6 for speed in speeds[case]])),
            *(f"{of(speeds[case]) / of(alone):.2f}" for of in (statistics.median, max)),
            f"{run['rmse']:.4f}",
            *map(megabytes, ([run["bytes_per_sync"]], run["resident_bytes"], run["peak_bytes"])),
        ]
        for case, run in latest.items()
    )
    header = ["mode", "workers", "syncs an epoch", "million updates/s", "x one"]
    header += ["x one, best epochs", "test RMSE", "MB a sync", "MB held by each", "peak MB of each"]
    return f"{table(header, rows)}\n\n{setting(results)}"


def workers(results: Result) -> str:
    peaks = {x["mode"]: np.subtract(x["peak_bytes"], x["idle_bytes"]) for x in results["runs"]}
    rows = (
        [f"`{mode}`", megabytes(own), f"{own.max() / peaks['none'][0]:.1%}"]
        for mode, own in peaks.items()
    )
    header = ["mode", "peak MB of each, beyond idle", "the largest, of one process's"]
    return f"{table(header, rows)}\n\n{setting(results)}"


def streaming(results: Result) -> str:
    def beyond(run: Result) -> float:
        return run["peak_bytes"] - results["idle_bytes"] - run["factor_bytes"]

    rows = (
        [
            f"`{run['name']}`",
            f"{run['limit'] / 1e9:g} GB" if run["limit"] else "none",
            run["device"].get("sections", "in memory"),
            f"{run['peak_bytes'] / 1e9:.2f}",
            f"{beyond(run) / run['data']['train']:.1f}",
            f"{run['updates_per_second'] / 1e6:.1f}",
            f"{run['seconds']['total']:.0f}",
            f"{run['test_rmse']:#.4g}",
        ]
        for run in results["runs"]
    )
    header = ["shape", "limit", "sections", "peak GB", "bytes a training rating"]
    header += ["million updates/s", "seconds in all", "test RMSE"]
    idle = f"The idle process takes {megabytes([results['idle_bytes']])} MB."
    return f"{table(header, rows)}\n\n{idle} {setting(results)}"


def streamed_accuracy(results: Result) -> str:
    rows = (
        [run["data"], run["metric"], *(f"{run[key]:.4f}" for key in ("in_memory", "streamed"))]
        + [f"{run['streamed'] / run['in_memory'] - 1:+.2%}"]
        for run in results["runs"]
    )
    return table(["data", "test", "in memory", "streamed", "difference"], rows)
