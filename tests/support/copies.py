"""The ways in which programs copy an object, and a search for what a run has left on a module."""

import copy
import functools

import pytest


def _through(name, value):
    pickler = pytest.importorskip(name)
    return pickler.loads(pickler.dumps(value))


COPIERS = {name: functools.partial(_through, name) for name in ("pickle", "cloudpickle", "dill")}
COPIERS["deepcopy"] = copy.deepcopy


def _is_ours(value):
    parts = [value, type(value), getattr(value, "func", None), getattr(value, "__self__", None)]
    return any(str(getattr(part, "__module__", "")).startswith("precision_plugin") for part in parts)


def leftovers(root):
    """The attributes of any module that are, or hold, a method, a hook or a parameter of ours."""
    return [
        f"{path}.{name}"
        for path, module in root.named_modules()
        for name, value in vars(module).items()
        if any(map(_is_ours, value.values() if isinstance(value, dict) else [value]))
    ]
