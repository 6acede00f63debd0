"""Every kernel that the launcher can ask for, compiled for real GPUs without one."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from unittest.mock import patch

import pytest

pytest.importorskip("triton")
from benchmarks.offline import Case, every_case, report_case  # noqa: E402

MIXED = Case("mixed", (False, True))
SHAPES = [{"factors": k} for k in (1, 33, 200, 1024)] + [
    {"run_length": 1},
    {"run_length": 20},
    {"groups": 500},
]


@pytest.fixture(scope="module")
def compiled():
    """Compiles in a process of its own, in which Triton is not interpreting."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with patch.dict(os.environ, TRITON_INTERPRET="0"):
            pool.submit(int).result()
        yield lambda case, capability: pool.submit(report_case, case, capability).result()


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize(
    "case", list(every_case()), ids=lambda case: case.name + " overwrite" * case.overwrite
)
def test_every_variant_compiles_without_spills(compiled, case, capability):
    kernels = compiled(case, capability)
    assert set(kernels) == {"sgd", "evaluate"} | ({"sampled"} if case.sampled else set())
    assert [kernel["spill_bytes"] for kernel in kernels.values()] == [0] * len(kernels)
    if capability == 90 or "bf16" not in case.precision:
        assert not any(kernel["compare_and_swap"] for kernel in kernels.values())


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_other_shapes_compile(compiled, shape, capability):
    assert compiled(replace(MIXED, **shape), capability)["sgd"]["registers"] > 0


@pytest.mark.parametrize("capability", [80, 90])
def test_the_index_cache_is_in_shared_memory_and_the_naive_search_is_not(compiled, capability):
    cached, naive = (
        compiled(replace(MIXED, index_cache=x), capability)["sgd"] for x in (True, False)
    )
    levels = 7  # of a search among 128 groups
    assert cached["chunk_shared_loads"] >= 2 * levels > naive["chunk_shared_loads"]
    assert naive["step_global_loads"] >= cached["step_global_loads"] + levels


@pytest.mark.parametrize(
    ("case", "instructions", "registers"),
    [(MIXED, 110, 168), (Case("fp16", (False, False)), 70, 96)],
)
def test_the_main_kernels_are_lean_and_vectorised(compiled, case, instructions, registers):
    kernel = compiled(case, 90)["sgd"]
    assert 0 < kernel["instructions"] <= instructions and kernel["registers"] <= registers
    assert any(".128" in load for load in kernel["step_loads"])
    assert any("F16x4" in atomic or "F16x8" in atomic for atomic in kernel["step_atomics"])
