"""A memory-mapped cache of assembled data sets, so that a sweep parses once."""

import hashlib
import json
import shutil
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import numpy.lib.format as npy
from filelock import FileLock

from mf_triton.data.dataset import Dataset, Metadata
from mf_triton.data.parts import parts_of
from mf_triton.data.ratings import Ratings
from mf_triton.errors import warn
from mf_triton.model.ids import pack_ids, unpack_ids
from mf_triton.model.tensor_files import checksum
from mf_triton.model.timelines import Timelines
from mf_triton.ops.split import HeldOut
from mf_triton.pieces import pieces

KEY_LENGTH, CONTENTS = 20, "contents.json"


def cache_key(sources: list[Path], settings: dict[str, Any]) -> str:
    """Return a digest of the source files' paths, sizes and times, the settings, and this code."""
    files = [file for path in sources for file in parts_of(path)]
    stats = [(file.absolute(), file.stat()) for file in files]
    identities = [
        (str(file), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for file, stat in stats
    ]
    digest = hashlib.sha256(json.dumps([identities, settings], sort_keys=True).encode())
    for module in sorted(Path(__file__).parent.rglob("*.py")):
        digest.update(module.read_bytes())
    return digest.hexdigest()[:KEY_LENGTH]


def cached(entry: Path, build: Callable[[], Dataset], limit: float) -> Dataset:
    """Load the data set that is cached in the folder `entry`, or else build and cache it.

    The first job to want it builds it, while the others wait. After a build, the least recently
    used entries are deleted until the cache is within `limit` bytes. If the cache cannot be
    written, warn and return the data set uncached.
    """
    with ExitStack() as stack:
        try:
            entry.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(f"{entry}.lock"))
        except OSError as error:
            _warn(entry, error)
            return build()
        try:
            return _load(entry)
        except (OSError, ValueError, KeyError, TypeError, EOFError):  # absent or damaged
            dataset = build()
        unfinished = entry.with_name(entry.name + ".tmp")
        try:
            shutil.rmtree(entry, ignore_errors=True)
            _store(dataset, unfinished)
            unfinished.rename(entry)
        except OSError as error:
            shutil.rmtree(unfinished, ignore_errors=True)
            _warn(entry, error)
            return dataset
        _trim(entry, limit)
        return _load(entry, verify=False)


def _trim(newest: Path, limit: float) -> None:
    """Delete the least recently used entries, but not `newest`, down to `limit` bytes."""
    entries = []
    for contents in newest.parent.glob(f"*-{'[0-9a-f]' * KEY_LENGTH}/{CONTENTS}"):
        with suppress(OSError):  # Another job may be dropping it.
            size = sum(file.stat().st_size for file in contents.parent.iterdir())
            entries.append((contents.stat().st_mtime_ns, size, contents.parent))
    excess = sum(size for _, size, _ in entries) - limit
    for _, size, folder in sorted(entries):
        if excess > 0 and folder != newest:
            with (
                suppress(OSError),
                FileLock(f"{folder}.lock", timeout=0),
            ):  # An entry that another job has locked is skipped.
                shutil.rmtree(folder)
                excess -= size


def _warn(entry: Path, error: OSError) -> None:
    warn(f"The data is not cached, since {entry.parent} cannot be written: {error}.")


def _store(dataset: Dataset, folder: Path) -> None:
    """Write a data set to a folder: a .npy file for each array, and an index with a checksum."""
    arrays: dict[str, Any] = {
        "offsets": dataset.offsets,
        "items": dataset.items,
        "values": dataset.values,
    }
    arrays |= pack_ids("user_ids", dataset.user_ids) | pack_ids("item_ids", dataset.item_ids)
    for name, part in dataset.parts.items():
        arrays |= part.pack(name)
    if dataset.timelines:
        arrays |= dataset.timelines.pack("timelines")
    for name, events in dataset.held_events.items():
        arrays |= _packed_events(f"events.{name}", events)
    if dataset.trend is not None:
        arrays["trend"] = dataset.trend
    for name, ids in dataset.unknown_ids.items():
        arrays |= pack_ids(f"unknown.{name}", ids)
    folder.mkdir(exist_ok=True)
    for name, array in arrays.items():
        with (folder / f"{name}.npy").open("wb") as file:
            npy.write_array_header_1_0(file, npy.header_data_from_array_1_0(array))
            file.writelines(array[part].data for part in pieces(array))
    contents = {
        "arrays": list(arrays),
        "parts": list(dataset.held_out),
        "events": list(dataset.held_events),
        "unknown": list(dataset.unknown_ids),
        "metadata": asdict(dataset.metadata),
    }
    signed = contents | {"checksum": checksum(json.dumps(contents), arrays)}
    (folder / CONTENTS).write_text(json.dumps(signed))


def _load(folder: Path, *, verify: bool = True) -> Dataset:
    """Memory-map a data set that `_store` wrote. Raise `ValueError` if its checksum is wrong."""
    contents = json.loads((folder / CONTENTS).read_text())
    arrays = {name: np.asarray(np.load(folder / f"{name}.npy", "r")) for name in contents["arrays"]}
    if verify and contents.pop("checksum") != checksum(json.dumps(contents), arrays):
        raise ValueError("damaged")
    with suppress(OSError):
        (folder / CONTENTS).touch()  # `_trim` takes this time as the entry's last use.
    return Dataset(
        arrays["offsets"],
        arrays["items"],
        arrays["values"],
        {name: HeldOut.unpack(name, arrays) for name in contents["parts"]},
        unpack_ids("user_ids", arrays),
        unpack_ids("item_ids", arrays),
        Metadata(**contents["metadata"]),
        {name: unpack_ids(f"unknown.{name}", arrays) for name in contents["unknown"]},
        timelines=Timelines.unpack("timelines", arrays),
        held_events={x: _unpacked_events(f"events.{x}", arrays) for x in contents["events"]},
        later=HeldOut.unpack("later", arrays) if "later.users" in arrays else None,
        trend=arrays.get("trend"),
    )


def _packed_events(name: str, events: Ratings) -> dict[str, Any]:
    arrays = HeldOut(events.users, events.items, events.values).pack(name)
    arrays |= pack_ids(f"{name}.user_ids", events.user_ids)
    arrays |= pack_ids(f"{name}.item_ids", events.item_ids)
    return arrays if events.times is None else arrays | {f"{name}.times": events.times}


def _unpacked_events(name: str, arrays: dict[str, Any]) -> Ratings:
    user_ids, item_ids = (unpack_ids(f"{name}.{side}_ids", arrays) for side in ("user", "item"))
    times = arrays.get(f"{name}.times")
    return Ratings(*HeldOut.unpack(name, arrays), user_ids, item_ids, times, implicit=True)
