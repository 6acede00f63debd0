"""The Hydra application: from a command line to jobs."""

import gc
import math
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import chdir, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import cast

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from mf_triton.errors import UserError, warn
from mf_triton.experiment import isolation, overrides, sweep, torchrun
from mf_triton.experiment.folder import continued
from mf_triton.experiment.signals import terminate
from mf_triton.methods.custom import find_policy
from mf_triton.runs import Run
from mf_triton.settings import RECIPES, Settings, check_loss, validate
from mf_triton.tasks import task_for
from mf_triton.tracking import passwords
from mf_triton.tracking.helper import early_client
from mf_triton.training.checkpoints import read_header

# A wheel has `conf` inside the package; a checkout has it next to the package.
_PACKAGE = Path(__file__).resolve().parents[1]
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"


class _Refusal(BaseException):
    """A wrapper that carries a job's error past Hydra's exception handler.

    Hydra would otherwise print its list of overrides before the message.
    """


def train(arguments: list[str]) -> None:
    """Run the job or the sweep that the command-line arguments describe.

    Under torchrun only rank 0 reads them, and calls the other workers for each job.
    """
    if not torchrun.is_worker():
        return _run_hydra(arguments)
    from mf_triton.experiment import workers

    if torchrun.is_follower():
        return workers.follow()
    try:
        _run_hydra(torchrun.adapt(arguments))
    except UserError as error:
        print(f"Error: {error}", file=sys.stderr, flush=True)  # torchrun kills us once others exit.
        workers.dismiss(failed=True)
        sys.exit(1)
    workers.dismiss(failed=False)


def _run_hydra(arguments: list[str]) -> None:
    store = ConfigStore.instance()
    store.store("schema", Settings)
    for name, recipe in RECIPES.items():
        store.store(name, asdict(recipe), group="recipes")
    overrides.check_keys(arguments)
    arguments = overrides.without_passwords(arguments)
    if (folder := overrides.given(arguments).get("resume", "null")) != "null":
        saved = read_header(folder)["settings"]
        arguments = overrides.continuing(arguments, Path(folder).expanduser(), saved)
    else:
        arguments = overrides.for_studies(
            overrides.for_warm_start(overrides.for_ranking(arguments))
        )
    if chosen := overrides.given(arguments).get("hydra.sweep.dir"):
        sweep.refuse_folder(Path(chosen))
    sys.argv[1:] = overrides.quote_text(
        sorted(arguments, key=lambda text: text not in ("-m", "--multirun"))
    )
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then re-raises errors, so we can reword them.
    signal.signal(signal.SIGTERM, terminate)
    try:
        overrides.check_sweep(sys.argv[1:])
        hydra.main(str(CONF), "config", version_base="1.3")(_job)()
    except BaseException as error:
        sweep.close(aborted="KILLED" if isinstance(error, KeyboardInterrupt) else "FAILED")
        if isinstance(error, _Refusal):
            raise error.args[0] from None
        if isinstance(error, HydraException | OmegaConfBaseException):
            raise overrides.explain(error) from error
        raise
    sweep.close(arguments=arguments)


def _job(config: DictConfig) -> float:
    """Run one job for Hydra, in the folder of the command, from which all relative paths start."""
    with chdir(HydraConfig.get().runtime.cwd):
        return _measure(config)


def _measure(config: DictConfig) -> float:
    """Run one job, and return its validation metric for a sweeper to optimise.

    A metric that is better when higher is negated, unless the sweeper maximises. The result is NaN
    if there is no validation metric, and infinitely bad if a sweep's job fails.
    """
    settings, context = cast(Settings, OmegaConf.to_object(config)), HydraConfig.get()
    settings.tracking.uri = settings.tracking.uri and passwords.hide(settings.tracking.uri)
    configuration = {
        "config.yaml": OmegaConf.to_yaml(config),
        "hydra.yaml": OmegaConf.to_yaml({"hydra": context}),
        "overrides.yaml": OmegaConf.to_yaml(context.overrides.task),
    }
    run = Run(settings, Path(context.runtime.output_dir), configuration=configuration)
    if context.mode != RunMode.MULTIRUN:
        if os.environ.get("SLURM_RESTART_COUNT", "0") != "0":
            run = continued(run)
        try:
            cost = _execute(run)
            if settings.resume:
                sweep.refresh(run)
            return cost
        except (UserError, OSError, MemoryError) as error:
            raise _Refusal(error) from error
    if "BasicSweeper" not in context.sweeper._target_ and not settings.dataset.valid_fraction:
        message = (
            "Tuning goes by the validation metric, and never looks at the test set. "
            "There is no validation part: set dataset.valid_fraction, say to 0.1."
        )
        raise _Refusal(UserError(message))
    run = sweep.as_child(run, context)
    maximises = task_for(settings.train).sign < 0 and "maximize" in str(
        context.sweeper.get("direction")
    )
    try:
        check(run.settings)
        is_alone = settings.distributed.mode == "none" and not torchrun.is_worker()
        cost = isolation.run_isolated(_execute, run) if is_alone else _execute(run)
        sweep.record_finish(run)
    except UserError as error:
        sweep.record_failure(run, error)
        cost = math.inf
    return -cost if maximises else cost


def check(settings: Settings) -> None:
    """Raise a `UserError` if the settings are invalid, or name a policy that cannot be loaded."""
    validate(settings)
    check_loss(settings)
    if settings.method.policy:
        find_policy(settings.method.policy)


def _execute(run: Run) -> float:
    """Run a job in this process or on several workers. Returns what `Job.execute` does."""
    check(run.settings)
    if run.settings.distributed.mode != "none" or torchrun.is_worker():
        from mf_triton.experiment.workers import run_distributed

        return run_distributed(run)

    if (run.settings.distributed.workers or 1) > 1:
        warn("distributed.workers has no effect without a mode, such as distributed=gasgd.")
    with early_client(is_needed=run.settings.tracking.enabled) as client:
        with _uncollected():
            from mf_triton.experiment.job import run_job

        return run_job(run, client)


@contextmanager
def _uncollected() -> Iterator[None]:
    """Pause garbage collection during a block of imports.

    Imports create a million long-lived objects, which the collector need not scan.
    """
    gc.disable()
    try:
        yield
    finally:
        if not gc.get_freeze_count():
            gc.freeze()
            gc.unfreeze()  # Unfreezing moves the objects to the oldest generation.
        gc.enable()
