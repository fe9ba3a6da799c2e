"""Wraps a method of a single object, in cases where no hook is available.

Each wrapper is a partial of `_call`, and whatever it has replaced stays among the object's attributes. Accelerate makes
shallow copies of modules, and can bind only such attributes to a copy.
"""

import copy
import functools
import itertools
import types
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from precision_plugin._shims.autograd import never_compile_alone
from precision_plugin._shims.modules import CALL

Around = Callable[..., Any]


def _call(owner: object, name: str, around: Around, key: str, /, *args: Any, **kwargs: Any) -> Any:
    """Call `around(owner, method, *args, **kwargs)`.

    `method` is the object's attribute `key`, or else its class's method, or None if the class has none of that name.
    """
    method = vars(owner).get(key) if key else None
    # The compiler of torch 2.11 cannot tell whether a partial is true, so each is compared with None.
    if method is None and (inherited := getattr(type(owner), name, None)) is not None:
        method = functools.partial(inherited, owner)
    return around(owner, method, *args, **kwargs)


class Wrapped(functools.partial[Any]):
    """A partial of `_call` that holds the object weakly, so that the object is freed as soon as it is dropped."""

    __slots__ = ("_owner", "_rest")
    _owner: Callable[[], object]
    _rest: tuple[str, Around, str]

    def __new__(cls, owner: object, name: str, around: Around, key: str = "") -> "Wrapped":
        self = super().__new__(cls, _call)
        self._owner, self._rest = weakref.ref(owner), (name, around, key)
        return self

    @property
    def args(self) -> tuple[Any, ...]:
        return (self._owner(), *self._rest)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return _call(self._owner(), *self._rest, *args, **kwargs)

    @property
    def __wrapped__(self) -> Any:
        """The method that was replaced, which `inspect.signature` looks for."""
        name, _, key = self._rest
        return _call(self._owner(), name, lambda _, method: method, key)

    def __reduce__(self) -> tuple[Any, ...]:
        owner, name = self.args[:2]
        if not hasattr(type(owner), name):
            raise TypeError(
                f"During a run, the __dict__ of this {type(owner).__name__} holds methods that are bound to it, which "
                "a copy would go on calling. Copy or pickle the module itself, as in copy.deepcopy(module)."
            )
        return getattr, (owner, name)  # a copy or pickle of the object gets the unwrapped method


class KeptInCopies(Wrapped):
    """A wrapper that deep copies of the object keep. A pickle drops it, so that it loads without this package."""

    def __init__(self, owner: object, name: str, around: Around) -> None:
        # Keep the object alive, as a bound method does. `copy.deepcopy(model).save()` holds no other reference to it.
        self._owner = lambda: owner

    def __deepcopy__(self, memo: dict[int, Any]) -> Wrapped:
        return KeptInCopies(copy.deepcopy(self._owner(), memo), *self._rest[:2])


never_compile_alone(_call)
never_compile_alone(Wrapped.__call__)
_codes: "weakref.WeakKeyDictionary[type, types.CodeType]" = weakref.WeakKeyDictionary()


def _as_function(wrapped: Wrapped) -> Any:
    """Turn the wrapper into a plain function.

    torch.compile reuses its graphs for any `forward` with the same code, but only if `forward` is a plain function. It
    keeps only a few graphs for one code. So each class gets a copy of the code, and `_call` gets no graph of its own.
    """

    owner, (name, around, key) = wrapped._owner, wrapped._rest

    def forward(*args: Any, **kwargs: Any) -> Any:
        return _call(owner(), name, around, key, *args, **kwargs)

    forward.__code__ = _codes.setdefault(type(wrapped.args[0]), forward.__code__.replace())
    vars(forward)["__wrapped__"] = wrapped
    return forward


def _ours(method: Any) -> Any:
    """Return the partial of `_call` that the method is or stands for, or None if it is no wrapper of ours."""
    if isinstance(method, types.FunctionType) and method.__globals__ is globals():
        method = vars(method).get("__wrapped__")
    return method if isinstance(method, functools.partial) and method.func is _call else None


def _set_aside(owner: object, name: str) -> str:
    """Move the object's own method to an unused attribute, and return that attribute's name, or "" if it has none."""
    if name not in vars(owner):
        return ""
    key = next(key for i in itertools.count() if (key := f"_replaced_{name}_{i}") not in vars(owner))
    vars(owner)[key] = _ours(method := vars(owner)[name]) or method
    return key


def _wrapped_names(owner: object) -> list[str]:
    return [name for name, method in vars(owner).items() if (ours := _ours(method)) and ours.args[1] == name]


def wrappers(owner: object, name: str) -> list[Around]:
    """Return the `around` functions that wrap this method of the object, the innermost first."""
    method = _ours(vars(owner).get(name))
    return [*wrappers(owner, method.args[3]), method.args[2]] if method else []


def wrap(owner: object, name: str, around: Around, as_partial: bool = False) -> None:
    """Wrap the object's method in `around`, unless that function wraps it already. Partials count as their function.

    A method that torch.compile may trace becomes a plain function, except with `as_partial`.
    """
    if getattr(around, "func", around) not in [getattr(one, "func", one) for one in wrappers(owner, name)]:
        method = Wrapped(owner, name, around, _set_aside(owner, name))
        vars(owner)[name] = _as_function(method) if name in ("forward", CALL) and not as_partial else method


def wrap_for_good(owner: object, name: str, around: Around) -> None:
    """Wrap the object's method permanently.

    Like a bound method, the wrapper keeps the object alive, since `build().train()` holds no other reference to it.
    """
    method = getattr(owner, name)
    wrapper = functools.partial(_call, owner, name, around, _set_aside(owner, name))
    vars(owner)[name] = functools.update_wrapper(wrapper, method)


def wrap_like(owner: object, other: object) -> None:
    """Give the object the wrappers that the other one has, in the place of its own."""
    wanted = [(name, around) for name in _wrapped_names(other) for around in wrappers(other, name)]
    unwrap_all(owner)
    for name, around in wanted:
        wrap(owner, name, around)


def _unwrap(owner: object, name: str) -> None:
    if (key := _ours(vars(owner).pop(name)).args[3]) in vars(owner):
        vars(owner)[name] = vars(owner).pop(key)


@contextmanager
def wrapped(owner: object, name: str, around: Around) -> Iterator[None]:
    vars(owner)[name] = Wrapped(owner, name, around, _set_aside(owner, name))
    try:
        yield
    finally:
        _unwrap(owner, name)


def unwrap_all(owner: object) -> None:
    """Remove the object's wrappers, and any that it holds under another name, as a compiled module does."""
    for name in _wrapped_names(owner):
        while _ours(vars(owner).get(name)):
            _unwrap(owner, name)
    for name in vars(owner):
        while method := _ours(vars(owner)[name]):
            vars(owner)[name] = method.__wrapped__


def unwrapped_copy(owner: object) -> Any:
    """Return a shallow copy of the object without our wrappers."""
    twin = object.__new__(type(owner))
    vars(twin).update(vars(owner))
    unwrap_all(twin)
    return twin
