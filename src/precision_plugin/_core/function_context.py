"""Lets the backward of an autograd Function be retried after a failure, for example with other dtypes."""

from typing import Any

from torch import Tensor

from precision_plugin._compat.function_nodes import watch_saved_tensors
from precision_plugin._core.undo import Undo
from precision_plugin._shims.tensors import version


class Attempts:
    """Records the attempts to run one node's backward. The node is also the `ctx` that the Function gets."""

    def __init__(self, node: Any, grads: list[Tensor], undo: Undo) -> None:
        self.node, self._attributes = node, dict(vars(node))
        self.errors: dict[object, Exception] = {}  # the error from each way of running the backward that has failed
        self.kept: list[Tensor] = []  # the tensors that the Function has kept for its backward
        self._versions = [(grad, version(grad)) for grad in grads]
        self._note_kept([value for value in self._attributes.values() if isinstance(value, Tensor)])
        watch_saved_tensors(undo, node, self._note_kept)
        undo.callback(self._free)

    def _free(self) -> None:
        """Drop all tensors, since tracebacks and the node's temporary class may keep this object alive."""
        for container in (self.errors, self.kept, self._versions, self._attributes):
            container.clear()

    def _note_kept(self, tensors: list[Tensor]) -> None:
        self.kept += tensors
        self._versions += [(tensor, version(tensor)) for tensor in tensors]

    def have_written(self) -> bool:
        """Return whether an attempt has written into a gradient or a kept tensor, which would mislead a retry."""
        return any([version(tensor) != before for tensor, before in self._versions])

    def note_failure(self, way: object, error: Exception) -> None:
        """Record the error, and restore the attributes of `ctx`, which a backward often deletes to free memory."""
        self.errors[way] = error
        vars(self.node).clear()
        vars(self.node).update(self._attributes)
