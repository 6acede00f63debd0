"""The sections on the accuracy of each kind of model and precision, with its cost."""

import statistics

import numpy as np

from benchmarks.common import Result, spread
from benchmarks.document.markdown import DOCS, TITLES, megabytes, ranged, setting, table
from mf_triton.model.baselines import BASELINE, FAVOURITES, FOLLOWED, RECENT
from mf_triton.reports.figures import Series, as_svg, scatter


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


def next_picks(results: Result) -> str:
    def pair(found: Result, prefix: str = "") -> str:
        keys = [prefix + name for name in ("recall", "ndcg")]
        return " / ".join(f"{found[key]:.4f}" for key in keys) if keys[0] in found else ""

    logs = (
        [
            *(x["data"], x["horizon"], pair(x), pair(x["ranking"])),
            *(pair(x, RECENT), pair(x, FAVOURITES), pair(x, FOLLOWED)),
            f"{x['seconds']:.1f}",
        ]
        for x in results["logs"]
    )
    rules = "recently popular", "own favourites", "what most often followed", "seconds to fit"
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
        return [f"{runs[0]['test_rmse']:.4f}", f"{runs[0]['factor_bytes'] / 1e6:.1f}", seconds]

    accuracies = ([f"`{x}`", *(cell(found, x) for found in sets.values())] for x in costs)
    header = [TITLES["synthetic_ml10m"], "test RMSE", "factor MB", "training seconds"]
    tables = (
        table(["test RMSE; share of fp32's bytes", *sets], accuracies),
        table(header, ([f"`{x}`", *spent(runs)] for x, runs in costs.items())),
    )
    return "\n\n".join([*tables, setting(results)])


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
            ["million updates/s; share of the first", *map(TITLES.__getitem__, results["speed"])],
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
