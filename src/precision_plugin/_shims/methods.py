"""Wraps a method of one object, for what no hook can do."""

import copy
import functools
import types
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


class Wrapped:
    """`around` gets the object, the method and its arguments. The method is None if the object had none."""

    def __init__(self, owner: object, name: str, around: Callable[..., Any], earlier: Any = None) -> None:
        self._owner, self._name, self.around, self.earlier = weakref.ref(owner), name, around, earlier

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        owner, inherited = self._owner(), getattr(type(self._owner()), self._name, None)
        return self.around(owner, self.earlier or (inherited and functools.partial(inherited, owner)), *args, **kwargs)

    @property
    def __wrapped__(self) -> Any:
        """For `inspect.signature`."""
        return Wrapped(self._owner(), self._name, lambda _, method: method, self.earlier)()

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self._owner(), self._name)  # a copy has the plain method


class KeptInCopies(Wrapped):
    """A deep copy of the object has the wrapper too. A pickle does not, so that it opens without this package."""

    def __init__(self, owner: object, name: str, around: Callable[..., Any]) -> None:
        super().__init__(owner, name, around)
        self._kept_alive = owner  # as by a bound method: `copy.deepcopy(model).save()` holds no other reference to it

    def __deepcopy__(self, memo: dict[int, Any]) -> Wrapped:
        return KeptInCopies(copy.deepcopy(self._owner(), memo), self._name, self.around)


def _as_function(wrapped: Wrapped) -> Any:
    """torch.compile keeps its graphs for any `forward` with the same code, but only if that is a plain function."""

    def forward(*args: Any, **kwargs: Any) -> Any:
        return wrapped(*args, **kwargs)

    vars(forward)["__wrapped__"] = wrapped
    return forward


def _ours(method: Any) -> Wrapped | None:
    if isinstance(method, types.FunctionType) and method.__globals__ is globals():
        method = vars(method).get("__wrapped__")
    return method if isinstance(method, Wrapped) else None


def wrappers(owner: object, name: str) -> list[Callable[..., Any]]:
    """The innermost first."""
    found, method = list[Any](), _ours(vars(owner).get(name))
    while method is not None:
        found, method = [method.around, *found], _ours(method.earlier)
    return found


def wrap(owner: object, name: str, around: Callable[..., Any]) -> None:
    """Once for each function, or each function that is behind a partial."""
    if getattr(around, "func", around) not in [getattr(one, "func", one) for one in wrappers(owner, name)]:
        method = Wrapped(owner, name, around, vars(owner).get(name))
        vars(owner)[name] = _as_function(method) if name == "forward" else method


def wrap_for_good(owner: object, name: str, around: Callable[..., Any]) -> None:
    """Like a bound method, this keeps its object alive: `build().train()` holds no other reference to it."""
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
