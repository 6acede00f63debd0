"""The package's structure: imports point down the layers, and form no circle."""

import ast
import re
import sys
import tomllib
from graphlib import TopologicalSorter
from importlib.metadata import packages_distributions
from pathlib import Path

import mf_triton

ROOT = Path(mf_triton.__file__).parent
# From the top. A module at the top of the package that is not named here is for all to use.
LAYERS = ["__main__", "cli", "__init__", "experiment", "reports", "tracking", "model.estimator"]
LAYERS += ["tasks", "model", "distributed", "training", "scoring", "methods", "kernels"]
LAYERS += ["objective", "storage", "data"]


def name_of(file):
    return ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


SOURCES = {name_of(file): file.read_text(encoding="utf-8") for file in ROOT.rglob("*.py")}


def imports(nodes):
    """The package's own modules that these statements import."""
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "mf_triton":
            package = node.module.partition(".")[2]
            for alias in node.names:
                inner = f"{package}.{alias.name}".lstrip(".")
                yield inner if inner in SOURCES else package or "__init__"


def depth(module):
    found = (at for at, x in enumerate(LAYERS) if module == x or module.startswith(f"{x}."))
    return next(found, len(LAYERS))


def test_imports_point_down_the_layers():
    upward = [
        (module, imported)
        for module, source in SOURCES.items()
        for imported in imports(ast.walk(ast.parse(source)))
        if depth(imported) < depth(module)
    ]
    assert not upward


def test_the_data_package_knows_nothing_of_workers():
    known = re.compile(r"worker|peers\.(rank\b|size)", re.IGNORECASE)
    assert not [x for x, text in SOURCES.items() if x.startswith("data") and known.search(text)]


def test_imports_form_no_circle():
    """Imports inside functions count too. A task alone defers the import of its own training."""
    graph = {x: set(imports(ast.walk(ast.parse(source)))) - {x} for x, source in SOURCES.items()}
    for module in (x for x in graph if re.fullmatch(r"tasks(\.\w+)?\.task|tasks", x)):
        graph[module] = {x for x in graph[module] if not x.endswith(".training")}
    assert len([*TopologicalSorter(graph).static_order()]) == len(SOURCES)


def test_few_modules_outside_the_tasks_ask_which_kind_of_model_this_is():
    question = re.compile(
        r"train\.ranks|[\"']train\.loss|model\.temperature|(?<!assert )isinstance\([\w.]*loss,"
        r"|metric[\"']?\]? == |is (not )?(RANKING|RATING)\b"
    )
    asking = [x for x, text in SOURCES.items() if question.search(text) and x[:5] != "tasks"]
    assert "settings" in asking and len(asking) <= 6, asking


def test_every_library_that_is_imported_is_declared():
    project = tomllib.loads((ROOT.parent / "pyproject.toml").read_text())["project"]
    listed = sum(project["optional-dependencies"].values(), project["dependencies"])
    declared, owners = {re.match(r"[\w-]+", x)[0] for x in listed}, packages_distributions()
    imported = {
        (getattr(node, "module", None) or alias.name).partition(".")[0]
        for source in SOURCES.values()
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Import | ast.ImportFrom)
        for alias in node.names
    }
    libraries = imported - sys.stdlib_module_names - {"mf_triton"}
    assert not [x for x in libraries if not declared & {*map(str.lower, owners.get(x, [x]))}]
