"""What `helpers.WARM` imports once, for all the processes that it forks."""

import gc

gc.set_threshold(200_000)  # as the command line does

import mlflow.pyfunc  # noqa: E402, F401
import mlflow.store.tracking.sqlalchemy_store  # noqa: E402, F401

import mf_triton.experiment.app  # noqa: E402, F401
import mf_triton.experiment.workers  # noqa: E402, F401
import mf_triton.kernels.cpu.backend  # noqa: E402, F401
