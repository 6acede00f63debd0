"""The model file. `docs/model.md` describes the format."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from mf_triton.data.features import Vocabulary
from mf_triton.data.ids import pack_ids, unpack_ids
from mf_triton.data.timelines import Period, Timelines
from mf_triton.errors import UserError
from mf_triton.model.factors import Factors, FeatureModel, Side, UserPrior
from mf_triton.model.recency import Recency
from mf_triton.pieces import Arrays
from mf_triton.settings import check_choice
from mf_triton.storage.formats import Format
from mf_triton.storage.matrices import Matrix, pack_matrix, unpack_matrix
from mf_triton.tensor_files import deserialised, read_tensors, serialised, write_tensors

FILE_NAME = "model.safetensors"
FORMAT_VERSION = 3
PRECISIONS = ("int8", "fp16", "fp32")  # the formats that a whole model can be saved in


def save_model(
    path: str | Path, model: Factors, params: dict[str, Any], precision: str | None = None
) -> Path:
    """Write the model and its estimator's parameters, and return the file's path.

    A `precision` converts all factors to that format; with None, each row keeps its own.
    """
    check_choice("precision", precision, (None, *PRECISIONS))
    write_tensors(_file(path), "model", _version(model), *_packed(model, params, precision))
    return _file(path)


def load_model(path: str | Path) -> tuple[Factors, dict[str, Any]]:
    """Read a model file, and return the model and its estimator's parameters."""
    return _unpacked(*read_tensors(_file(path), "model", FORMAT_VERSION), path)


def model_to_bytes(model: Factors) -> bytes:
    """Return the bytes of a model file that has no parameters."""
    return b"".join(serialised("model", _version(model), *_packed(model, {}, None)))


def model_from_bytes(data: bytes) -> Factors:
    return _unpacked(*deserialised(data, FORMAT_VERSION), "The pickle")[0]


def _version(model: Factors) -> int:
    """Return the earliest format version that holds the model, so that more releases open it."""
    return FORMAT_VERSION if model.recency else 2


def _packed(
    model: Factors, params: dict[str, Any], precision: str | None
) -> tuple[dict[str, Any], Arrays]:
    """Return the header and the arrays of a model's file."""
    arrays: Arrays = {"rated.offsets": model.rated_offsets, "rated.items": model.rated_items}
    for name, side in (("user", model.users), ("item", model.items)):
        arrays |= pack_ids(f"{name}.ids", side.ids)
        arrays |= pack_matrix(f"{name}.factors", _converted(side.factors, precision))
        arrays[f"{name}.biases"] = side.biases
    if model.prior:
        arrays |= pack_matrix("prior.basis", model.prior.basis) | {
            "prior.weights": model.prior.weights
        }
    clip = [model.low, model.high] if math.isfinite(model.low) else None
    header = {
        "params": params,
        "offset": model.offset,
        "unit": model.unit,
        "mean": model.mean,
        "clip": clip,
        "folded": model.folded,
    }
    if model.temperature is not None:
        header["temperature"] = model.temperature
    if model.definition:
        header["definition"] = model.definition
    if model.trust < 1:
        header["trust"] = model.trust
    if regressions := model.feature_models:
        header["features"] = {side: x.vocabulary._asdict() for side, x in regressions.items()}
        arrays |= {f"{side}.features.weights": x.weights for side, x in regressions.items()}
    if model.earlier_popularity is not None:
        arrays["item.popularity"] = model.earlier_popularity
    if recency := model.recency:
        header["next"] = {"weights": recency.weights, "period": recency.period}
        arrays |= recency.timelines.pack("events")
        arrays |= pack_matrix("context.factors", _converted(recency.contexts, precision))
        arrays |= {"context.rows": recency.context_rows, "item.trends": recency.popularity}
    return header, arrays


def _recency(header: dict[str, Any], arrays: Arrays) -> Recency | None:
    """Return the parts of a next-pick model from a file's header and arrays, if it is one."""
    if (events := Timelines.unpack("events", arrays)) is None:
        return None
    period, contexts = header["next"]["period"], unpack_matrix("context.factors", arrays)
    tables = arrays["context.rows"], arrays["item.trends"]
    return Recency(events, period and Period(*period), contexts, *tables, header["next"]["weights"])


def _unpacked(
    header: dict[str, Any], arrays: Arrays, source: object
) -> tuple[Factors, dict[str, Any]]:
    """Return the model and the parameters that a file's header and arrays hold."""
    try:
        users, items = (
            Side(
                unpack_ids(f"{name}.ids", arrays),
                _factors(f"{name}.factors", arrays),
                arrays[f"{name}.biases"],
            )
            for name in ("user", "item")
        )
        rated = arrays["rated.offsets"], arrays["rated.items"]
        low, high = header["clip"] or (-math.inf, math.inf)
        scale = header["offset"], header["unit"], header["mean"], low, high
        weights = arrays.get("prior.weights")
        prior = (
            None if weights is None else UserPrior(unpack_matrix("prior.basis", arrays), weights)
        )
        model = Factors(users, items, *rated, *scale, header.get("temperature"), prior)
        later = {name: header[name] for name in ("folded", "definition", "trust") if name in header}
        regressions = {
            side: FeatureModel(Vocabulary(**vocabulary), arrays[f"{side}.features.weights"])
            for side, vocabulary in header.get("features", {}).items()
        }
        model = replace(
            model,
            **later,
            feature_models=regressions,
            recency=_recency(header, arrays),
            earlier_popularity=arrays.get("item.popularity"),
        )
        _check_shapes(model)
        return model, dict(header["params"])
    except (KeyError, ValueError, TypeError, IndexError) as error:
        raise UserError(f"{source} is damaged: {error!r}. Copy or save it again.") from error


def _converted(factors: Matrix, precision: str | None) -> Matrix:
    """Return the factors in `precision`, or in their own formats if it is None."""
    try:
        with np.errstate(over="raise"):
            return factors.mapped(to=precision and Format[precision.upper()])
    except FloatingPointError:
        raise UserError(f"The model has factors too large for {precision}.") from None


def _factors(name: str, arrays: Arrays) -> Matrix:
    """Read one side's factors from a file's arrays. Version 1 stores them as one fp32 array."""
    return Matrix.of(arrays[name]) if name in arrays else unpack_matrix(name, arrays)


def _check_shapes(model: Factors) -> None:
    """Raise ValueError if the model's arrays are inconsistent with its ids.

    This catches what damage it can in a file that has no checksum.
    """
    offsets, rated = model.rated_offsets, model.rated_items
    for side in (model.users, model.items):
        if (side.factors.shape, side.biases.shape) != ((len(side.ids), model.k), (len(side.ids),)):
            raise ValueError("its arrays do not fit its ids")
    is_whole = len(offsets) == len(model.users.ids) + 1 and (offsets[0], offsets[-1]) == (
        0,
        len(rated),
    )
    in_range = 0 <= rated.min(initial=0) <= rated.max(initial=0) < len(model.items.ids)
    if not (is_whole and in_range and (offsets[1:] >= offsets[:-1]).all()):
        raise ValueError("its rated items do not fit its ids")


def _file(path: str | Path) -> Path:
    """Return the model file's path. A folder, such as a run's, stands for the file inside it."""
    path = Path(path).expanduser()
    return path / FILE_NAME if path.is_dir() else path
