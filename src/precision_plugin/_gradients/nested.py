"""A backward that starts while one of ours is under way."""

from typing import Any

from precision_plugin._gradients.graph import Graph
from precision_plugin._gradients.running import Running, Visit, made_true
from precision_plugin._gradients.tensors import true_afterwards
from precision_plugin._shims.backwards import Call
from precision_plugin._trees import mapped, tensors_in


def run_nested(place: Running | Visit, call: Call) -> Any:
    """From user code its seeds are true, and so must its results be. From anywhere else they carry the scale."""
    if isinstance(place, Running):
        place.nested += 1
        return call.run()
    running, seeds = place.running, tensors_in(call.seeds)
    running.nested += 1
    scale, known = running.scale or 1.0, set(map(id, running.params))
    others = [leaf for leaf in Graph(call.outputs).leaves if id(leaf) not in known] if call.accumulate_grad else []
    with true_afterwards(others, scale), place.left(seeds[0].device if seeds else None):
        results = call.run(scale)
    return mapped(results, lambda grad: made_true(grad, scale))
