"""A small network, and the ways in which users hook into its backward."""

from typing import NamedTuple

from support.harness import Wide

import torch
from torch import nn

LIMIT = 0.002


def clamp(grad):
    return grad.clamp(-LIMIT, LIMIT)


def clamp_all(grads, *_):
    return tuple(None if grad is None else clamp(grad) for grad in grads)


class Clamp(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return clamp(grad)


class Way(NamedTuple):
    set_up: object = None  # gets the network, before the run
    on_hidden: object = None  # gets the network and its hidden activation, and may return another


class Hooked(nn.Module):
    def __init__(self, way=None):
        super().__init__()
        self.first, self.last, self.way = Wide(8, 16), Wide(16, 4), way or Way()
        self.seen, self.kept = [], []
        if self.way.set_up:
            self.way.set_up(self)

    def forward(self, x):
        hidden = self.first(x).tanh()
        changed = self.way.on_hidden(self, hidden) if self.way.on_hidden and hidden.requires_grad else None
        return self.last(changed if isinstance(changed, torch.Tensor) else hidden)

    def see(self, grad):
        self.seen.append(grad.detach().to("cpu", copy=True))

    def collect(self):
        while self.kept:
            self.see(self.kept.pop().grad)


def _each(register):
    return Way(lambda net: [register(p) for p in net.parameters()])


def _write(grad):
    grad.data.clamp_(-LIMIT, LIMIT)


def _replace(p):
    p.grad = clamp(p.grad)


def _on_accumulator(net, hidden):
    node = torch.autograd.graph.get_gradient_edge(net.first.weight).node
    if "seen" not in node.metadata:
        node.metadata["seen"] = node.register_hook(lambda *_: _write(net.first.weight.grad))


def _retain(net, hidden):
    hidden.retain_grad()
    net.kept.append(hidden)


def _retain_for_hook(net, hidden):
    (later := hidden * 1).retain_grad()
    hidden.register_hook(lambda _: net.see(later.grad))
    return later


def _add_leaf(net, hidden):
    net.kept.append(leaf := torch.zeros_like(hidden, requires_grad=True))
    return hidden + leaf


CHANGERS = {
    "parameter": _each(lambda p: p.register_hook(clamp)),
    "weight decay": _each(lambda p: p.register_hook(lambda grad: grad + 0.3 * p)),
    "written": _each(lambda p: p.register_hook(_write)),
    "after accumulation": _each(lambda p: p.register_post_accumulate_grad_hook(lambda p: _write(p.grad))),
    "replaced after accumulation": _each(lambda p: p.register_post_accumulate_grad_hook(_replace)),
    "activation": Way(on_hidden=lambda net, hidden: hidden.register_hook(clamp)),
    "before a node": Way(on_hidden=lambda net, hidden: hidden.grad_fn.register_prehook(clamp_all)),
    "after a node": Way(on_hidden=lambda net, hidden: hidden.grad_fn.register_hook(clamp_all)),
    "accumulator": Way(on_hidden=_on_accumulator),
    "module": Way(lambda net: net.last.register_full_backward_hook(lambda _, grads, __: clamp_all(grads))),
    "before a module": Way(lambda net: net.last.register_full_backward_pre_hook(lambda _, grads: clamp_all(grads))),
    "function": Way(on_hidden=lambda net, hidden: Clamp.apply(hidden)),
}
OBSERVERS = {
    "parameter": Way(lambda net: net.first.weight.register_hook(net.see)),
    "after accumulation": Way(
        lambda net: net.last.weight.register_post_accumulate_grad_hook(lambda p: net.see(p.grad))
    ),
    "another's grad": Way(lambda net: net.first.weight.register_hook(lambda _: net.see(net.last.weight.grad))),
    "activation": Way(on_hidden=lambda net, hidden: hidden.register_hook(net.see)),
    "node": Way(on_hidden=lambda net, hidden: hidden.grad_fn.register_hook(lambda made, _: net.see(made[0]))),
    "module": Way(lambda net: net.last.register_full_backward_hook(lambda _, __, grads: net.see(grads[0]))),
    "several": Way(
        lambda net: None,
        lambda net, hidden: torch.autograd.graph.register_multi_grad_hook([hidden], lambda grads: net.see(grads[0])),
    ),
    "retain_grad": Way(on_hidden=_retain),
    "retain_grad in a hook": Way(on_hidden=_retain_for_hook),
    "leaf": Way(on_hidden=_add_leaf),
}
