"""The sections on the Triton kernels: their speed on a GPU, and their machine code."""

import math
from typing import Any

from benchmarks.common import Result
from benchmarks.document.markdown import megabytes, setting, table

# By study: its table's title, and the columns that tell its trials apart.
GPU_STUDIES = {
    "methods": ("methods", ("data", "lanes")),
    "paper": ("`train=paper`", ("lanes",)),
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
        f"seconds, of which the kernel takes {fit['phases']['update']:.2f}. "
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
