"""What a stretch of memory has held, how that can be made again, and who needs it."""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from precision_plugin._activations.needs import Need
from precision_plugin._shims.saved import modified_in_place, without_autocast
from precision_plugin._shims.tensors import storage_users, unobserved, version
from precision_plugin._trees import tensors_in

# A value that has been made again is kept for uses this many operators away. One further off makes it once more.
_SOON = 12
Original = Callable[[], Tensor | None]


class Recipe(NamedTuple):
    """A call of a cheap operator. A `Use` stands for each large tensor among its arguments, and a copy for the rest."""

    operator: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    sources: list["Use"]
    is_in_place: bool
    is_smooth: bool  # rounded sources give a result that is about as good as they are

    def run(self, now: int) -> Tensor:
        """Return the first result. A norm's further ones are its small statistics."""
        tensors = {id(use): use.fetch(now, to_write=self.is_in_place and use is self.args[0]) for use in self.sources}
        args = [
            [tensors.get(id(one), one) for one in arg] if type(arg) is list else tensors.get(id(arg), arg)
            for arg in self.args
        ]
        return tensors_in(self.operator(*args, **self.kwargs))[0]


class Value:
    """The content of one storage, from the time it is made or written until it is written again.

    Attributes:
        version: The highest version that a tensor can have if it has had no write but those that the tracer has seen.
        recipe: How to make the value again, or None.
        age: The length of the longest chain of recipes that leads to it.
        height: The length of the longest chain of dropped values that are made from it.
        is_overwritten: The storage holds another value now.
        is_dropped: The backward makes the value again.
        unpack: If the value is held in a smaller form, this gives a new storage with it.
        is_rounded: The value is coded in 8 bits, or is made again from values that may be.
        original: A weak reference to the model's own tensor. While that lives, the storage is certainly not private.
    """

    __slots__ = (
        *("_cache", "_uses", "_waiting", "age", "dtype", "height", "original"),
        *("is_dropped", "is_overwritten", "is_rounded", "nbytes", "recipe", "unpack", "version"),
    )

    def __init__(self, dtype: torch.dtype, nbytes: int, version: int, original: Original = lambda: None) -> None:
        self.dtype, self.nbytes, self.version, self.original = dtype, nbytes, version, original
        self.recipe: Recipe | None = None
        self.unpack: Callable[[], Tensor] | None = None
        self.age = self.height = 0
        self.is_overwritten = self.is_dropped = self.is_rounded = False
        self._uses: list[weakref.ref[Use]] = []
        self._cache: Tensor | None = None  # in a backward, the value is kept for the uses that will fetch it soon
        self._waiting: set[int] = set()

    @property
    def uses(self) -> list["Use"]:
        return [use for ref in self._uses if (use := ref()) is not None]

    def add_use(self, use: "Use") -> None:
        self._uses.append(weakref.ref(use))

    def remove_use(self, use: "Use") -> None:
        self._uses.remove(weakref.ref(use))

    def is_needed(self) -> bool:
        return any([use.need is not None for use in self.uses])

    def held(self) -> list[Tensor]:
        """Return the tensors by which we hold the storage."""
        return [use.tensor for use in self.uses if use.tensor is not None]

    def whole(self, tensor: Tensor | None) -> Tensor:
        """Return a flat view of all the storage that this tensor is in."""
        assert tensor is not None
        return tensor.as_strided((self.nbytes // tensor.itemsize,), (1,), 0)

    def is_private(self) -> bool:
        """Return whether we alone hold the storage, and it still has this value."""
        if self.is_overwritten or self.original() is not None or not (held := self.held()):
            return False
        return storage_users(held[0]) <= len(set(map(id, held))) and all(map(self.is_shown_by, held))

    def is_shown_by(self, tensor: Tensor) -> bool:
        """Return whether a tensor in our storage has had no write that the tracer has missed.

        NumPy writes without a trace. But a storage that it has been given can no longer be resized.
        """
        return tensor.dtype is self.dtype and version(tensor) <= self.version and tensor.untyped_storage().resizable()

    def made_again(self, use: "Use", now: int) -> tuple[Tensor, bool]:
        """Return a tensor in a storage with this value, and whether no other use will get the same storage."""
        if is_new := (tensor := self._cache) is None:
            tensor = self.recipe.run(now) if self.recipe else self.unpack()  # type: ignore[misc]
            soon = [one for one in self.uses if now - _SOON <= one.time <= now]
            self._waiting = {id(one) for one in soon if one.need is not None and one.tensor is None}
        self._waiting.discard(id(use))
        self._cache = tensor if self._waiting else None
        return tensor, is_new and not self._waiting


class Use:
    """A view of a value that autograd has saved, or that a recipe reads.

    `tensor` holds the value's storage, or is None if this use does not. A recipe's use has no `need` until a tensor has
    been dropped for that recipe. `time` counts the forward's operators, through which the backward goes in reverse.
    """

    __slots__ = ("__weakref__", "_geometry", "_version", "need", "tensor", "time", "value")

    def __init__(self, value: Value, view: Tensor, tensor: Tensor | None, time: int, need: Need | None) -> None:
        self.value, self.tensor, self.time, self.need = value, tensor, time, need
        self._geometry, self._version = (view.shape, view.stride(), view.storage_offset()), version(view)
        value.add_use(self)

    @property
    def strides(self) -> tuple[int, ...]:
        return self._geometry[1]

    def move_to(self, value: Value) -> None:
        self.value.remove_use(self)
        self.value, self.tensor = value, None
        value.add_use(self)

    def fetch(self, now: int, to_write: bool = False) -> Tensor:
        whole, is_own = self.value.made_again(self, now) if self.tensor is None else (self.tensor, False)
        if to_write and not is_own:
            whole = self.value.whole(whole).clone()
        return whole.as_strided(*self._geometry)

    def unpack(self) -> Tensor:
        """Give autograd the tensor that it has saved. It does not look for writes into a tensor that has hooks."""
        if self.tensor is None:
            with unobserved(), without_autocast():
                return self.fetch(self.time)
        if version(self.tensor) != self._version:
            raise modified_in_place(self.tensor, self._version)
        return self.tensor
