"""Prepares an optimizer for `state_bits=8` and `stochastic_rounding=True`, or says why it cannot have them."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from precision_plugin._core.policy import Policy
from precision_plugin._core.step import optimizers
from precision_plugin._kernels.half_weight import close, refresh, stored_dtype
from precision_plugin._torch_shim import as_stored
from precision_plugin.optim._base import native_rule, why_not_8_bits
from precision_plugin.optim._coded_state import load_in_8_bits


def check(optimizer: Optimizer, policy: Policy) -> None:
    """Of a Combined, one part with 8-bit state is enough."""
    rules = [(part, native_rule(part, policy.fuse_optimizers)) for part in optimizers.parts(optimizer)]
    if policy.state_bits == 8 and all(reasons := [why_not_8_bits(*pair) for pair in rules]):
        raise ValueError(f"state_bits=8 does not work here: {reasons[0]}.")
    for part, rule in rules if policy.stochastic_rounding else ():
        if rule is None and any(stored_dtype(p) is torch.bfloat16 for p in optimizers.parameters(part)):
            raise ValueError(
                f"stochastic_rounding=True happens in our kernels, which cannot stand in for {type(part).__name__}. "
                "Drop stochastic_rounding, so that the weights get masters. Or use torch.optim.Adam, AdamW, SGD or "
                "Adagrad, with no subclass or wrapper, or a fused class of precision_plugin.optim."
            )


def loading_hooks(optimizer: Optimizer, policy: Policy) -> list[RemovableHandle]:
    hooks: list[RemovableHandle] = []
    for part in optimizers.parts(optimizer) if policy.state_bits == 8 else ():
        if (rule := native_rule(part, policy.fuse_optimizers)) is not None and rule.coded_moments:
            hooks += load_in_8_bits(part, rule)
    if hooks and optimizers.local_optimizer(optimizer) is not optimizer:
        # ZeRO hands its inner optimizer the loaded moments, and keeps them too, which would keep them in float32.
        hooks.append(optimizer.register_load_state_dict_post_hook(lambda outer: outer.state.clear()))
    return hooks


@contextmanager
def around_step(optimizer: Optimizer, policy: Policy) -> Iterator[None]:
    """ZeRO ends its step with a broadcast of all weights. Those that have no master need no float32 copy for it."""
    if not policy.stochastic_rounding or optimizers.local_optimizer(optimizer) is optimizer:
        yield
        return
    close(params := optimizers.parameters(optimizer))
    with as_stored():
        yield
    refresh(params)
