"""The model file. `docs/model.md` describes the format."""

from pathlib import Path
from typing import Any

import numpy as np

from ..errors import UserError, check_choice
from ..pieces import Arrays, pieces
from .base import Header, Model
from .formats import Format
from .ids import pack_ids, unpack_ids
from .matrices import Matrix, pack_matrix, unpack_matrix
from .next import NextModel
from .ranking import RankingModel
from .rating import RatingModel
from .sides import FeatureModel, Side, Vocabulary
from .tensor_files import deserialised, read_tensors, serialised, write_tensors

FILE_NAME = "model.safetensors"
FORMAT_VERSION = 4
MODELS: dict[str, type[Model]] = {x.recipe: x for x in (RatingModel, RankingModel, NextModel)}
PRECISIONS = ("int8", "fp16", "fp32")  # the formats that a whole model can be saved in


def save_model(
    path: str | Path, model: Model, params: dict[str, Any], precision: str | None = None
) -> Path:
    """Write the model and its estimator's parameters, and return the file's path.

    A `precision` converts all factors to that format; with None, each row keeps its own.
    """
    check_choice("precision", precision, (None, *PRECISIONS))
    write_tensors(file_of(path), "model", FORMAT_VERSION, *_packed(model, params, precision))
    return file_of(path)


def load_model(path: str | Path) -> tuple[Model, dict[str, Any]]:
    """Read a model file, and return the model and its estimator's parameters."""
    return _unpacked(*read_tensors(file_of(path), "model", FORMAT_VERSION), path)


def model_to_bytes(model: Model) -> bytes:
    """Return the bytes of a model file that has no parameters."""
    return b"".join(serialised("model", FORMAT_VERSION, *_packed(model, {}, None)))


def model_from_bytes(data: bytes) -> Model:
    return _unpacked(*deserialised(data, FORMAT_VERSION), "The pickle")[0]


def _packed(model: Model, params: dict[str, Any], precision: str | None) -> tuple[Header, Arrays]:
    """Return the header and the arrays of a model's file."""
    model = model.with_matrices([_converted(matrix, precision) for matrix in model.matrices()])
    header, arrays = model.packed()
    header |= {"params": params, "folded": model.folded, "trust": model.trust}
    header["definition"] = model.definition
    header["features"] = {side: x.vocabulary._asdict() for side, x in model.feature_models.items()}
    arrays |= {f"{side}.features.weights": x.weights for side, x in model.feature_models.items()}
    for name, side in (("user", model.users), ("item", model.items)):
        arrays |= pack_ids(f"{name}.ids", side.ids) | pack_matrix(f"{name}.factors", side.factors)
        arrays[f"{name}.biases"] = side.biases
    for name, pairs in (("rated", (model.rated_offsets, model.rated_items)), ("held", model.held)):
        if pairs:
            arrays[f"{name}.offsets"] = pairs[0]
            arrays[f"{name}.items"] = _narrowed(pairs[1], len(model.items.ids))
    if model.earlier_popularity is not None:
        arrays["item.popularity"] = model.earlier_popularity
    return header, arrays


def _narrowed(positions: np.ndarray, items: int) -> np.ndarray:
    """Return positions among the items in 16 bits if they fit. They are most of a large file."""
    if items > 2**16 or positions.dtype == np.uint16:
        return positions
    narrow = np.empty(len(positions), np.uint16)
    for part in pieces(positions):
        narrow[part] = positions[part]
    return narrow


def _unpacked(
    header: dict[str, Any], arrays: Arrays, source: object
) -> tuple[Model, dict[str, Any]]:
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
        kind = _kind_of(header)
        regressions = {
            side: FeatureModel(Vocabulary(**vocabulary), arrays[f"{side}.features.weights"])
            for side, vocabulary in header.get("features", {}).items()
        }
        model = kind(
            users,
            items,
            arrays["rated.offsets"],
            arrays["rated.items"],
            **kind.unpacked(header, arrays),
            **{name: header[name] for name in ("definition", "folded", "trust") if name in header},
            feature_models=regressions,
            earlier_popularity=arrays.get("item.popularity"),
            held=(arrays["held.offsets"], arrays["held.items"]) if "held.items" in arrays else None,
        )
        _check_shapes(model)
        return model, dict(header["params"])
    except (KeyError, ValueError, TypeError, IndexError) as error:
        raise UserError(f"{source} is damaged: {error!r}. Copy or save it again.") from error


def _kind_of(header: Header) -> type[Model]:
    if "next" in header:
        return NextModel
    return RankingModel if "temperature" in header else RatingModel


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


def _check_shapes(model: Model) -> None:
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


def file_of(path: str | Path) -> Path:
    """Return the model file's path. A folder, such as a run's, stands for the file inside it."""
    path = Path(path).expanduser()
    return path / FILE_NAME if path.is_dir() else path
