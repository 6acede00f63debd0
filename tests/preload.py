"""What `helpers.WARM` imports once, for all the processes that it forks."""

import mf_triton.experiment.preload
import mf_triton.experiment.workers
import mf_triton.kernels.cpu.backend  # noqa: F401
