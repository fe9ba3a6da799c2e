"""Records what a call of a module may change, so that the call can be repeated."""

import random
import sys
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin

from precision_plugin._kernels import layouts
from precision_plugin._shims.modules import buffer_table, contents
from precision_plugin._shims.tensors import flattened, unobserved, version
from precision_plugin._trees import parts_of, tensors_in

_OF_EVERY_MODULE = frozenset(vars(nn.Module()))
# The most values that are copied of an argument, and of a tensor of a module that is in evaluation mode.
_ARGUMENT, _CONSTANT = 2**22, 2**12
_DEPTH = 6  # how far an argument's attributes are followed


class Snapshot:
    """The random state, the modules' attributes and buffers, and the lists and dicts among a call's arguments."""

    def __init__(self, module: nn.Module, arguments: Any) -> None:
        self._containers: list[tuple[Any, Any]] = []  # each with a copy
        self._tensors: list[Tensor] = []
        self._objects: list[tuple[Any, list[Any]]] = []  # the arguments that cannot be restored, with their parts
        self._versions: list[tuple[Tensor, int]] = []
        self._is_lazy = False
        for one in contents(module)[0]:
            self._is_lazy |= LazyModuleMixin in type(one).__mro__
            # In evaluation mode, torch's own layers change nothing.
            if one.training or not type(one).__module__.startswith("torch.nn.modules."):
                self._note_module(one)
        self._note_argument(arguments, set(), _DEPTH)
        groups = defaultdict(list)
        for tensor in {id(tensor): tensor for tensor in self._tensors}.values():
            groups[tensor.device, tensor.dtype].append(tensor)
        with unobserved():
            self._values = [(group, [one.shape for one in group], flattened(group)) for group in groups.values()]
        self.tensors = [tensor for tensor in self._tensors if not tensor.is_inference()]
        self._device = next(
            (one.device for one in (*tensors_in(arguments), *module.parameters()) if not one.is_cpu), None
        )
        self._random = self._random_state()

    def _note_module(self, module: nn.Module) -> None:
        attributes, buffers = vars(module), buffer_table(module)
        own = [attributes[name] for name in attributes.keys() - _OF_EVERY_MODULE]
        self._containers += [(one, one.copy()) for one in (attributes, buffers, *own) if type(one) in (list, dict)]
        tensors = [one for one in (*buffers.values(), *own) if type(one) is Tensor and _is_writable(one)]
        self._tensors += [one for one in tensors if module.training or one.numel() <= _CONSTANT]

    def _note_argument(self, value: Any, seen: set[int], depth: int, in_object: bool = False) -> None:
        if id(value) in seen or not depth or isinstance(value, nn.Parameter) or callable(value):
            return
        seen.add(id(value))
        if not isinstance(value, Tensor):
            if not in_object and type(value) in (list, dict):
                self._containers.append((value, value.copy()))
            elif not isinstance(value, tuple) and (hasattr(value, "__dict__") or parts_of(value) is not None):
                self._objects.append((value, _parts(value)))
                in_object = True
            for part in _parts(value):
                self._note_argument(part, seen, depth - 1, in_object)
        elif _is_writable(value) and value.numel() <= (_CONSTANT if in_object else _ARGUMENT):
            self._tensors.append(value)
        else:
            self._versions.append((value, version(value)))

    def _random_state(self) -> list[tuple[Any, Any]]:
        """Return the state of each generator, with the function that sets it."""
        states: list[tuple[Any, Any]] = [(torch.get_rng_state(), torch.set_rng_state)]
        if (device := self._device) and hasattr(owner := torch.get_device_module(device), "get_rng_state"):
            states.append((owner.get_rng_state(device), lambda state: owner.set_rng_state(state, device)))
        if numpy := sys.modules.get("numpy"):
            states.append((numpy.random.get_state(), numpy.random.set_state))
        return [*states, (random.getstate(), random.setstate)]

    def has_drawn(self) -> bool:
        """Whether torch has drawn random numbers since."""
        pairs = zip(self._random, self._random_state(), strict=False)
        return any(isinstance(old, Tensor) and not torch.equal(old, new) for (old, _), (new, _) in pairs)

    def obstacle(self) -> str | None:
        """Return what has changed since that `restore` cannot put back, or None if the call can be repeated."""
        for value, parts in self._objects:
            if list(map(id, parts)) != list(map(id, _parts(value))):
                return f"it changes a {type(value).__name__} among its arguments"
        if any(version(tensor) != before for tensor, before in self._versions):
            return "it writes into a tensor among its arguments"
        return "it initialises lazy parameters" if self._is_lazy else None

    def restore(self) -> None:
        for container, copy in self._containers:
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(copy)
        for group, shapes, whole in self._values:
            for tensor, shape, old in zip(group, shapes, whole.split([one.numel() for one in shapes]), strict=True):
                if tensor.shape == shape and not torch.equal(tensor, old.view(shape)):  # its memory may be read-only
                    tensor.copy_(old.view(shape))
        for state, set_state in self._random:
            set_state(state)


def _is_writable(value: Any) -> bool:
    is_plain = type(value) is Tensor and not value.requires_grad and layouts.is_dense(value)
    return is_plain and (torch.is_inference_mode_enabled() or not value.is_inference())


def _parts(value: Any) -> list[Any]:
    return list((parts_of(value) or getattr(value, "__dict__", {})).values())
