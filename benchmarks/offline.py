"""Compiling the Triton kernels for a GPU that is not here, from the real launcher's arguments."""

import itertools
import re
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from mf_triton.model.formats import SIDES, Format, Precision
from mf_triton.model.lists import Filters, ItemSets
from mf_triton.model.losses import RankingLoss, SquaredLoss
from mf_triton.model.matrices import Matrix
from mf_triton.ops.arithmetics import Adaptive, Arithmetic, FixedPoint, LossScaled, Plain
from mf_triton.ops.contract import Backend, Shard, Step
from mf_triton.ops.groups import Rows
from mf_triton.ops.mixed import blank_table
from mf_triton.ops.optimisers import Adagrad, RowStep, Sgd
from mf_triton.ops.split import Split
from mf_triton.ops.tables import Table
from mf_triton.ops.triton.backend import TritonBackend
from mf_triton.ops.triton.changes import add_to_rows
from mf_triton.ops.triton.launch import Launch
from mf_triton.ops.triton.lookups import gather, scatter
from mf_triton.ops.triton.projection import project
from mf_triton.ops.triton.ranking_backend import TritonRankingBackend
from mf_triton.ops.triton.scorer import DeviceScorer
from mf_triton.settings import PRECISIONS
from mf_triton.training.patterns import RANK

CPU = torch.device("cpu")
INSTRUCTION_BYTES = 16
ON_FP32_ROWS: dict[str, tuple[str, Arithmetic]] = {
    "fp32": ("fp16", Plain()),
    "mpt fp16": ("fp16", LossScaled(1000)),
    "mpt bf16": ("bf16", LossScaled(1000)),
    "muppet": ("fp16", FixedPoint(128)),
    "muppet sr": ("fp16_sr", FixedPoint(128)),
    "afp": ("fp16", Adaptive(0.0005, 0.04, 0.1, 0)),
    "afp sr": ("fp16_sr", Adaptive(0.0005, 0.04, 0.1, 0)),
}


@dataclass(frozen=True)
class Case:
    """A state of training, which decides the kernels that the launcher asks for."""

    name: str
    promoted: tuple[bool, bool] = (True, True)
    precision: str = "fp16"
    arithmetic: Arithmetic = Plain()
    lookup: str = "cache"
    sampled: bool = True
    overwrite: bool = False
    factors: int = 128
    run_length: int = 8
    groups: int = 2
    warps: int | None = None
    loss: str = "squared"


def every_case() -> Iterator[Case]:
    """Every state that a method can be in at k = 128."""
    for overwrite in (False, True):
        for name, (precision, arithmetic) in ON_FP32_ROWS.items():
            sampled = isinstance(arithmetic, Plain | FixedPoint)
            yield Case(
                name, (True, True), precision, arithmetic, sampled=sampled, overwrite=overwrite
            )
        for precision in PRECISIONS:
            yield Case(precision, (False, False), precision, overwrite=overwrite)
            for name, lookup in (("mixed", "cache"), ("naive", "search")):
                mixed = (False, True), precision, Plain(), lookup
                yield Case(f"{name} {precision}", *mixed, overwrite=overwrite)
    yield Case("direct fp16", (False, True), lookup="direct")


def ranking_cases() -> Iterator[Case]:
    """Between them: both losses, every pool, every format and both roundings."""
    yield Case("softmax mixed fp16", (False, True), loss="softmax")
    yield Case("bpr bf16_sr", (False, False), "bf16_sr", loss="bpr")
    yield Case("softmax mixed int8", (False, True), "int8", loss="softmax")


def pretended_driver(target: GPUTarget) -> Any:
    """A Triton driver that can compile for a GPU, and launch nothing."""
    facts = {"multiprocessor_count": 1, "max_num_regs": 2**16, "max_shared_mem": 2**16}
    return SimpleNamespace(
        get_current_target=lambda: target,
        get_current_device=lambda: target.arch,
        get_current_stream=lambda device: 0,
        get_active_torch_device=lambda: CPU,
        utils=SimpleNamespace(get_device_properties=lambda device: facts),
    )


@contextmanager
def compiling_for(capability: int) -> Iterator[list[tuple[str, Any, Any]]]:
    """In the block a launch only compiles, and is listed as (name, last argument, kernel)."""
    triton.runtime.driver.set_active(pretended_driver(GPUTarget("cuda", capability, 32)))
    launches, run = [], triton.JITFunction.run

    def compile_only(function: Any, *arguments: Any, **options: Any) -> None:
        kernel = run(function, *arguments, **options | {"warmup": True})
        launches.append((function.__name__.removesuffix("_kernel"), arguments[-1], kernel))

    with (
        patch.object(triton.JITFunction, "run", compile_only),
        patch.object(Launch, "programs", return_value=1),
    ):
        yield launches


def compile_case(case: Case, capability: int) -> dict[str, tuple[Any, Any]]:
    """The (variant, compiled kernel) of `sampled` if the case has one, `sgd` and `evaluate`.

    A ranking loss has one kernel, `ranking`.
    """
    step = Step(Sgd(0.05, 0.04), arithmetic=case.arithmetic, sample_every=20 * case.sampled)
    with compiling_for(capability) as launches:
        _backend(case).compile(step)
    return {
        "sampled" if variant.statistics else name: (variant, kernel)
        for name, variant, kernel in launches
    }


def check_scoring(formats: str, factors: int, capability: int) -> dict[str, dict[str, Any]]:
    """What `top_n` and `mark` use, for a top 20 of rows in some formats, such as "int8 fp16"."""
    stored = [Format[name.upper()] for name in formats.split()]
    rows = Matrix.of(np.ones((32, factors))).mapped(to=np.resize(stored, 32))
    everyone = np.arange(32)
    with compiling_for(capability) as launches:
        scorer = DeviceScorer(rows, np.zeros(32, np.float32), CPU)
        scorer.top(rows, everyone, 20, Filters(left_out=[ItemSets.one_each(everyone)]), 1)
    return {name: resources(kernel) for name, _, kernel in launches}


def check_prior(precision: str, normalised: bool, capability: int) -> dict[str, dict[str, Any]]:
    """What `projection` and `add` use. The exchanges between workers have the second too."""
    table = Table([1, 2], [0, 1], 128, Precision.parse(precision), CPU, normalised=normalised)
    split = Split(np.arange(3), np.zeros(2, np.int32), np.zeros(2, np.float32), {})
    with compiling_for(capability) as launches:
        project(split, np.zeros((1, RANK), np.float32), np.arange(2, dtype=np.int32), CPU)
        add_to_rows(table, torch.arange(2), torch.zeros(2, table.width), 0)
    return {name: resources(kernel) for name, _, kernel in launches}


def check_lookups(formats: str, factors: int, capability: int) -> dict[str, dict[str, Any]]:
    """What `gather` and `scatter` use, for an embedding in some formats, such as "int8 fp16"."""
    stored = [Format[name.upper()] for name in formats.split()]
    table = blank_table(stored, [*range(1, len(stored) + 1)], factors, CPU)
    table.precision = replace(table.precision, stochastic=True)
    rows = torch.arange(len(table))
    with compiling_for(capability) as launches:
        scatter(table, rows, gather(table, rows), 0, RowStep(rows.float(), 0.1, 1e-10, 0.0))
    return {name: resources(kernel) for name, _, kernel in launches}


def report_case(case: Case, capability: int) -> dict[str, dict[str, Any]]:
    """What each of a case's kernels uses."""
    return {name: inspect(*found) for name, found in compile_case(case, capability).items()}


def check_case(case: Case, capability: int) -> dict[str, dict[str, Any]]:
    """The part of `report_case` that needs no disassembly, which takes as long as compiling."""
    return {name: resources(found[1]) for name, found in compile_case(case, capability).items()}


def variants_of(case: Case, capability: int) -> dict[str, tuple[Any, str]]:
    """The variant that the launcher chose for each of a case's kernels, and the kernel's PTX."""
    found = compile_case(case, capability)
    return {name: (variant, kernel.asm["ptx"]) for name, (variant, kernel) in found.items()}


def _backend(case: Case) -> Backend:
    ends, precision = list(range(1, case.groups + 1)), Precision.parse(case.precision)
    tiers = [
        x * (len(precision.tiers) - 1)
        for x in itertools.islice(itertools.cycle(case.promoted), case.groups)
    ]
    columns = (Sgd if case.loss == "squared" else Adagrad).columns
    tables = {x: Table(ends, tiers, case.factors, precision, CPU, columns) for x in SIDES}
    rows = Rows(torch.arange(case.groups).int(), torch.full((case.groups,), case.run_length), ends)
    offsets = np.arange(case.groups + 1) * case.run_length
    ratings = Split(offsets, np.zeros(offsets[-1], np.int32), np.zeros(offsets[-1], np.float32), {})
    shard = Shard(ratings, dict.fromkeys(SIDES, rows), SquaredLoss())
    if case.loss != "squared":
        shard.loss, shard.chances = RankingLoss(case.loss), rows.counts.double()
        return TritonRankingBackend(tables, shard, 0, warps=case.warps)
    return TritonBackend(
        tables,
        shard,
        case.run_length,
        0,
        overwrite=case.overwrite,
        warps=case.warps,
        lookup=case.lookup,
    )


def _dump(kernel: Any, option: str) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, option, cubin.name]
        return subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL)


def resources(kernel: Any) -> dict[str, Any]:
    used = {
        x: int(value) for x, value in re.findall(r"([A-Z]+):(\d+)", _dump(kernel, "-res-usage"))
    }
    # The assembler makes an atomic on a lone 16-bit value into a compare-and-swap loop.
    looping = r"\b(?:atom|red)\.(?:\S*cas|(?!\S*\.v\d)\S*\.b?f16\s)"
    return {
        "registers": used["REG"],
        "spill_bytes": used["STACK"] + used["LOCAL"],
        "shared_bytes": kernel.metadata.shared,
        "looping_atomics": len(re.findall(looping, kernel.asm["ptx"])),
        "tensor_products": len(re.findall(r"mma(?:_async)?\.sync|tcgen05\.mma", kernel.asm["ptx"])),
    }


@cache
def inspect(variant: Any, kernel: Any) -> dict[str, Any]:
    """What the machine code of a compiled kernel uses."""
    code, loops = _parse(_dump(kernel, "-sass"))
    # The three longest loops are over chunks, over their tiles, and over the steps of a run.
    outer, _, inner = [*sorted(loops, key=len, reverse=True), *[range(0)] * 3][:3]
    per_step = len(inner) + (len(outer) - len(inner)) / variant.steps
    return {
        "instructions": round(per_step * kernel.metadata.num_warps / variant.lanes, 1),
        **resources(kernel),
        "compare_and_swap": sum(".CAS" in line for line in code),
        "chunk_shared_loads": sum("LDS" in code[at] for at in outer if at not in inner),
        "chunk_shuffles": sum("SHFL.IDX" in code[at] for at in outer if at not in inner),
        "step_barriers": sum("BAR.SYNC" in code[at] for at in inner),
        "step_shared_loads": sum("LDS" in code[at] for at in inner),
        "step_global_loads": sum("LDG" in code[at] for at in inner),
        "step_loads": sorted({op for at in inner for op in re.findall(r"LDG\S*", code[at])}),
        "step_atomics": sorted(
            {op for at in inner for op in re.findall(r"(?:RED|ATOM)G?\.\S*", code[at])}
        ),
    }


def _parse(listing: str) -> tuple[list[str], list[range]]:
    """A disassembly's instructions, and the range that each backward branch spans."""
    code = re.findall(r"^\s*/\*[0-9a-f]{4,}\*/\s*(.*?);", listing, re.MULTILINE)
    branches = ((at, re.search(r"BRA.*0x([0-9a-f]+)", line)) for at, line in enumerate(code))
    spans = (range(int(to[1], 16) // INSTRUCTION_BYTES, at + 1) for at, to in branches if to)
    # Code that is kept out of line, after the exit, also branches back, and is no loop.
    return code, [s for s in spans if len(s) > 1 and not any("EXIT" in code[at] for at in s)]
