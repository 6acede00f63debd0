"""The source that a logged model carries, so that it runs where this package is not installed."""

import ast
import hashlib
from collections.abc import Iterator
from pathlib import Path

PACKAGE = "mf_triton"
ROOT = Path(__file__).parents[2]  # the folder that holds the package


def copy_source(module: str, folder: Path) -> Path:
    """Copy a module, and all that loading it imports from the package, into a new package.

    Returns the new package's folder, which is inside `folder`. Its name has a hash of the source,
    so that it hides no installed release, and models of different releases load in one process.
    """
    sources: dict[Path, str] = {}
    waiting = list(_files_of(module))
    while waiting:
        if (file := waiting.pop()) not in sources:
            sources[file] = (ROOT / file).read_text(encoding="utf-8")
            waiting += (found for name in _imports(sources[file]) for found in _files_of(name))
    digest = hashlib.sha256("".join(sources[file] for file in sorted(sources)).encode())
    name = f"{PACKAGE}_{digest.hexdigest()[:12]}"
    for file, source in sources.items():
        copy = folder / name / file.relative_to(PACKAGE)
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_text(source.replace(f"from {PACKAGE}.", f"from {name}."), encoding="utf-8")
    return folder / name


def _imports(source: str) -> Iterator[str]:
    """Yield the dotted names that a module imports from the package, outside its functions."""
    for node in ast.parse(source).body:
        if isinstance(node, ast.ImportFrom) and str(node.module).startswith(f"{PACKAGE}."):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def _files_of(name: str) -> Iterator[Path]:
    """Yield the files that Python runs to reach a dotted name, relative to `ROOT`."""
    path = Path()
    for part in name.split("."):
        path /= part
        files = path / "__init__.py", path.with_suffix(".py")
        yield from (file for file in files if (ROOT / file).is_file())
