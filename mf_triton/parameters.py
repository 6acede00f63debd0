"""The estimator's parameters, and how they map to and from `Settings`."""

import inspect
from dataclasses import asdict, replace
from typing import Any, Self

import numpy as np

from mf_triton.errors import UserError, check_choice, suggestion, warn
from mf_triton.limits import check_limits
from mf_triton.settings import (
    METHODS,
    RECIPES,
    VARIANTS,
    MethodSettings,
    Settings,
    TrainSettings,
    check_names,
)
from mf_triton.training.methods.custom import Policy, name_of

_SHARED = ("precision", "backend", "threads", "seed")
_FROM_RECIPE = (
    "factors",
    "epochs",
    "lr",
    "decay",
    "reg",
    "biases",
    "schedule",
    "run_length",
    "conflicts",
    "patience",
)


class Parameters:
    """The estimator's constructor and parameters.

    As in scikit-learn, the constructor only stores its arguments, and `fit` validates them.
    """

    def __init__(
        self,
        method: str | type[Policy] = MethodSettings.name,
        *,
        precision: str = Settings.precision,
        recipe: str = "default",
        factors: int | None = None,
        epochs: int | None = None,
        lr: float | None = None,
        decay: float | None = None,
        reg: float | None = None,
        biases: bool | None = None,
        schedule: str | None = None,
        run_length: int | None = None,
        conflicts: str | None = None,
        patience: int | None = None,
        method_options: dict[str, Any] | None = None,
        train_options: dict[str, Any] | None = None,
        backend: str = Settings.backend,
        threads: int | None = None,
        seed: int = Settings.seed,
    ) -> None:
        self.method, self.precision, self.recipe = method, precision, recipe
        self.factors, self.epochs, self.lr, self.decay, self.reg = factors, epochs, lr, decay, reg
        self.biases, self.schedule, self.run_length = biases, schedule, run_length
        self.conflicts, self.patience = conflicts, patience
        self.method_options, self.train_options = method_options, train_options
        self.backend, self.threads, self.seed = backend, threads, seed

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _DEFAULTS}

    def set_params(self, **params: Any) -> Self:
        if unknown := params.keys() - _DEFAULTS:
            name = min(unknown)
            raise UserError(f"There is no parameter {name}.{suggestion(name, _DEFAULTS)}")
        vars(self).update(params)
        return self

    def __repr__(self) -> str:
        changed = (
            f"{name}={value!r}"
            for name, value in self.get_params().items()
            if value != _DEFAULTS[name]
        )
        return f"{type(self).__name__}({', '.join(changed)})"

    def __sklearn_tags__(self) -> Any:
        from sklearn.utils import RegressorTags, Tags, TargetTags

        return Tags("regressor", TargetTags(required=False), regressor_tags=RegressorTags())

    def _stored_params(self) -> dict[str, Any]:
        """Return the parameters as they are saved, with any `Policy` class replaced by its name."""
        if isinstance(self.method, str):
            return self.get_params()
        options = (self.method_options or {}) | {"policy": name_of(self.method)}
        return self.get_params() | {"method": MethodSettings.name, "method_options": options}

    def _settings(self) -> Settings:
        """Return validated `Settings`: the recipe, overridden by the parameters that were set."""
        check_choice("recipe", self.recipe, RECIPES)
        params = _plain(self._stored_params())
        given = {name: params[name] for name in _FROM_RECIPE if params[name] is not None}
        method, train = _plain(params["method_options"] or {}), _plain(self.train_options or {})
        for name in given.keys() & train.keys():
            if given[name] != train[name]:
                warn(f"{name}={given[name]} takes the place of the {train[name]} in train_options.")
        check_names(MethodSettings, method, "method.")
        check_names(TrainSettings, train, "train.")
        check_choice("method", params["method"], (*METHODS, *VARIANTS))
        variant = VARIANTS.get(params["method"], {"name": params["method"]})
        # A ranking loss needs the ranking recipe: the default's rates and penalties do not suit it.
        ranks = self.recipe == "default" and train.get("loss", "squared") != "squared"
        settings = Settings(
            method=MethodSettings(**variant | method | {"name": variant["name"]}),
            train=replace(RECIPES["ranking" if ranks else self.recipe], **train | given),
            **{name: params[name] for name in _SHARED},
        )
        check_limits(settings)
        return settings


def _plain(values: dict[str, Any]) -> dict[str, Any]:
    """Return the values with NumPy scalars, as a grid search gives, converted to Python's."""
    return {name: x.item() if isinstance(x, np.generic) else x for name, x in values.items()}


_DEFAULTS = {
    name: parameter.default for name, parameter in inspect.signature(Parameters).parameters.items()
}


def params_of(settings: Settings) -> dict[str, Any]:
    """Return the parameters of an estimator that would train as these settings do."""
    method, train = asdict(settings.method), asdict(settings.train)
    params = {"method": method.pop("name")} | {name: train.pop(name) for name in _FROM_RECIPE}
    params |= {name: getattr(settings, name) for name in _SHARED}
    if (recipe := settings.train.recipe) != _DEFAULTS["recipe"]:
        params["recipe"] = recipe
    return params | {"method_options": method, "train_options": train}
