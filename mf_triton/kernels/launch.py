"""How many lanes to run, in tiles of what shape, for this GPU and this much data."""

import json
from dataclasses import dataclass
from pathlib import Path

import torch
import triton

# Written by the GPU benchmark: {GPU name: {tile columns: {"warps", "lanes_per_multiprocessor"}}}.
LAUNCH_TABLE = Path(__file__).with_name("launch_table.json")

VALUES_PER_WARP = 512  # 16 values of each tile a thread, which leaves registers for the rest
MOST_TILE_LANES = 64
DEFAULT_WARPS = 4
RESIDENT_WARPS = 16  # on a multiprocessor, at up to 128 registers a thread
MOST_IN_FLIGHT = 0.02  # of all ratings; past this, stale rows start to cost accuracy


@dataclass(frozen=True)
class Launch:
    columns: int
    tile_lanes: int
    warps: int
    programs: int

    @property
    def lanes(self) -> int:
        return self.tile_lanes * self.programs


def plan_launch(
    device: torch.device, width: int, runs: int, lanes: int | None, warps: int | None
) -> Launch:
    """A launch for about so many runs. `lanes` and `warps` are the user's choice, if any."""
    columns = triton.next_power_of_2(width)
    tuned, multiprocessors = {}, 0  # The interpreter runs one program at a time.
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        tuned = json.loads(LAUNCH_TABLE.read_text()).get(gpu.name, {}).get(str(columns), {})
        multiprocessors = gpu.multi_processor_count
    warps = warps or tuned.get("warps", DEFAULT_WARPS)
    tile_lanes = max(1, min(MOST_TILE_LANES, warps * VALUES_PER_WARP // columns))
    if lanes is None:
        resident = tuned.get("lanes_per_multiprocessor", tile_lanes * RESIDENT_WARPS // warps)
        lanes = min(multiprocessors * resident, int(MOST_IN_FLIGHT * runs))
    return Launch(columns, tile_lanes, warps, max(1, lanes // tile_lanes))
