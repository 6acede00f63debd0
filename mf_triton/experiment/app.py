"""The Hydra application: from a command line to jobs."""

import gc
import math
import operator
import os
import re
import signal
import sys
import traceback
from collections.abc import Iterator
from contextlib import chdir, contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, cast

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from mf_triton.errors import UserError, warn
from mf_triton.experiment import children, overrides, sweep, torchrun
from mf_triton.experiment.costs import cost_of
from mf_triton.experiment.folder import continued, finished_metrics
from mf_triton.experiment.signals import StoppedAfterFinishing, terminate
from mf_triton.limits import check_limits
from mf_triton.runs import Run, shown
from mf_triton.settings import RECIPES, VARIANTS, WARM_SPEED_UP, DatasetSettings, Settings
from mf_triton.tracking import passwords
from mf_triton.training.checkpoints import read_header
from mf_triton.training.methods.custom import find_policy

# A wheel has `conf` inside the package; a checkout has it next to the package.
_PACKAGE = Path(__file__).resolve().parents[1]
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"


def _epochs(usual: int, warm_start: str | None) -> int:
    """Return a recipe's epochs: fewer after a warm start, when the learning rate decays faster."""
    return math.ceil(usual / WARM_SPEED_UP) if warm_start else usual


def _register_configs() -> None:
    """Give Hydra the schema, the recipes and the variants of methods, from `settings.py`."""
    OmegaConf.register_new_resolver("fewer_if_warm", _epochs, replace=True)
    OmegaConf.register_new_resolver("plus", operator.add, replace=True)
    store = ConfigStore.instance()
    store.store("schema", Settings)
    for name, recipe in RECIPES.items():
        epochs = f"${{fewer_if_warm:{recipe.epochs},${{warm_start}}}}"
        store.store(name, asdict(recipe) | {"epochs": epochs}, group="recipes")
    for name, variant in VARIANTS.items():
        store.store(name, variant, group="method")


_register_configs()  # on import, since a launcher's processes resolve their own configs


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
    overrides.check_keys(arguments)
    arguments = overrides.without_passwords(arguments)
    if (folder := overrides.given(arguments).get("resume", "null")) != "null":
        if sweep.is_sweep(resumed := Path(folder).expanduser()):
            arguments = sweep.resuming(arguments, resumed)
        else:
            arguments = overrides.continuing(arguments, resumed, read_header(folder)["settings"])
    else:
        arguments = overrides.for_studies(overrides.for_ranking(arguments))
    if "job" in arguments or "--cfg=job" in arguments:  # The first is `--cfg job`.
        arguments = [*arguments, "--resolve"]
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
        swept = sweep.open_folder()
        sweep.close(aborted="KILLED" if isinstance(error, KeyboardInterrupt) else "FAILED")
        if swept and isinstance(error, KeyboardInterrupt):
            raise sweep.stopped(error, swept) from None
        if isinstance(error, _Refusal):
            raise error.args[0] from None
        if isinstance(error, HydraException | OmegaConfBaseException):
            raise overrides.explain(error) from error
        if isinstance(error, RuntimeError) and "submitit" in sys.modules:  # as all of its are
            reason = str(error).strip().partition("\n")[0]
            raise UserError(f"The launcher could not finish the sweep: {reason}") from error
        raise
    sweep.close(arguments=arguments)


def _job(config: DictConfig) -> float:
    """Run one job for Hydra, in the folder of the command, from which all relative paths start."""
    with chdir(HydraConfig.get().runtime.cwd):
        return _measure(config)


def _measure(config: DictConfig) -> float:
    """Run one job, and return its validation metric for a sweeper to optimise.

    It is negated if need be, so that the sweeper's direction leads to the best. The result is NaN
    if there is no validation metric, and infinitely bad if a sweep's job fails.
    """
    settings, context = cast(Settings, OmegaConf.to_object(config)), HydraConfig.get()
    settings.tracking.uri = settings.tracking.uri and passwords.hide(settings.tracking.uri)
    try:
        settings.dataset = _with_files_of_fold(settings.dataset, config)
    except UserError as error:
        raise _Refusal(error) from error
    configuration = {
        "config.yaml": OmegaConf.to_yaml(config, resolve=True),
        "hydra.yaml": OmegaConf.to_yaml({"hydra": context}),
        "overrides.yaml": OmegaConf.to_yaml(context.overrides.task),
    }
    run = Run(settings, Path(context.runtime.output_dir), configuration=configuration)
    if context.mode != RunMode.MULTIRUN:
        try:
            # One allocation may run several commands, so only a requeued one resumes.
            run = replace(run, launch=os.environ.get("SLURM_JOB_ID"))
            if os.environ.get("SLURM_RESTART_COUNT", "0") != "0":
                run = continued(run)
            cost = _execute(run)
            if settings.resume:
                sweep.refresh(run)
            return cost
        except (UserError, OSError, MemoryError) as error:
            raise _Refusal(error) from error
    try:
        run = children.as_child(run, context)
    except UserError as error:
        raise _Refusal(error) from error
    wants_negated = "maximize" in str(context.sweeper.get("direction"))
    earlier = children.earlier_result(run)
    if earlier is None:
        cost = _execute_child(children.record_start(run))
    else:
        cost = cost_of(run, earlier) if earlier else math.inf
    return -cost if wants_negated else cost


def _execute_child(run: Run) -> float:
    """Run a job of a sweep, from any checkpoint that it has. Its failure must not stop the rest."""
    try:
        cost = _execute(continued(run))
    except StoppedAfterFinishing:
        children.record_finish(run)
        raise
    except Exception as error:
        if not isinstance(error, UserError | OSError | MemoryError):
            traceback.print_exc()
        children.record_failure(run, error)
        return math.inf
    children.record_finish(run)
    return cost


def _with_files_of_fold(data: DatasetSettings, config: DictConfig) -> DatasetSettings:
    """Return the settings of one pair of files, if `dataset.fold` chooses among several pairs."""
    paths = {key: getattr(data, key) for key in ("path", "test_path")}
    typed: Any = OmegaConf.to_container(config.dataset)
    has_fold = [bool(re.search(r"\{(dataset\.|\.)?fold\}", typed[key] or "")) for key in paths]
    if not any(has_fold):
        return data
    if data.fold is None or not all(has_fold):
        raise UserError(
            "{fold} must be in both dataset.path and test_path, and needs dataset.fold."
        )
    files = {key: path.replace("{fold}", str(data.fold)) for key, path in paths.items()}
    return replace(data, fold=None, **files)


def check(settings: Settings) -> None:
    """Raise a `UserError` if the settings are invalid, or name a policy that cannot be loaded."""
    check_limits(settings)
    if settings.method.policy:
        find_policy(settings.method.policy)


def _execute(run: Run) -> float:
    """Run a job in this process or on several workers. Returns what `Job.execute` does."""
    check(run.settings)
    if metrics := finished_metrics(run):
        print(
            f"The run in {shown(run.folder)} has finished, and is left as it is.", file=sys.stderr
        )
        return cost_of(run, metrics)
    if run.settings.distributed.mode != "none" or torchrun.is_worker():
        from mf_triton.experiment.workers import run_distributed

        return run_distributed(run)

    if (run.settings.distributed.workers or 1) > 1:
        warn("distributed.workers has no effect without a mode, such as distributed=gasgd.")
    with _uncollected():
        from mf_triton.experiment.job import run_job

    return run_job(run)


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
