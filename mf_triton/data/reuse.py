"""Keeping the latest data set in memory, for the next job of a sweep."""

from mf_triton.data.cache import cache_key
from mf_triton.data.catalogue import Request, load_dataset
from mf_triton.data.dataset import Dataset
from mf_triton.data.sources import existing

_latest: dict[str, Dataset] = {}  # at most one, under a key of its files and settings


def load_or_reuse(request: Request) -> Dataset:
    """Return the latest data set if it is the one requested, and otherwise load it in its place."""
    features = {"user": request.settings.user_features, "item": request.settings.item_features}
    files = [existing(path) for path in features.values() if path]
    key = request.key() + cache_key(files, features)
    if key not in _latest:
        _latest.clear()
        _latest[key] = load_dataset(request)
    return _latest[key]
