"""Lets the backward of an autograd Function be tried in one way, and then in another."""

from typing import Any

from torch import Tensor

from precision_plugin._shims.tensors import version

_DELETED = object()


class Context:
    """Stands in for the `ctx` of a Function during its backward.

    The saved tensors are unpacked only once, since an activation checkpoint allows no more. Attributes that the
    backward sets or deletes reach the real `ctx` only when an attempt has succeeded.
    """

    def __init__(self, attempts: "Attempts") -> None:
        vars(self)["_attempts"] = attempts

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # so that `isinstance` takes it for the real one
        return type(self._attempts.node)

    @property
    def saved_tensors(self) -> tuple[Any, ...]:
        return self._attempts.unpack()  # type: ignore[no-any-return]

    def __getattr__(self, name: str) -> Any:
        if name not in self._attempts.changes:
            return getattr(self._attempts.node, name)
        if (value := self._attempts.changes[name]) is _DELETED:
            raise AttributeError(name)
        return value

    def __setattr__(self, name: str, value: Any) -> None:
        self._attempts.changes[name] = value

    def __delattr__(self, name: str) -> None:
        self._attempts.changes[name] = _DELETED


class Attempts:
    """The attempts at one node's backward."""

    def __init__(self, node: Any, grads: list[Tensor]) -> None:
        self.node, self.changes = node, dict[str, Any]()
        self.kept = [value for value in vars(node).values() if isinstance(value, Tensor)]  # and those saved, once read
        self.errors: dict[object, Exception] = {}  # by the way that has failed
        self._saved: tuple[Any, ...] | None = None
        self._versions = [(tensor, version(tensor)) for tensor in (*grads, *self.kept)]

    def unpack(self) -> tuple[Any, ...]:
        if self._saved is None:
            self._saved = self.node.saved_tensors
            self.kept += (tensors := [one for one in self._saved if one is not None])
            self._versions += [(tensor, version(tensor)) for tensor in tensors]
        return self._saved

    def new_context(self) -> Context:
        self.changes.clear()
        return Context(self)

    def have_written(self) -> bool:
        """Whether an attempt has written into a gradient or into a kept tensor, which the next would then misread."""
        return any([version(tensor) != before for tensor, before in self._versions])

    def commit(self) -> None:
        for name, value in self.changes.items():
            vars(self.node).pop(name, None) if value is _DELETED else setattr(self.node, name, value)
        self.changes.clear()
