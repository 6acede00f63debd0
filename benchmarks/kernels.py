"""Instructions, registers, spills and shared memory of each Triton kernel, from compiling alone."""

import argparse

from benchmarks.common import record
from benchmarks.offline import every_case, report_case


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
    record("kernels", {"kernels": rows})


if __name__ == "__main__":
    main()
