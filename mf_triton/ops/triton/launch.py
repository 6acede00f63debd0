"""Choose the shape of a chunk and the number of programs, for a GPU and an amount of data."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import triton

from mf_triton.model.formats import Format
from mf_triton.ops.device_matrices import DeviceMatrix
from mf_triton.ops.triton.device import (
    TENSOR_CORES_ARCH,
    VECTOR_ATOMICS_ARCH,
    WARP,
    Gpu,
    active_gpu,
)
from mf_triton.ops.triton.top_n import WORD, Stored
from mf_triton.ops.triton.variant import INTERPRETED

# Written by the GPU benchmark: {"sm_90": {tile columns: {"warps", "lanes_per_multiprocessor"}}}.
LAUNCH_TABLE = Path(__file__).with_name("launch_table.json")

# A thread then holds 16 values of each tile, which leaves registers for other work.
VALUES_PER_WARP = 512
# A warp holds a chunk's ratings in registers, and picking one takes a shuffle for each register.
RATINGS_PER_WARP, FEWEST_LANES = 64, 4
# The interpreter's time depends on the number of tiles, so it is given larger ones.
INTERPRETED_WARPS = 8
# Runs shorter than this share a chunk, or programs would queue at the counter of chunks.
CHUNK_STEPS = 8
# Runs do not share chunks if that would leave fewer than this, which is too few to sample from and
# to share out evenly.
FEWEST_CHUNKS = 2**14
# The largest share of all ratings that lanes may hold at once. Past this, stale rows cost accuracy.
MOST_IN_FLIGHT = 0.02
MOST_REGISTERS, REGISTER_FILE = 255, 2**16  # the most registers for a thread, and for a program
# The ranking kernel's tile of pairs. Tensor cores take no side under 16.
RANKING_WARPS, RANKING_VALUES, SMALLEST_SIDE, MOST_PAIRS = 8, 2**14, 16, 128
# The top-N kernel: a program's warps and queries, and the most columns in one of its products.
TOP_WARPS, TOP_QUERIES, TOP_DEPTH = 8, 128, 128
TOP_PROGRAMS = 4  # the programs wanted for each multiprocessor
# The fewest items for one program, which spends its first items just filling its lists.
SHORTEST_STRETCH = 1024


@dataclass(frozen=True)
class Launch:
    """The tile shape and the limits with which a training kernel is launched."""

    gpu: Gpu | None  # None in the interpreter, which runs one program at a time
    columns: int
    tile_lanes: int
    tiles: int  # in a chunk
    steps: int  # a power of two that is at least a lane's steps in a chunk
    warps: int
    most_programs: int
    block: int = 0  # rows that the ranking kernel steps at a time

    def programs(self, kernel: Any) -> int:
        """Return the grid size for a compiled kernel: at most the programs resident at once."""
        if self.gpu is None:
            return 1
        kernel._init_handles()  # Triton learns the kernel's register count by loading it.
        resident = self.gpu.resident_programs(self.warps, kernel.n_regs, kernel.metadata.shared)
        return min(resident, self.most_programs)


def plan_launch(
    gpu: Gpu | None, width: int, ratings: int, run_length: int, lanes: int | None, warps: int | None
) -> Launch:
    """Plan the SGD kernel's launch. `lanes` and `warps` are the user's settings, or None."""
    columns, runs = triton.next_power_of_2(width), ratings // run_length
    tuned = {"warps": INTERPRETED_WARPS}
    if gpu is not None:
        tuned = json.loads(LAUNCH_TABLE.read_text()).get(f"sm_{gpu.arch}", {}).get(str(columns), {})
    warps = warps or tuned.get("warps", triton.cdiv(columns, VALUES_PER_WARP))
    steps = max(CHUNK_STEPS, triton.next_power_of_2(run_length))
    most_lanes = warps * max(FEWEST_LANES, RATINGS_PER_WARP // steps)
    tile_lanes = max(1, min(most_lanes, warps * VALUES_PER_WARP // columns))
    if lanes is None:
        lanes = int(MOST_IN_FLIGHT * runs)
        if gpu is not None and "lanes_per_multiprocessor" in tuned:
            lanes = min(lanes, gpu.multiprocessors * tuned["lanes_per_multiprocessor"])
    tiles = max(1, min(steps // run_length, runs // tile_lanes // FEWEST_CHUNKS))
    return Launch(gpu, columns, tile_lanes, tiles, steps, warps, max(1, lanes // tile_lanes))


def plan_ranking_launch(
    gpu: Gpu | None, width: int, pairs: int, lanes: int | None, warps: int | None
) -> Launch:
    """Plan the ranking kernel's launch, in which a lane is one pair.

    `lanes` and `warps` are the user's settings, or None.
    """
    columns = max(SMALLEST_SIDE, triton.next_power_of_2(width))
    arch = gpu.arch if gpu else VECTOR_ATOMICS_ARCH
    values = RANKING_VALUES // (1 if arch >= TENSOR_CORES_ARCH else 4)
    tile_lanes = max(SMALLEST_SIDE, min(MOST_PAIRS, values // columns))
    # Adding a word at a time takes registers, which leaves room for fewer rows.
    block = min(tile_lanes, SMALLEST_SIDE * (2 if arch >= VECTOR_ATOMICS_ARCH else 1))
    programs = max(1, (lanes or int(MOST_IN_FLIGHT * pairs)) // tile_lanes)
    return Launch(gpu, columns, tile_lanes, 1, 1, warps or RANKING_WARPS, programs, block)


class TopLaunch(NamedTuple):
    constants: tuple[int, int, Stored, Stored]  # the kernel's last arguments
    grid: tuple[int, int]  # blocks of queries, and stretches of items
    stretch: int  # items in each
    warps: int


def plan_top_n(queries: DeviceMatrix, items: DeviceMatrix, n: int) -> TopLaunch:
    """Plan the top-N kernel's launch.

    If the queries alone would leave the GPU idle, the items are cut into stretches, and each block
    of queries gets a program for each stretch.
    """
    gpu = None if INTERPRETED else active_gpu()
    depth = min(max(SMALLEST_SIDE, triton.next_power_of_2(items.width)), TOP_DEPTH)
    size, warps = TOP_QUERIES, TOP_WARPS
    if gpu and gpu.arch < TENSOR_CORES_ARCH:  # Each thread holds its rows' whole depth.
        depth, size, warps = SMALLEST_SIDE, SMALLEST_SIDE, 4
    elif items.width > depth or (gpu and gpu.arch != VECTOR_ATOMICS_ARCH):
        depth = min(depth, TOP_DEPTH // 2)  # Only sm_90 multiplies straight from shared memory.
        if (queries.present | items.present) - {Format.FP16}:  # Other rows are converted first.
            depth = min(depth, TOP_DEPTH // 4)
    stored = (
        Stored(x.width, depth, *(format in x.present for format in Format))
        for x in (queries, items)
    )
    constants = size, max(SMALLEST_SIDE, triton.next_power_of_2(n)), next(stored), next(stored)
    blocks, count = triton.cdiv(len(queries.places), size), len(items.places)
    wanted = TOP_PROGRAMS * (gpu.multiprocessors if gpu else 1)
    stretches = max(1, min(wanted // blocks, count // SHORTEST_STRETCH))
    stretch = WORD.value * triton.cdiv(count, stretches * WORD.value)
    return TopLaunch(constants, (blocks, triton.cdiv(count, stretch)), stretch, warps)


def launch_options(warps: int, *, large: bool = False) -> dict[str, Any]:
    """Return the keyword options for a kernel launch.

    A `large` kernel is allowed as many registers as possible. Left to choose, the assembler would
    spill from it in order to fit in more warps.
    """
    registers = min(MOST_REGISTERS, REGISTER_FILE // (WARP * warps)) if large else None
    return {"num_warps": warps, "maxnreg": registers, "enable_fp_fusion": True}
