"""The sections on training speed on the CPU."""

import math
import statistics
from typing import Any

from benchmarks.common import Result, spread
from benchmarks.document.markdown import DOCS, TITLES, megabytes, ranged, ratios, setting, table
from mf_triton.reports.figures import as_svg, bars


class CpuTrials:
    def __init__(self, results: Result) -> None:
        self.trials = results["trials"]
        self.threads = max(trial["threads"] for trial in self.trials)
        self.k = max(trial["k"] for trial in self.trials)

    def each(self, key: str, **where: Any) -> list[Any]:
        return list(dict.fromkeys(trial[key] for trial in self.of(k=None, **where)))

    def of(self, **where: Any) -> list[Result]:
        wanted = {"threads": self.threads, "k": self.k} | where
        return [
            t for t in self.trials if all(v is None or t[key] == v for key, v in wanted.items())
        ]

    def speed(self, **where: Any) -> dict[str, float]:
        """Million updates a second, over all the epochs of all the rounds."""
        return spread(
            [t["ratings"] / s / 1e6 for t in self.of(**where) for s in t["epoch_seconds"]]
        )

    def seconds_to(self, target: float, **where: Any) -> str:
        """The median over the rounds, of which one that fell short counts as endless."""
        reached = [
            next((at for at, rmse in t["curve"] if rmse <= target), math.inf)
            for t in self.of(**where)
        ]
        return (
            f"{median:.2f}" if (median := statistics.median(reached)) < math.inf else "not reached"
        )

    def section(self, data: str) -> str:
        ks, rows = self.each("k", data=data), []
        peer = self.of(data=data, contender="libmf")
        target = statistics.median(min(rmse for _, rmse in t["curve"]) for t in peer) if peer else 0
        for contender in self.each("contender", data=data):
            where = {"data": data, "contender": contender}
            last, speed = self.of(**where)[-1], self.speed(**where)["median"]
            ratio = (
                f"{speed / self.speed(data=data, contender='libmf')['median']:.2f}" if peer else ""
            )
            rows.append([contender, *(ranged(self.speed(k=k, **where)) for k in ks), ratio])
            rows[-1] += [f"{last['rmse']:.4f}", self.seconds_to(target, **where)]
            rows[-1] += [megabytes([last["factor_bytes"]])]
        header = ["", *(f"k = {k}" for k in ks), "x LIBMF", "test RMSE", f"seconds to {target:.4f}"]
        return f"### {TITLES[data]}\n\n{table([*header, 'factor MB'], rows)}"

    def statistics_cost(self, data: str) -> str:
        shares = []
        for trial in self.of(data=data, contender="mascot"):
            seconds = trial["epoch_seconds"]
            checks = (at for at, sampled in enumerate(trial["sampled"]) if sampled)
            extra = sum(seconds[at] - (seconds[at - 1] + seconds[at + 1]) / 2 for at in checks)
            shares.append(100 * (extra + trial["policy_seconds"]) / sum(seconds))
        return (
            f"MASCOT's statistics and promotions take {ranged(spread(shares))}% of its update time "
            f"in the {TITLES[data]}."
        )


def cpu(results: Result) -> str:
    trials = CpuTrials(results)
    data = trials.each("data")
    speeds = {
        c: trials.speed(data=data[0], contender=c)["median"]
        for c in trials.each("contender", data=data[0])
    }
    stacks = {
        name: {"peer" if name in ("libmf", "cornac", "surprise") else "mf_triton": speeds[name]}
        for name in sorted(speeds, key=lambda name: -speeds[name])
    }
    title = f"{TITLES[data[0]]}, k = {trials.k}, {trials.threads} threads"
    (DOCS / "cpu-speed.svg").write_text(as_svg(bars(title, "million updates a second", stacks)))
    parts = [setting(results), "![Updates a second on the CPU](cpu-speed.svg)"]
    return "\n\n".join([*parts, *map(trials.section, data), trials.statistics_cost(data[0])])


def costs(results: Result) -> str:
    seconds = {case["case"]: case["epoch_seconds"] for case in results["cases"]}

    def speed(case: str) -> str:
        return ranged(spread([results["ratings"] / s / 1e6 for s in seconds[case]]))

    def ratio(slower: str, faster: str) -> str:
        return ratios(seconds[slower], seconds[faster])

    steps = {
        "A step's vector instructions alone, in L1": ", bare",
        "The kernel, with all rows in L2": ", in L2",
        "The kernel": "",
    }
    rows = ("fp32", "fp16", "fp16_sr")
    speeds = ([name, *(speed(row + case) for row in rows)] for name, case in steps.items())
    compared = [
        [f"Speed of {results['threads']} threads over one", ratio("fp32, one thread", "fp32")],
        ["Time of `fp16_sr` over `fp16`", ratio("fp16_sr", "fp16")],
        ["The same, of their vector instructions alone", ratio("fp16_sr, bare", "fp16, bare")],
        [
            "Time with the rarer half of the groups promoted, over `fp16`",
            ratio("mixed, rare", "fp16"),
        ],
        ["The same, with the more popular half", ratio("mixed, popular", "fp16")],
        ["The same, with every other group", ratio("mixed", "fp16")],
    ]
    tables = (
        table(["million updates a second", *rows], speeds),
        table(["", "ratio"], compared),
    )
    return "\n\n".join([*tables, setting(results)])


def waiting(results: Result) -> str:
    commands = {
        "libmf": "LIBMF",
        "tracked": "`mf-triton`",
        "untracked": "`mf-triton tracking.enabled=false`",
        "new k": "Untracked, the first run with a new k",
        "first": "Untracked, the first run after installing",
    }

    def row(size: Result, case: str) -> list[str]:
        own, peer = ([run["seconds"] for run in size.get(x, [])] for x in (case, "libmf"))
        peak = statistics.median(run["peak_bytes"] for run in size[case])
        ratio = "" if case == "libmf" else ratios(own, peer[: len(own)])
        millions = f"{size['ratings'] / 1e6:.0f}"
        return [millions, commands[case], ranged(spread(own)), ratio, megabytes([peak])]

    rows = (row(size, case) for size in results["sizes"] for case in commands if case in size)
    header = ["million ratings", "from a file to a model", "seconds", "share of LIBMF's", "peak MB"]
    return f"{table(header, rows)}\n\n{setting(results)}"


def overheads(results: Result) -> str:
    seconds = results["reading"]
    sources = {
        "csv": ("A CSV file, in random order", "arrow csv"),
        "netflix": ("Netflix's layout", "arrow netflix"),
        "frame": ("A data frame, as `fit` takes it", None),
    }
    reading = (
        [title, ranged(spread(seconds[case])), ratios(seconds[case], seconds.get(arrow, []))]
        for case, (title, arrow) in sources.items()
    )
    sweeps = (
        [
            f"{x['ratings'] / 1e6:.0f}",
            f"{x['seconds']:.0f}",
            f"{x['training_seconds']:.2f}",
            f"{x['other_seconds']:.2f}",
            f"{x['other_seconds'] / x['training_seconds']:.2f}",
            megabytes([x["written_bytes"]]),
            megabytes([x["factor_bytes"]]),
        ]
        for x in results.get("sweeps", ())
    )
    header = ["million ratings", "seconds for ten jobs", "one job: seconds of training"]
    header += ["other seconds", "other / training", "MB written", "MB of factors"]
    tables = (
        table(["to a data set, from", "seconds", "times Arrow's parse alone"], reading),
        table(header, sweeps),
    )
    return "\n\n".join([*tables, setting(results)])


def gpu_overheads(results: Result) -> str:
    return f"{overheads(results)} {results['device']}."
