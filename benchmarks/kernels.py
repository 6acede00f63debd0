"""Instructions, registers, spills and shared memory of each Triton kernel, from compiling alone."""

import argparse

from benchmarks.common import record
from benchmarks.offline import check_case, check_scoring, every_case, ranking_cases, report_case


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    rows = [
        {"case": case.name, "overwrite": case.overwrite, "capability": capability, "kernel": kernel}
        | {k: v for k, v in usage.items() if not isinstance(v, list)}
        for capability in (90, 80)
        for case in every_case()
        for kernel, usage in report_case(case, capability).items()
        if kernel != "evaluate"
    ]
    products = [
        {"kernel": "ranking", "case": case.name, "capability": capability}
        | check_case(case, capability)["ranking"]
        for capability in (90, 80)
        for case in ranking_cases()
    ]
    products += [
        {"kernel": "top N", "case": formats, "capability": capability}
        | check_scoring(formats, 128, capability)["top_n"]
        for capability in (90, 80)
        for formats in ("fp16", "int8 fp16", "fp16 fp32")
    ]
    record("kernels", {"kernels": rows, "products": products})


if __name__ == "__main__":
    main()
