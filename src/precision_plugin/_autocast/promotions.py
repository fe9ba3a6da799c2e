"""The modules that a run has itself put into float32. No weight changes its dtype for this, so DDP is not disturbed."""

import functools
import itertools
import logging
import weakref
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from precision_plugin._autocast import module_hooks
from precision_plugin._autocast.regions import in_float32
from precision_plugin._shims import methods
from precision_plugin._shims.modules import COMPILED_CHILD, uncompiled


class _Switch:
    """A wrapper in the middle of others cannot be removed, so it is turned off instead."""

    is_on = False


def _in_float32_if(switch: _Switch, module: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    return in_float32(module, forward, *args, **kwargs) if switch.is_on else forward(*args, **kwargs)


def _turn(module: nn.Module, is_on: bool) -> None:
    if is_on:
        module_hooks.wrap_forward(module, functools.partial(_in_float32_if, _Switch()))
    for wrapper in methods.wrappers(module, "forward"):
        if isinstance(wrapper, functools.partial) and wrapper.func is _in_float32_if:
            wrapper.args[0].is_on = is_on


class Promotions:
    """A module is known by its dotted name. In a run's second model the name begins with "1:", and so on."""

    def __init__(self, is_half: bool) -> None:
        self.names: list[str] = []  # these are the same on all ranks, and need not exist in the present models
        self._unlisted: list[str] = []  # the modules that only this rank has put into float32 so far
        self._is_half = is_half
        self._numbers: weakref.WeakKeyDictionary[nn.Module, int] = weakref.WeakKeyDictionary()

    @property
    def roots(self) -> list[nn.Module]:
        return list(self._numbers)

    def add_model(self, root: nn.Module) -> None:
        self._numbers.setdefault(root, next(n for n in itertools.count() if n not in self._numbers.values()))
        if self.names or self._unlisted:
            self._apply()

    def remove_model(self, root: nn.Module) -> None:
        self._numbers.pop(root, None)

    def count_from(self, params: list[Tensor]) -> None:
        """Make the model with these parameters the first, as it would be in a process that had trained no other."""
        roots, ids = self.roots, set(map(id, params))
        first = next((n for n, root in enumerate(roots) if not ids.isdisjoint(map(id, root.parameters()))), 0)
        self._numbers.update({root: (n - first) % len(roots) for n, root in enumerate(roots)})

    def candidates(self) -> dict[nn.Module, str]:
        """Return the name of each module. A compiled module has the name that it would have if it were not compiled."""
        found: dict[str, nn.Module] = {}
        for root, number in self._numbers.items():
            for name, module in root.named_modules():
                dotted = ".".join(part for part in name.split(".") if part != COMPILED_CHILD)
                found[f"{number}:{dotted}" if number else dotted] = module
        return {module: name for name, module in reversed(found.items())}

    def names_of(self, modules: Collection[nn.Module]) -> list[str]:
        """Name these modules, in the order of the models. The wrapper of `torch.compile` stands for its module."""
        inner = set(map(uncompiled, modules))
        return [name for module, name in reversed(self.candidates().items()) if module in inner] if inner else []

    def load(self, names: Sequence[str]) -> None:
        had_any, self.names, self._unlisted = bool(self.names or self._unlisted), list(names), []
        if had_any or names:
            self._apply()

    def add(self, names: Sequence[str], reason: str, tell: bool = True, is_listed: bool = True) -> None:
        """Run these modules in float32 from now on, and say so in one line."""
        if not (new := [name for name in dict.fromkeys(names) if name not in self.names]):
            return
        (self.names if is_listed else self._unlisted).extend(new)
        self._apply()
        if tell:
            which = ", ".join(repr(name) if name else "the whole model" for name in new)
            logging.getLogger("precision_plugin").warning(
                "precision-plugin runs %s in float32 from now on, since %s.", which, reason
            )

    def _apply(self) -> None:
        wanted = {*self.names, *self._unlisted} if self._is_half else set()
        for module, name in self.candidates().items():
            _turn(module, name in wanted and not isinstance(module, torch.jit.ScriptModule))
        for root in self.roots if wanted else ():
            module_hooks.conceal(root)
