"""The source and the tests keep the shape that docs/architecture.md describes."""

import ast
import graphlib

from support import ROOT, TESTS

SOURCE = ROOT / "src/precision_plugin"
LAYERS = [
    "__init__ __main__ _pytorch_lightning lightning fabric huggingface amp fp16_utils "
    "_released_names _released_pickles",
    "_lightning _huggingface _tools _loops _scaler",
    "_engine _backwards _watch",
    "_step _diagnosis _checkpoint _compact",
    "_gradients _forward",
    "optim _weights _undo _policy",
    "_kernels",
    "_shims _arguments _trees _interrupts _hardware _files",
]
DEPTH = {name: depth for depth, names in enumerate(LAYERS) for name in names.split()}


def imported(path):
    """Each module or name in full, wherever in the file it is imported."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def file_of(name):
    path = SOURCE.parent / name.replace(".", "/")
    return next(filter(lambda one: one.exists(), [path.with_suffix(".py"), path / "__init__.py"]), None) or file_of(
        name.rpartition(".")[0]
    )


IMPORTS = {
    path: {file_of(name) for name in imported(path) if name.startswith("precision_plugin.")} - {path}
    for path in SOURCE.rglob("*.py")
}


def depth(path):
    return DEPTH[path.relative_to(SOURCE).parts[0].removesuffix(".py")]


def test_imports_make_no_circle():
    assert len(list(graphlib.TopologicalSorter(IMPORTS).static_order())) == len(IMPORTS)


def test_imports_point_down():
    upwards = [(path, other) for path, others in IMPORTS.items() for other in others if depth(other) < depth(path)]
    assert [pair for pair in upwards if pair[1] != SOURCE / "__init__.py"] == []  # which has the version


def test_only_the_first_two_layers_import_a_host():
    hosts = ("lightning", "pytorch_lightning", "transformers", "accelerate")
    assert [path for path in IMPORTS if depth(path) > 1 and any(n.startswith(hosts) for n in imported(path))] == []


def test_no_test_imports_from_another():
    assert [path for path in TESTS.rglob("*.py") if any(name.startswith("test_") for name in imported(path))] == []
