"""The GPU, as Triton's active driver describes it. Nothing else asks which GPU there is."""

from dataclasses import dataclass
from subprocess import CalledProcessError

import torch
import triton

OLDEST_ARCH = 75  # Turing, such as the T4
TENSOR_CORES_ARCH = 80  # Triton does not use tensor cores before this architecture.
VECTOR_ATOMICS_ARCH = 90  # Before this architecture, an atomic adds only one 32-bit word.
WARP = 32  # threads

# From NVIDIA's occupancy tables: the most warps and programs on a multiprocessor, by architecture.
RESIDENT_LIMITS = {75: (32, 16), 80: (64, 32), 89: (48, 24), 90: (64, 32), 100: (64, 32)}
USUAL_RESIDENT_LIMITS = 48, 16  # those of sm_86; no later card has lower limits
SCHEDULERS = 4  # on a multiprocessor; each has its own share of the registers
REGISTER_UNIT = 8  # a thread is given registers in multiples of this
RESERVED_SHARED = 1024  # bytes of shared memory that CUDA takes for each program


class NoGpuError(Exception):
    """The kernels cannot run here. The message completes "backend=triton needs ..."."""


@dataclass(frozen=True)
class Gpu:
    device: torch.device
    arch: int  # the compute capability, such as 90
    multiprocessors: int
    registers: int  # of a multiprocessor
    shared_bytes: int  # the most that one program may have

    def resident_programs(self, warps: int, registers: int, shared_bytes: int) -> int:
        """Return how many programs the GPU can run at once.

        `registers` is the number for each thread, and `shared_bytes` is each program's shared
        memory.
        """
        most_warps, most_programs = RESIDENT_LIMITS.get(self.arch, USUAL_RESIDENT_LIMITS)
        warp_registers = WARP * REGISTER_UNIT * triton.cdiv(registers, REGISTER_UNIT)
        by_registers = self.registers // SCHEDULERS // warp_registers * SCHEDULERS
        by_memory = (self.shared_bytes + RESERVED_SHARED) // (shared_bytes + RESERVED_SHARED)
        each = min(min(most_warps, by_registers) // warps, by_memory, most_programs)
        return self.multiprocessors * each


def active_gpu() -> Gpu:
    """Return the GPU that a launch would use. Raise `NoGpuError` if the kernels cannot run."""
    try:
        driver = triton.runtime.driver.active  # The first use builds Triton's C launcher.
    except (RuntimeError, AssertionError, OSError, CalledProcessError) as error:
        if not torch.cuda.is_available():
            raise NoGpuError("an NVIDIA GPU, and PyTorch finds none") from error
        raise NoGpuError(
            "libcuda, a C compiler and Python.h (on Debian, gcc and python3-dev), and Triton "
            f"could not build its launcher: {error}"
        ) from error
    target = driver.get_current_target()
    if target.backend != "cuda":
        raise NoGpuError(f"an NVIDIA GPU, and this one is {target.arch} ({target.backend})")
    if target.arch < OLDEST_ARCH:
        raise NoGpuError(f"a GPU of sm_{OLDEST_ARCH} or later, and this one is sm_{target.arch}")
    card = driver.utils.get_device_properties(driver.get_current_device())
    limits = (card[name] for name in ("multiprocessor_count", "max_num_regs", "max_shared_mem"))
    return Gpu(driver.get_active_torch_device(), target.arch, *limits)
