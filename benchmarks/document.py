"""Rewrites the tables between `<!-- NAME -->` marks in the docs, and the chart, from results."""

import json
import math
import statistics
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.common import RESULTS, Result, spread
from mf_triton.model.metrics import BASELINE, FAVOURITES, RECENT
from mf_triton.reports.figures import Series, as_svg, bars, scatter

DOCS = Path(__file__).parents[1] / "docs"
TITLES = {
    "synthetic_ml10m": "MovieLens 10M shape (synthetic)",
    "synthetic_netflix": "Netflix shape (synthetic)",
    "jester": "Jester",
}

# By study: its table's title, and the columns that tell its trials apart.
GPU_STUDIES = {
    "methods": ("methods", ("data", "lanes")),
    "ranking": ("ranking", ("lanes",)),
    "runs": ("runs", ("run_length", "conflicts")),
    "lookup": ("lookups", ("lookup", "groups", "warps")),
    "launch": ("launches", ("k", "warps", "lanes")),
}
TOP_N_CONTENDERS = {
    "fused": "The fused kernel",
    "torch fp32": "`torch.topk` of a product in fp32",
    "torch fp16": "`torch.topk` of a product in fp16",
    "fused, unseen": "The fused kernel, leaving out rated items",
    "recommend": "`recommend()`, from the host's model to a table",
}


def table(header: Iterable[str], rows: Iterable[Iterable[Any]]) -> str:
    names = list(header)
    lines = (names, ["---"] * len(names), *rows)
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def ranged(figures: dict[str, float], digits: int = 1) -> str:
    median, low, high = (f"{figures[key]:.{digits}f}" for key in ("median", "low", "high"))
    return median if low == high else f"{median} ({low}–{high})"


def megabytes(sizes: Iterable[float]) -> str:
    return ", ".join(f"{size / 1e6:,.0f}" for size in sizes)


def setting(results: Result) -> str:
    machine, versions = results["machine"], results["versions"]
    named = ", ".join(f"{name} {versions[name]}" for name in ("torch", "triton", "numba"))
    return f"Measured on {results['date']}: {machine['cpu']}, {machine['cores']} cores; {named}."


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
            rows[-1] += [f"{last[key] / 1e6:,.0f}" for key in ("factor_bytes", "peak_bytes")]
        header = ["", *(f"k = {k}" for k in ks), "x LIBMF", "test RMSE", f"seconds to {target:.4f}"]
        return f"### {TITLES[data]}\n\n{table([*header, 'factor MB', 'peak MB'], rows)}"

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
        pairs = zip(seconds[slower], seconds[faster], strict=True)
        return ranged(spread([a / b for a, b in pairs]), 2)

    steps = {
        "A step's vector instructions alone, in L1": ", bare",
        "The kernel, with all rows in L2": ", in L2",
        "The kernel": "",
    }
    rows = ("fp32", "fp16", "fp16_sr")
    speeds = ([name, *(speed(row + case) for row in rows)] for name, case in steps.items())
    ratios = [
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
        table(["", "ratio"], ratios),
    )
    return "\n\n".join([*tables, setting(results)])


def ranking(results: Result) -> str:
    target, first = results["target"], results["trials"][0]
    rows = [
        ["most popular", "", *(f"{first[BASELINE + x]:.4f}" for x in ("recall", "ndcg")), *[""] * 4]
    ]
    for trial in results["trials"]:
        reached = [f"{at:.1f}" for at, recall in trial["curve"] if recall >= target]
        rows.append(
            [trial["contender"], trial["k"], f"{trial['recall']:.4f}", f"{trial['ndcg']:.4f}"]
        )
        rows[-1] += [f"{trial['curve'][-1][0]:.1f}", reached[0] if reached else "not reached"]
        rows[-1] += [f"{trial['pairs'] / statistics.median(trial['epoch_seconds']) / 1e6:.2f}"]
        rows[-1] += [f"{trial['factor_bytes'] / 1e6:.0f}"]
    header = ["", "k", "recall@20", "NDCG@20", "seconds", f"seconds to recall {target:.4f}"]
    alpha, penalty = first["options"]["als"]
    return (
        f"{table([*header, 'million pairs/s', 'factor MB'], rows)}\n\n"
        f"{results['data']}, {results['threads']} threads. ALS did best with alpha {alpha} and "
        f"regularization {penalty}. {setting(results)}"
    )


def gpu(results: Result) -> str:
    card = (
        f"{results['gpu']}, which copies {results['copy_bytes_per_second'] / 1e9:,.0f} GB a second."
    )
    parts = [f"{setting(results)} {card}"]
    if "top_n" in results:
        parts += [*_whole_fit(results["fit"]), *_top_n(results["top_n"])]
    for study, (title, keys) in GPU_STUDIES.items():
        rows = [
            [
                t["contender"],
                *(t.get(key, "") for key in keys),
                f"{t['updates_per_second'] / 1e6:,.0f}",
                f"{t.get('rmse') or t.get('recall') or math.nan:.4f}",
            ]
            for t in results["trials"]
            if t["study"] == study
        ]
        metric = "recall@20" if study == "ranking" else "test RMSE"
        parts += [table([title, *keys, "million updates/s", metric], rows)] if rows else []
    return "\n\n".join(parts)


def _whole_fit(fit: Result) -> list[str]:
    phases = [[name, f"{spent:.2f}"] for name, spent in fit["phases"].items() if spent >= 0.005]
    summary = (
        f"A default `fit` of {fit['ratings']:,} synthetic ratings takes {fit['seconds']:.2f} "
        f"seconds, which is {fit['seconds'] / fit['phases']['update']:.1f} times its updates. "
        f"The first in a process took {fit['first_seconds']:.1f}, with compiling."
    )
    return [summary, table(["phase", "seconds"], phases)]


def _top_n(found: Result) -> list[str]:
    rows = (
        [title, f"{1e3 * found['seconds'][name]:,.0f}", megabytes([found["working_bytes"][name]])]
        for name, title in TOP_N_CONTENDERS.items()
    )
    what = f"the top 10 of {found['items']:,} items for {found['users']:,} users"
    same = found["same_as_fp32"]
    return [
        table([what, "milliseconds", "working MB"], rows),
        f"Of the fp32 product's entries, the kernel has {same['fused']:.3%} at the same rank, and "
        f"the fp16 product {same['torch fp16']:.1%}.",
    ]


def kernels(results: Result) -> str:
    found = {
        (k["case"], k["capability"], k["kernel"]): k
        for k in results["kernels"]
        if not k["overwrite"]
    }

    def cell(*key: Any) -> str:
        return (
            "{instructions:.0f} / {registers} / {shared_bytes}".format(**found[key])
            if key in found
            else ""
        )

    cases = dict.fromkeys(case for case, _, _ in found)
    rows = (
        [case, cell(case, 90, "sgd"), cell(case, 90, "sampled"), cell(case, 80, "sgd")]
        for case in cases
    )
    spills = sum(kernel["spill_bytes"] for kernel in results["kernels"])
    summary = f"Triton {results['versions']['triton']}. "
    summary += f"All {len(results['kernels'])} kernels for ratings together spill {spills} bytes."
    products: dict[str, list[str]] = {}
    for kernel in results["products"]:
        usage = "{registers} / {shared_bytes} / {spill_bytes}".format(**kernel)
        products.setdefault("{kernel}, {case}".format(**kernel), []).append(usage)
    tables = (
        table(["rows or arithmetic", "sm_90", "sm_90, with statistics", "sm_80"], rows),
        "The kernels that use tensor cores fill the registers, and most of them spill.",
        table(
            ["registers / shared bytes / spilled bytes", "sm_90", "sm_80"],
            ([name, *cells] for name, cells in products.items()),
        ),
    )
    return "\n\n".join([summary, *tables])


def ratios(own: list[float], others: list[float], digits: int = 2) -> str:
    """The ratios within each round, or nothing if there are no others."""
    return (
        ranged(spread([a / b for a, b in zip(own, others, strict=False)]), digits) if others else ""
    )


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
        ratio = "" if case == "libmf" else ratios(own, peer)
        millions = f"{size['ratings'] / 1e6:.0f}"
        return [millions, commands[case], ranged(spread(own)), ratio, f"{peak / 2**20:,.0f}"]

    rows = (row(size, case) for size in results["sizes"] for case in commands if case in size)
    header = ["million ratings", "from a file to a model", "seconds", "over LIBMF's", "peak MiB"]
    return f"{table(header, rows)}\n\n{setting(results)}"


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
        return table([title, "`ranking`", "over the first", "`next`", "over the first"], rows)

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


def next_picks(results: Result) -> str:
    def pair(found: Result, prefix: str = "") -> str:
        keys = [prefix + name for name in ("recall", "ndcg")]
        return " / ".join(f"{found[key]:.4f}" for key in keys) if keys[0] in found else ""

    logs = (
        [
            *(x["data"], x["horizon"], pair(x), pair(x["ranking"])),
            *(pair(x, RECENT), pair(x, FAVOURITES)),
            f"{x['seconds']:.1f}; {x['seconds'] / x['ranking_seconds']:.1f}",
        ]
        for x in results["logs"]
    )
    rules = "recently popular", "own favourites", "seconds; over `ranking`'s"
    sizes = (
        [f"{x['events']:,}", f"{x['seconds']:.0f}", megabytes([x["peak_bytes"]])]
        for x in results["scaling"]
    )
    published = [
        ["`train=next`", pair(results["as_published"])],
        ["BSARec (Shin et al. 2024)", "0.1008 / 0.0611"],
        ["SASRec (Kang and McAuley 2018)", "0.085 / 0.043"],
    ]
    tables = (
        table(["log", "horizon", "`train=next`", "`train=ranking`", *rules], logs),
        table(["synthetic events", "seconds to fit", "peak MB, beyond the events"], sizes),
        setting(results),
        table(["Beauty, by the published rule", "recall@10 / NDCG@10"], published),
    )
    return "\n\n".join(tables)


def rules(results: Result) -> str:
    sets, costs = results["sets"], results["costs"]

    def cell(found: Result, choice: str) -> str:
        share = found[choice]["factor_bytes"] / found["fp32"]["factor_bytes"]
        return f"{found[choice]['valid_rmse']:.4f}; {share:.2f}"

    def spent(runs: list[Result]) -> list[str]:
        seconds = ranged(spread([run["training_seconds"] for run in runs]))
        peak = megabytes([statistics.median(run["peak_memory_bytes"] for run in runs)])
        return [
            f"{runs[0]['test_rmse']:.4f}",
            f"{runs[0]['factor_bytes'] / 1e6:.1f}",
            seconds,
            peak,
        ]

    accuracies = ([f"`{x}`", *(cell(found, x) for found in sets.values())] for x in costs)
    header = [TITLES["synthetic_ml10m"], "test RMSE", "factor MB", "training seconds", "peak MB"]
    tables = (
        table(["test RMSE; share of fp32's bytes", *sets], accuracies),
        table(header, ([f"`{x}`", *spent(runs)] for x, runs in costs.items())),
    )
    return "\n\n".join([*tables, setting(results)])


def loading(results: Result) -> str:
    rows = (
        [
            f"`{r['data']}`",
            r["from"],
            f"{r['ratings']:,}",
            f"{r['load_seconds']:.1f}",
            f"{r['epoch_seconds']:.1f}",
            f"{r['peak_bytes'] / 1e9:.1f}",
        ]
        for r in results["runs"]
    )
    header = [
        "shape",
        "read from",
        "ratings",
        "seconds to load",
        "seconds an epoch",
        "peak GB, whole run",
    ]
    return f"{table(header, rows)}\n\n{setting(results)}"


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


def precision(results: Result) -> str:
    names = {
        "ml-latest-small": "latest-small",
        "movietweetings": "MovieTweetings",
        "jester": "Jester",
        "gowalla": "Gowalla, recall@20",
    }
    found: dict[tuple[str, str, int], dict[str, Result]] = {}
    for trial in results["trials"]:
        found.setdefault((trial["method"], trial["precision"], trial["k"]), {})[trial["data"]] = (
            trial
        )
    full, rated = next(iter(found.values())), list(names)[:3]
    rows = []
    points = []
    for (method, format, k), trials in found.items():
        name = method if method == "fp32" else f"{method} {format}"
        values = (f"{trials[x]['value']:.4f}" if x in trials else "" for x in names)
        rows.append([f"`{name}`", k, f"{max(x['share'] for x in trials.values()):.3f}", *values])
        shares = np.array([trials[x]["share"] for x in rated])
        excess = np.array([trials[x]["value"] / full[x]["value"] - 1 for x in rated])
        label = f"fp32, k = {k}" if method == "fp32" else name
        points.append(
            Series(label, method, shares.mean(keepdims=True), 100 * excess.mean(keepdims=True))
        )
    labels = "bytes over fp32's at k = 128", "% more RMSE, mean of three sets"
    figure = scatter("Error against bytes", *labels, points)
    (DOCS / "precision.svg").write_text(as_svg(figure), encoding="utf-8")
    speeds = (
        [
            f"`{name}`",
            *(
                f"{ranged(x[name]['speed'], 0)}; {x[name]['ratio']['median']:.2f}"
                for x in results["speed"].values()
            ),
        ]
        for name in next(iter(results["speed"].values()))
    )
    sizes = (
        [
            f"`{name.removesuffix(' fp16') if name.startswith('fp32') else name}`",
            f"{x['peak_bytes'] / 1e9:.2f}",
            f"{x['file_bytes'] / 1e9:.2f}",
            f"{x['seconds']:.0f}",
        ]
        for name, x in results["memory"].items()
    )
    parts = [
        "![Error against bytes for every format](precision.svg)",
        table(["test RMSE", "k", "share of bytes, at most", *names.values()], rows),
        table(
            ["million updates/s; over the first", *map(TITLES.__getitem__, results["speed"])],
            speeds,
        ),
        table(
            [
                "5 million users, 500,000 items, 30 million synthetic ratings",
                "peak GB, file to model",
                "model GB",
                "seconds",
            ],
            sizes,
        ),
    ]
    return "\n\n".join([*parts, setting(results)])


SECTIONS: list[Callable[[Result], str]] = [
    cpu,
    costs,
    ranking,
    precision,
    gpu,
    kernels,
    waiting,
    serving,
    index,
    click,
    rules,
    next_picks,
    loading,
    recommend,
    distributed,
    workers,
    streaming,
    streamed_accuracy,
]


def main() -> None:
    for section in SECTIONS:
        if (path := RESULTS / f"{section.__name__}.json").exists():
            mark, text = f"<!-- {section.__name__} -->", section(json.loads(path.read_text()))
            for page in DOCS.glob("*.md"):
                if len(parts := page.read_text(encoding="utf-8").split(mark)) == 3:
                    page.write_text(
                        mark.join([parts[0], f"\n{text}\n", parts[2]]), encoding="utf-8"
                    )


if __name__ == "__main__":
    main()
