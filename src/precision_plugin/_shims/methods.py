"""Wraps a method of a single object, in cases where no hook is available."""

import copy
import functools
import types
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


class Wrapped:
    """A replacement for a method, which calls `around(owner, method, *args, **kwargs)`.

    `method` is the method that was replaced, or None if the object had no method of that name.
    """

    def __init__(self, owner: object, name: str, around: Callable[..., Any], earlier: Any = None) -> None:
        self._owner, self._name, self.around, self.earlier = weakref.ref(owner), name, around, earlier

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        owner, inherited = self._owner(), getattr(type(self._owner()), self._name, None)
        return self.around(owner, self.earlier or (inherited and functools.partial(inherited, owner)), *args, **kwargs)

    @property
    def __wrapped__(self) -> Any:
        """The method that was replaced, which `inspect.signature` looks for."""
        return Wrapped(self._owner(), self._name, lambda _, method: method, self.earlier)()

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self._owner(), self._name)  # a copy or pickle of the object gets the unwrapped method


class KeptInCopies(Wrapped):
    """A wrapper that deep copies of the object keep. A pickle drops it, so that it loads without this package."""

    def __init__(self, owner: object, name: str, around: Callable[..., Any]) -> None:
        super().__init__(owner, name, around)
        # Keep the object alive, as a bound method does. `copy.deepcopy(model).save()` holds no other reference to it.
        self._kept_alive = owner

    def __deepcopy__(self, memo: dict[int, Any]) -> Wrapped:
        return KeptInCopies(copy.deepcopy(self._owner(), memo), self._name, self.around)


def _as_function(wrapped: Wrapped) -> Any:
    """Turn the wrapper into a plain function.

    torch.compile reuses its graphs for any `forward` with the same code, but only if `forward` is a plain function.
    """

    def forward(*args: Any, **kwargs: Any) -> Any:
        return wrapped(*args, **kwargs)

    vars(forward)["__wrapped__"] = wrapped
    return forward


def _ours(method: Any) -> Wrapped | None:
    if isinstance(method, types.FunctionType) and method.__globals__ is globals():
        method = vars(method).get("__wrapped__")
    return method if isinstance(method, Wrapped) else None


def wrappers(owner: object, name: str) -> list[Callable[..., Any]]:
    """Return the `around` functions that wrap this method of the object, the innermost first."""
    found, method = list[Any](), _ours(vars(owner).get(name))
    while method is not None:
        found, method = [method.around, *found], _ours(method.earlier)
    return found


def wrap(owner: object, name: str, around: Callable[..., Any]) -> None:
    """Wrap the object's method in `around`, unless that function wraps it already. Partials count as their function."""
    if getattr(around, "func", around) not in [getattr(one, "func", one) for one in wrappers(owner, name)]:
        method = Wrapped(owner, name, around, vars(owner).get(name))
        vars(owner)[name] = _as_function(method) if name == "forward" else method


def wrap_for_good(owner: object, name: str, around: Callable[..., Any]) -> None:
    """Wrap the object's method permanently.

    Like a bound method, the wrapper keeps the object alive, since `build().train()` holds no other reference to it.
    """
    method = getattr(owner, name)
    setattr(owner, name, functools.update_wrapper(functools.partial(around, owner, method), method))


def _unwrap(owner: object, name: str) -> None:
    method = _ours(vars(owner).pop(name))
    if method is not None and method.earlier is not None:
        vars(owner)[name] = method.earlier


@contextmanager
def wrapped(owner: object, name: str, around: Callable[..., Any]) -> Iterator[None]:
    vars(owner)[name] = Wrapped(owner, name, around, vars(owner).get(name))
    try:
        yield
    finally:
        _unwrap(owner, name)


def unwrap_all(owner: object) -> None:
    for name in list(vars(owner)):
        while _ours(vars(owner).get(name)) is not None:
            _unwrap(owner, name)
