"""Walks an autograd graph, to find its leaves and the nodes of autograd Functions."""

from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import GradientEdge

from precision_plugin._compat.function_nodes import function_of
from precision_plugin._shims.autograd import ACCUMULATOR, gradient_dtypes

# This node of torch's is written in Python, but only passes its gradients on.
HARMLESS = {"BackwardHookFunctionBackward"}


def graph_nodes(roots: Iterable[Any], known: Collection[Any] = ()) -> list[Any]:
    """Return each autograd node that can be reached from `roots`, once. The walk stops at the `known` nodes."""
    nodes = [node for node in dict.fromkeys(roots) if node is not None and node not in known]
    seen = {None, *nodes}
    for node in nodes:
        for earlier, _ in node.next_functions:
            if earlier not in seen and earlier not in known:
                seen.add(earlier)
                nodes.append(earlier)
    return nodes


class Graph:
    """The autograd graph that leads to some outputs, which may be tensors or gradient edges."""

    def __init__(self, outputs: Iterable[Any], known: Collection[Any] = ()) -> None:
        self._roots = roots = [(one, one.grad_fn if isinstance(one, Tensor) else one.node) for one in outputs]
        self.nodes = graph_nodes([node for _, node in roots], known)
        self.leaves: list[Tensor] = [node.variable for node in self.nodes if type(node) is ACCUMULATOR]
        self.leaves += [one for one, node in roots if node is None]
        # A Function's node can run any code. Under reentrant activation checkpointing it hides a graph of its own.
        # Our own Functions are as plain as torch's operators.
        kinds = {kind for kind in set(map(type, self.nodes)) if issubclass(kind, BackwardCFunction)}
        kinds = {kind for kind in kinds if not function_of(kind).__module__.startswith("precision_plugin.")}
        self.function_nodes = [node for node in self.nodes if type(node) in kinds] if kinds else []
        self.function_names = {kind.__name__ for kind in kinds}

    def edges_into(self, names: set[str]) -> tuple[GradientEdge, ...]:
        """Return the edges into nodes with these names, if their gradients can be computed without any such node."""
        named = {node for node in self.nodes if type(node).__name__ in names}
        behind = set(graph_nodes(earlier for node in named for earlier, _ in node.next_functions))
        edges: list[Any] = [(node, one.output_nr) for one, node in self._roots]
        edges += [edge for node in self.nodes for edge in node.next_functions]
        return tuple(GradientEdge(*edge) for edge in dict.fromkeys(edges) if edge[0] in named and edge[0] not in behind)

    def holds_float16(self) -> bool:
        return any(torch.float16 in gradient_dtypes(node) for node in self.nodes)
