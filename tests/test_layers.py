"""The package's structure: imports point down the layers, and form no circle."""

import ast
import re
import sys
import tomllib
from graphlib import TopologicalSorter
from importlib.metadata import packages_distributions
from importlib.util import resolve_name
from pathlib import Path

import pytest

import mf_triton

ROOT = Path(mf_triton.__file__).parent
# From the top. A module at the top of the package that is not named here is for all to use.
LAYERS = ["__main__", "cli", "__init__", "experiment", "reports", "tracking", "estimator"]
LAYERS += ["parameters", "distributed", "training", "scorers", "data", "runs", "limits", "settings"]
LAYERS += ["nn", "ops", "storage", "model"]


def name_of(file):
    return ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


FILES = {name_of(file): file for file in ROOT.rglob("*.py")}


def imported_by(module):
    """The dotted names that a module imports anywhere, even in a function or only for types."""
    package = ".".join(FILES[module].relative_to(ROOT.parent).parts[:-1])
    for node in ast.walk(ast.parse(FILES[module].read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            source = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{source}.{alias.name}" for alias in node.names)


def own_modules(names):
    inner = (x.removeprefix("mf_triton.") for x in names if x.startswith("mf_triton."))
    return {x if x in FILES else x.rpartition(".")[0] or "__init__" for x in inner}


GRAPH = {module: own_modules(imported_by(module)) - {module} for module in FILES}


def reached_from(package):
    """The package's own modules, and the libraries, that its modules import, however indirectly."""
    reached = {x for x in FILES if x.partition(".")[0] == package}
    while more := set().union(*(GRAPH[x] for x in reached)) - reached:
        reached |= more
    return reached, {name.partition(".")[0] for x in reached for name in imported_by(x)}


def depth(module):
    return next((at for at, x in enumerate(LAYERS) if module.partition(".")[0] == x), len(LAYERS))


def test_imports_point_down_the_layers():
    assert not [(x, y) for x, imported in GRAPH.items() for y in imported if depth(y) < depth(x)]


def test_imports_form_no_circle():
    assert len([*TopologicalSorter(GRAPH).static_order()]) == len(FILES)


@pytest.mark.parametrize("package", ["ops", "nn"])
def test_the_kernels_need_no_tables_of_data_and_no_settings(package):
    modules, libraries = reached_from(package)
    assert not libraries & {"pandas", "pyarrow", "hydra", "mlflow"}
    assert not {x.partition(".")[0] for x in modules} & {"data", "settings", "training"}


def test_a_model_needs_no_reader_and_nothing_that_trains():
    modules, libraries = reached_from("model")
    assert not libraries & {"torch", "triton", "numba", "pandas", "scipy"}
    assert {x for x in modules if not x.startswith("model")} <= {
        "errors",
        "files",
        "machine",
        "pieces",
    }


def test_only_the_model_file_and_the_choice_of_recipe_know_the_kinds():
    kinds = re.compile(r"(model|training)\.(rating|ranking|next|recency)(\..*)?")
    knowing = {x for x in GRAPH if not kinds.fullmatch(x) and any(map(kinds.fullmatch, GRAPH[x]))}
    assert knowing == {"model.file", "model.factors", "training.kinds"}  # The second reads pickles.


def test_every_library_that_is_imported_is_declared():
    project = tomllib.loads((ROOT.parent / "pyproject.toml").read_text())["project"]
    listed = sum(project["optional-dependencies"].values(), project["dependencies"])
    declared, owners = {re.match(r"[\w-]+", x)[0] for x in listed}, packages_distributions()
    imported = {name.partition(".")[0] for module in FILES for name in imported_by(module)}
    libraries = imported - sys.stdlib_module_names - {"mf_triton"}
    assert not [x for x in libraries if not declared & {*map(str.lower, owners.get(x, [x]))}]
