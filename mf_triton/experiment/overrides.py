"""Rewriting the command line before Hydra parses it, and explaining Hydra's errors."""

import json
import re
import shlex
from dataclasses import asdict
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString, Transformer
from hydra.errors import MissingConfigException, OverrideParseException
from omegaconf import OmegaConf

from mf_triton.errors import UserError, suggestion
from mf_triton.settings import Settings, flatten, validate
from mf_triton.tracking import passwords

# Settings whose values are free text, which Hydra's grammar would reject or turn into numbers.
_TEXT = re.compile(
    r".*(path|dir|_column|delimiter|time_format|test_from|_features|event_weights)"
    r"|resume|warm_start|tracking\.(uri|experiment|run_name)"
)
_KEYS = [*flatten(asdict(Settings())), "method", "dataset", "train", "distributed", "experiment"]
STUDIES = ("methods", "ablation", "lookup", "sensitivity")
_CHOICES = {"method": "method.name", "dataset": "dataset.name", "distributed": "distributed.mode"}


def given(arguments: list[str]) -> dict[str, str]:
    """Return the KEY=VALUE arguments as a dictionary, with any quotes taken off the values."""
    pairs = (argument.lstrip("+").split("=", 1) for argument in arguments if "=" in argument)
    return {key: value[1:-1] if _is_quoted(value) else value for key, value in pairs}


def _is_quoted(value: str) -> bool:
    return len(value) > 1 and value[0] == value[-1] and value[0] in "'\""


def quoted(text: Any) -> str:
    """Return the text in single quotes, escaped for Hydra's override grammar."""
    return QuotedString(str(text), Quote.single).with_quotes()


def quote_text(arguments: list[str]) -> list[str]:
    """Return the arguments with free-text values quoted, so that Hydra takes them as typed.

    In a sweep, commas outside braces still separate the values, unless the whole text is an
    existing path.
    """
    chosen, mended = given(arguments), []
    is_preset = chosen.get("experiment") in (*STUDIES, "tune")
    sweeping = is_preset or bool({"-m", "--multirun"} & set(arguments))
    for argument in arguments:
        key, equals, value = argument.partition("=")
        if equals and key[:1] != "-" and _TEXT.fullmatch(key) and not _is_quoted(value):
            is_list = sweeping and value != "," and not Path(value).exists() and "hydra." not in key
            values = re.split(r",(?![^{]*\})", value) if is_list else [value]
            texts = (x if x == "null" or _is_quoted(x) else quoted(x) for x in values)
            argument = f"{key}={','.join(texts)}"
        mended.append(argument)
    return mended


def continuing(arguments: list[str], folder: Path, saved: dict[str, Any]) -> list[str]:
    """Return the arguments that resume the run in `folder`.

    Its `saved` settings are added as overrides, except for those that `arguments` gives anew.
    """
    keys = {_CHOICES.get(key, key) for key in given(arguments)} | {"resume"}
    restored = [
        f"{key}={quoted(value) if isinstance(value, str) else json.dumps(value)}"
        for key, value in flatten(saved).items()
        if key not in keys and key.partition(".")[0] not in keys
    ]
    place = [] if "hydra.run.dir" in keys else [f"hydra.run.dir={quoted(folder)}"]
    return [*arguments, *restored, *place]


def without_passwords(arguments: list[str]) -> list[str]:
    """Return the arguments with any password in `tracking.uri` masked.

    Hydra's arguments are written into the run's folder, where a password must not appear.
    """
    uris = (given([text]).get("tracking.uri", "") for text in arguments)
    return [
        text.replace(uri, passwords.hide(uri)) for text, uri in zip(arguments, uris, strict=True)
    ]


def for_ranking(arguments: list[str]) -> list[str]:
    """Return the arguments with `train=ranking` if they name a ranking loss and no recipe.

    Hydra's choice of a config cannot depend on a setting.
    """
    chosen = given(arguments)
    is_implied = "train" not in chosen and "squared" not in chosen.get("train.loss", "squared")
    return ["train=ranking", *arguments] if is_implied else arguments


def for_studies(arguments: list[str]) -> list[str]:
    """Return the arguments with a sweep over five folds added, for a study on MovieLens.

    That is how the paper cross-validates MovieLens. A split that the user gave is kept instead.
    """
    chosen = given(arguments)
    splits = {f"dataset.{key}" for key in ("split", "fold", "folds", "test_fraction", "test_from")}
    datasets = chosen.get("dataset", "").split(",")
    if (
        chosen.get("experiment") in STUDIES
        and all(x.startswith("ml") for x in datasets)
        and not splits & chosen.keys()
        and chosen.get("train") != "next"
    ):
        return [*arguments, "dataset.fold=0,1,2,3,4"]
    return arguments


def check_keys(arguments: list[str]) -> None:
    """Raise a `UserError`, with a suggestion, if an argument names an unknown setting."""
    for key in given(arguments):
        if key not in _KEYS and not key.startswith(("hydra", "-", "~")):
            by_ending = [known for known in _KEYS if known.endswith("." + key)]
            hint = f" Did you mean {by_ending[0]}?" if by_ending else suggestion(key, _KEYS)
            raise UserError(f"There is no setting {key}.{hint} `--cfg job` lists them all.")


def check_sweep(arguments: list[str]) -> None:
    """Validate every swept value now, so that a bad one fails before any job has run."""
    typed = [text for text in arguments if text.partition("=")[0] in flatten(asdict(Settings()))]
    for override in OverridesParser.create().parse_overrides(typed):
        for value in (
            override.sweep_iterator(Transformer.encode) if override.is_discrete_sweep() else ()
        ):
            config = OmegaConf.structured(Settings)
            OmegaConf.update(config, override.key_or_group, value)
            validate(OmegaConf.to_object(config))


def explain(error: BaseException) -> UserError:
    """Return a `UserError` that restates an error from Hydra or OmegaConf in the user's terms."""
    if isinstance(error, MissingConfigException) and error.options and error.missing_cfg_file:
        group, _, choice = error.missing_cfg_file.rpartition("/")
        hint = suggestion(choice, error.options)
        if group == "hydra/launcher" or choice == "optuna":
            hint += " The extras `parallel`, `slurm` and `tune` bring joblib, submitit and Optuna."
        return UserError(f"{group}={choice} is not one of {', '.join(error.options)}.{hint}")
    if isinstance(error, OverrideParseException):
        key, equals, value = error.override.partition("=")
        if not equals:
            return UserError(
                f"{key} is not of the form KEY=VALUE. Put a value with spaces in quotes."
            )
        mended = shlex.quote(f"{key}={json.dumps(value, ensure_ascii=False)}")
        return UserError(f"Cannot parse {error.override}. Quote it: {mended}")
    if str(error).startswith("Ambiguous value"):
        return UserError(f"{str(error).splitlines()[0]}. To sweep over several values, add -m.")
    causes = []
    for part in filter(None, (error, error.__cause__)):
        lines = [line.strip() for line in str(part).splitlines() if line.strip()]
        causes += lines[: 2 if lines and lines[0].endswith(":") else 1]
        causes += [f"the key is {x[10:]}" for x in lines if x.startswith("full_key: ")]
    return UserError(": ".join(dict.fromkeys(cause.rstrip(":") for cause in causes)))
