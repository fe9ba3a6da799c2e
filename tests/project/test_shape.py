"""The source and the tests keep the shape that docs/architecture.md describes."""

import ast
import graphlib
import re

from support import ROOT, TESTS

SOURCE = ROOT / "src/precision_plugin"
LAYERS = [  # a path belongs to the longest of these that it begins with
    "__init__ __main__ _pytorch_lightning lightning fabric huggingface amp fp16_utils _released _enable _extras/cli",
    "_hosts _extras",
    "_engine",
    "_extras/__init__ _extras/diagnosis _extras/spikes _extras/in_backward _extras/buckets _extras/rereads "
    "_extras/mending _extras/search _extras/comparison",
    "_activations",
    "_scaling _autocast",
    "_half_weights",
    "_core",
    "optim _store _policy",
    "_kernels _compat",
    "_shims _arguments _trees _interrupts _hardware _files _version",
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
    return DEPTH[max(filter(path.relative_to(SOURCE).as_posix().startswith, DEPTH), key=len)]


def test_imports_make_no_circle():
    assert len(list(graphlib.TopologicalSorter(IMPORTS).static_order())) == len(IMPORTS)


def test_imports_point_down():
    """So the core imports no add-on."""
    upwards = [(path, other) for path, others in IMPORTS.items() for other in others if depth(other) < depth(path)]
    assert [pair for pair in upwards if pair[1] != SOURCE / "__init__.py"] == []  # which has the version


def test_only_the_first_two_layers_import_a_host():
    hosts = ("lightning", "pytorch_lightning", "transformers", "accelerate")
    assert [path for path in IMPORTS if depth(path) > 1 and any(n.startswith(hosts) for n in imported(path))] == []


def test_private_names_of_other_packages_stay_in_the_shims_and_the_patches():
    trees = {path: list(ast.walk(ast.parse(path.read_text()))) for path in IMPORTS}
    outside = [nodes for path, nodes in trees.items() if path.parent.name not in ("_shims", "_compat", "_released")]
    ours = {"_replace", "_asdict", "_fields", "_attempts"}
    for node in [node for nodes in outside for node in nodes] + trees[SOURCE / "_shims/lightning.py"]:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            ours.add(node.name)
        elif isinstance(getattr(node, "ctx", None), ast.Store):
            ours.add(getattr(node, "id", None) or getattr(node, "attr", None))
    used = {node.attr for nodes in outside for node in nodes if isinstance(node, ast.Attribute)}
    assert {name for name in used if re.fullmatch(r"_[A-Za-z]\w*", name)} - ours == set()
    modules = [node.module for nodes in outside for node in nodes if isinstance(node, ast.ImportFrom)]
    assert [name for name in modules if "._" in name and not name.startswith("precision_plugin")] == []


def test_no_test_imports_from_another():
    assert [path for path in TESTS.rglob("*.py") if any(name.startswith("test_") for name in imported(path))] == []
