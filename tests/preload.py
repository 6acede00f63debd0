"""What `helpers.WARM` imports once, for all the processes that it forks."""

import gc
from importlib import import_module

gc.set_threshold(200_000)  # as the command line does
for name in (
    "experiment.app",
    "experiment.workers",
    "ops.cpu.backend",
    "reports.figures",
    "tracking.logged_model",
):
    import_module(f"mf_triton.{name}")
import_module("mlflow.store.tracking.sqlalchemy_store")
import_module("numba.core.registry").cpu_target.target_context.refresh()
gc.freeze()
