"""Looks into an autograd graph."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor
from torch.autograd.function import BackwardCFunction

from precision_plugin._shims.autograd import ACCUMULATOR


def graph_nodes(roots: Iterable[Any]) -> list[Any]:
    """Each autograd node that the given ones lead to, once."""
    nodes = [node for node in dict.fromkeys(roots) if node is not None]
    seen = {None, *nodes}
    for node in nodes:
        for earlier, _ in node.next_functions:
            if earlier not in seen:
                seen.add(earlier)
                nodes.append(earlier)
    return nodes


def inspect(outputs: list[Tensor]) -> tuple[list[Tensor], set[str]]:
    """The leaves of the graph, and the names of its nodes that are written in Python.

    Such a node can do anything. In activation checkpointing it hides a graph of its own.
    """
    nodes = graph_nodes(output.grad_fn for output in outputs)
    leaves = [node.variable for node in nodes if type(node) is ACCUMULATOR]
    leaves += [output for output in outputs if output.grad_fn is None]
    return leaves, {kind.__name__ for kind in set(map(type, nodes)) if issubclass(kind, BackwardCFunction)}
