"""Lets the backward of an autograd Function be retried after a failure, for example with other dtypes."""

from typing import Any

from torch import Tensor

from precision_plugin._compat.function_nodes import saved_tensors
from precision_plugin._core.undo import Undo
from precision_plugin._shims.tensors import version


class NeedsHalf(Exception):
    """The backward is about to do something that may depend on its tensors being half."""


class NotLinear(RuntimeError):
    """The backward must get scaled gradients, and has given a wrong result for them. No other attempt can help."""


class Attempts:
    """Records the attempts to run one node's backward. The node is also the `ctx` that the Function gets."""

    def __init__(self, node: Any, grads: list[Tensor], undo: Undo) -> None:
        self.node, self._attributes = node, dict(vars(node))
        self.errors: dict[object, Exception] = {}  # the error from each way of running the backward that has failed
        # The tensors that the Function has kept for its backward.
        self.kept = [value for value in self._attributes.values() if isinstance(value, Tensor)]
        self.kept += saved_tensors(undo, node)
        self._versions = [(tensor, version(tensor)) for tensor in (*grads, *self.kept)]
        undo.callback(self._free)

    def _free(self) -> None:
        """Drop all tensors, since tracebacks may keep this object alive."""
        for container in (self.errors, self.kept, self._versions, self._attributes):
            container.clear()

    def have_written(self) -> bool:
        """Return whether an attempt has written into a gradient or a kept tensor, which would mislead a retry."""
        return any([version(tensor) != before for tensor, before in self._versions])

    def need_half(self) -> bool:
        """Return whether an attempt has reached a kernel that may need half tensors."""
        return any([isinstance(error, NeedsHalf) for error in self.errors.values()])

    def note_failure(self, way: object, error: Exception) -> None:
        """Record the error, and restore the attributes of `ctx`, which a backward often deletes to free memory."""
        self.errors[way] = error
        vars(self.node).clear()
        vars(self.node).update(self._attributes)
