"""What a sweep needs when Optuna chooses its jobs: a fair target, new trials, and one winner."""

import json
import math
import secrets
import shlex
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf, flag_override

from mf_triton.errors import UserError
from mf_triton.experiment.overrides import given, quoted
from mf_triton.reports.finding import started_jobs
from mf_triton.runs import short_name
from mf_triton.settings import Settings, flatten

TUNED_FILE = "optimization_results.yaml"
# The starts of the keys that decide which rows are held out, or how they are judged.
_OF_THE_TARGET = ("seed", "dataset", "train.top_n", "train.unseen", "train.horizon")


def is_tuning(sweeper: DictConfig) -> bool:
    return "BasicSweeper" not in sweeper._target_


def _is_of_the_target(key: str) -> bool:
    return key.startswith(_OF_THE_TARGET) and not key.endswith("_features")


def check_target(settings: Settings, sweep: dict[str, Any]) -> None:
    """Raise unless all trials will be judged on one validation part, in one way."""
    if unlike := sweep.get("unlike_study"):
        raise UserError(
            f"The stored study has trials with another {unlike[0]}, whose scores cannot be ranked "
            "with these. Give hydra.sweeper.storage another file."
        )
    if not settings.dataset.valid_fraction:
        raise UserError(
            "Tuning goes by the validation metric, and never looks at the test set. "
            "There is no validation part: set dataset.valid_fraction, say to 0.1."
        )
    for key in sweep["keys"]:
        if _is_of_the_target(key):
            raise UserError(
                f"Tuning would search {key} for the luckiest validation score. Give it one value, "
                "and afterwards compare the best settings in a plain sweep, such as -m seed=0,1,2."
            )


def prepare_study(config: DictConfig, sweep: dict[str, Any], folder: Path) -> None:
    """Set the sweeper to draw the trials that `sweep` has yet to run, and note its place there.

    A study in memory is replayed from its seed, and its finished jobs answer at once. A stored one
    draws from another seed as it grows, or it would begin with the same trials each time.
    """
    hydra, sweeper, stored = config.hydra, config.hydra.sweeper, 0
    with flag_override(hydra, "readonly", False):
        if sweeper.get("storage"):
            study = _stored_study(sweeper)
            stored = len(study.trials)
            sweep["unlike_study"] = _unlike(study, config)
            if "first_trial" in sweep:
                _continue(study, hydra, sweep, folder)
        sweep.setdefault("first_trial", stored)
        if "seed" in sweeper.get("sampler", {}):
            chosen = sweeper.sampler.seed
            sweep.setdefault("seed", secrets.randbits(31) if chosen is None else chosen)
            sweeper.sampler.seed = sweep["seed"] + stored


def _stored_study(sweeper: DictConfig) -> Any:
    import optuna

    # Optuna 2 leaves a new database's version uncommitted under SQLAlchemy 2.
    optuna.storages.RDBStorage(sweeper.storage, engine_kwargs={"isolation_level": "AUTOCOMMIT"})
    direction = getattr(sweeper.direction, "name", sweeper.direction)
    return optuna.create_study(
        sweeper.storage, study_name=sweeper.study_name, direction=direction, load_if_exists=True
    )


def _unlike(study: Any, config: DictConfig) -> list[str]:
    """Return the settings in which a stored study's trials were judged otherwise than these.

    A new study is told its own.
    """
    chosen: Any = OmegaConf.to_container(
        OmegaConf.masked_copy(config, ["seed", "dataset", "train"])
    )
    own = {k: x for k, x in flatten(chosen).items() if _is_of_the_target(k) and "cache_" not in k}
    target = {"train": config.hydra.runtime.choices.train} | own
    if not any(trial.state.name == "COMPLETE" for trial in study.trials) or not study.user_attrs:
        study.set_user_attr("target", target)
    earlier = study.user_attrs.get("target", {})
    return [key for key, value in target.items() if earlier.get(key, value) != value]


def _continue(study: Any, hydra: DictConfig, sweep: dict[str, Any], folder: Path) -> None:
    """Skip the trials that a stored study has, and queue those that were started but not told."""
    from optuna.trial import TrialState

    trials = study.trials[sweep["first_trial"] :]
    sweep["first_job"] = done = sum(trial.state == TrialState.COMPLETE for trial in trials)
    for trial in (x for x in trials if x.state == TrialState.RUNNING):
        study.tell(trial.number, state=TrialState.FAIL)
    jobs = started_jobs(folder)
    for job in sorted((x for x in jobs if x["number"] >= done), key=lambda x: x["number"]):
        study.enqueue_trial({key: _parsed(text) for key, text in job["asked"].items()})
    hydra.sweeper.n_trials -= done
    subdir = quoted(f"${{plus:${{hydra.job.num}},{done}}}")
    hydra.overrides.hydra.insert(0, f"hydra.sweep.subdir={subdir}")


def _parsed(text: str) -> Any:
    with suppress(ValueError):
        return json.loads(text.lower())
    return text


def winner(folder: Path) -> dict[str, Any]:
    """Return the best trial's settings and validation metric, or {} if there is none."""
    if not (folder / TUNED_FILE).exists():
        return {}
    tuned: Any = OmegaConf.load(folder / TUNED_FILE)
    if not math.isfinite(tuned.best_value):  # Every trial failed.
        return {}
    return {"settings": dict(tuned.best_params), "metric": abs(tuned.best_value)}


def announcement(best: dict[str, Any], arguments: Sequence[str], base: list[str]) -> str:
    """Return the best settings that tuning found, and a command that trains with them again."""
    settings = [f"{key}={value}" for key, value in best["settings"].items()]
    others = ("experiment", "hydra", "-m", "--multirun", *(f"{key}=" for key in best["settings"]))
    kept = [text for text in arguments if not text.lstrip("+").startswith(others)]
    kept = [text for text in base if text.partition("=")[0] not in given(kept)] + kept
    return (
        f"Best: {short_name(best['settings'])}, with a validation metric of {best['metric']:.4f}. "
        f"To train it again:\n  mf-triton {shlex.join([*kept, *settings])}"
    )
