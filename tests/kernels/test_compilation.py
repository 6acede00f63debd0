"""The kernels that the launcher can ask for, compiled for real GPUs without one."""

import re
from dataclasses import replace
from itertools import cycle
from pathlib import Path

import pytest

from mf_triton.settings import PRECISIONS

triton = pytest.importorskip("triton")

from benchmarks.offline import (  # noqa: E402
    Case,
    check_scoring,
    every_case,
    ranking_cases,
    report_case,
    variants_of,
)

# Registers, spills and instructions change with every release of Triton.
pytestmark = pytest.mark.skipif(
    f"triton=={triton.__version__}"
    not in (Path(__file__).parents[2] / "constraints.txt").read_text(),
    reason="machine code is held to counts on the Triton of constraints.txt alone",
)
FP32, FP16, MIXED = Case("fp32"), Case("fp16", (False, False)), Case("mixed", (False, True))
MPT_BF16 = next(case for case in every_case() if case.name == "mpt bf16")
# Bytes, by architecture. The ranking kernel needs a few more registers than a thread can have.
RANKING_SPILLS = {
    "softmax mixed fp16": {80: 72, 90: 16},
    "bpr bf16_sr": {80: 48, 90: 40},
    "softmax mixed int8": {80: 88, 90: 72},
}
SHAPES = [{"factors": k} for k in (1, 33, 200, 1024)] + [
    {"run_length": 1},
    {"run_length": 20},
    {"groups": 500},
]


def distinct_cases():
    """The states that say something new. `benchmarks.kernels` compiles them all.

    `overwrite` swaps each pool's atomic for a store, which is the same on every architecture, and
    `naive` swaps the lookup, which is the same for every format. A mixed table's kernel contains
    that of its narrow format alone, and a grid's stochastic rounding adds to its plain one.
    sm_90 differs from sm_80 in its atomics, which the mixed tables have for every format.
    """
    contained = {*PRECISIONS[1:], "muppet", "afp", *(f"naive {x}" for x in PRECISIONS[1:-1])}
    for case in every_case():
        if case.overwrite and case.name in ("mixed fp16", "mixed bf16_sr", "mixed int8", "afp sr"):
            yield case, 90
        elif not case.overwrite and case.name not in contained:
            yield case, 80
            if case.name.startswith("mixed"):
                yield case, 90


@pytest.mark.parametrize(
    ("case", "capability"),
    list(distinct_cases()),
    ids=lambda x: x.name + " overwrite" * x.overwrite if isinstance(x, Case) else None,
)
def test_every_variant_compiles_without_spills(compiled, case, capability):
    kernels = compiled(case, capability)
    assert set(kernels) == {"sgd", "evaluate"} | ({"sampled"} if case.sampled else set())
    assert [kernel["spill_bytes"] for kernel in kernels.values()] == [0] * len(kernels)
    if capability == 90 or "bf16" not in case.precision:
        assert not any(kernel["looping_atomics"] for kernel in kernels.values())


@pytest.mark.parametrize(("shape", "capability"), [*zip(SHAPES, cycle([80, 90]))], ids=str)
def test_other_shapes_compile(compiled, shape, capability):
    case = replace(MIXED, **shape)
    variant, code = compiled(case, capability, look=variants_of)["sgd"]
    assert case.factors <= variant.width <= variant.columns and variant.width < case.factors + 32
    assert variant.steps == {1: 8, 8: 8, 20: 32}[case.run_length]  # Short runs share a chunk.
    assert variant.slots >= case.groups
    assert f".target sm_{capability}" in code and re.search(r"\b(red|atom)\.", code)


@pytest.mark.parametrize(
    "case", [MIXED, replace(MIXED, precision="bf16_sr"), MPT_BF16], ids=["fp16", "bf16", "mpt"]
)
def test_both_formats_compile_for_a_t4(compiled, case):
    variant, code = compiled(replace(case, sampled=False), 75, look=variants_of)["sgd"]
    assert variant.bf16 == ("bf16" in case.precision) and not variant.vector_atomics
    assert ".target sm_75" in code and re.search(r"\b(red|atom)\.", code)
    assert not re.search(r"\.bf16(x2)?\b", code)  # A T4 has no such instructions.


@pytest.mark.parametrize("capability", [80, 90])
def test_each_lookup_finds_the_table_where_the_manual_says(compiled, capability):
    in_registers, in_shared, search, direct = (
        compiled(
            replace(MIXED, sampled=False, lookup=lookup, warps=warps), capability, look=report_case
        )["sgd"]
        for lookup, warps in (("cache", 1), ("cache", 4), ("search", 1), ("direct", 1))
    )
    levels = 7  # of a search among 128 groups, on each of the two sides
    assert in_registers["chunk_shuffles"] >= 2 * levels > in_registers["chunk_shared_loads"]
    assert in_shared["chunk_shared_loads"] >= 2 * levels > search["chunk_shared_loads"]
    assert search["step_global_loads"] >= in_registers["step_global_loads"] + levels
    assert direct["chunk_shuffles"] <= in_registers["chunk_shuffles"] - 2 * levels
    assert direct["step_global_loads"] == in_registers["step_global_loads"]


@pytest.mark.parametrize(
    ("case", "capability", "instructions", "registers"),
    [
        (FP32, 90, 60, 96),
        (FP16, 90, 64, 96),
        (MIXED, 90, 85, 128),
        (FP32, 86, 90, 168),
        (FP16, 86, 80, 168),
        (MIXED, 86, 135, 224),
    ],
    ids=lambda value: getattr(value, "name", value),
)
def test_the_main_kernels_are_lean_and_never_wait_at_a_barrier(
    compiled, case, capability, instructions, registers
):
    kernel = compiled(replace(case, sampled=False), capability, look=report_case)["sgd"]
    assert kernel["step_atomics"], "the loop that was inspected is not the step's"
    assert kernel["step_barriers"] == kernel["step_shared_loads"] == kernel["spill_bytes"] == 0
    assert 0 < kernel["instructions"] <= instructions and kernel["registers"] <= registers
    if capability == 90:
        assert any(".128" in load for load in kernel["step_loads"])
        assert any("x4" in atomic or "x8" in atomic for atomic in kernel["step_atomics"])


@pytest.mark.parametrize(("precision", "loops"), [("fp16", False), ("bf16", True)])
def test_looping_atomics_are_those_that_compare_and_swap(compiled, precision, loops):
    kernel = compiled(replace(FP16, precision=precision, sampled=False), 80, look=report_case)[
        "sgd"
    ]
    assert bool(kernel["looping_atomics"]) == bool(kernel["compare_and_swap"]) == loops


def test_several_warps_show_as_barriers(compiled):
    assert (
        compiled(replace(MIXED, sampled=False, warps=4), 90, look=report_case)["sgd"][
            "step_barriers"
        ]
        > 0
    )


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("case", list(ranking_cases()), ids=lambda case: case.name)
def test_the_ranking_kernel_compiles_for_tensor_cores(compiled, case, capability):
    kernel = compiled(case, capability)["ranking"]
    assert kernel["tensor_products"] > 0 and kernel["shared_bytes"] <= 2**16
    assert kernel["spill_bytes"] <= RANKING_SPILLS[case.name][capability]


@pytest.mark.parametrize("capability", [75, 80, 90])
def test_the_top_n_of_fp16_rows_does_not_spill(compiled, capability):
    assert compiled("fp16", 128, capability, look=check_scoring)["top_n"]["spill_bytes"] == 0
