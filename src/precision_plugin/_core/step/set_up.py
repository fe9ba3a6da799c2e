"""Checks that an optimizer supports the run's settings, and prepares its state for the run."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from precision_plugin._core.step.parts import family, parts_of
from precision_plugin._policy import Policy
from precision_plugin._shims import methods
from precision_plugin._shims.optimizers import SHARE_WEIGHTS, allow_no_groups, is_zero, shares_of_zero, takes_hooks
from precision_plugin._store import broadcast
from precision_plugin.optim import Combined
from precision_plugin.optim._base import FusedOptimizer, native_rule, why_not_8_bits
from precision_plugin.optim._coded_state import load_in_8_bits
from precision_plugin.optim._float32_state import keep_float32_state, widen_state
from precision_plugin.optim._step_counts import give_counts_back, save_counts_on_host
from precision_plugin.optim._stepping import parameters, torch_rule


def not_in_backward(reason: str) -> ValueError:
    """Return the error for a program that cannot use `step_in_backward`. `reason` gives the cause and a fix."""
    return ValueError(f"step_in_backward=True does not work here: {reason}, or drop step_in_backward.")


def check(optimizer: Optimizer, policy: Policy, is_rounded: Callable[[Tensor], bool]) -> None:
    """Raise a ValueError if the optimizer cannot support `state_bits=8`, `step_in_backward` or `stochastic_rounding`.

    For `state_bits=8` it is enough that one of the optimizer's parts can hold 8-bit state. `is_rounded` says whether a
    parameter is stored in bfloat16, so that stochastic rounding applies to it.
    """
    update_rules = [(part, native_rule(part, policy.fuse_optimizers)) for part in parts_of(optimizer)]
    if policy.state_bits == 8 and all(reasons := [why_not_8_bits(*pair) for pair in update_rules]):
        raise ValueError(f"state_bits=8 does not work here: {reasons[0]}.")
    for part in [part for part, update_rule in update_rules if policy.step_in_backward and update_rule is None]:
        raise not_in_backward(
            f"our kernels cannot stand in for {type(part).__name__}. Use torch.optim.Adam, AdamW, SGD or Adagrad, "
            "with no subclass or wrapper, or a fused class of precision_plugin.optim"
        )
    for part, update_rule in update_rules if policy.stochastic_rounding else ():
        if update_rule is None and any(map(is_rounded, parameters(part))):
            raise ValueError(
                f"stochastic_rounding=True happens in our kernels, which cannot stand in for {type(part).__name__}. "
                "Drop stochastic_rounding, so that the weights get masters. Or use torch.optim.Adam, AdamW, SGD or "
                "Adagrad, with no subclass or wrapper, or a fused class of precision_plugin.optim."
            )


def check_capture(policy: Policy, runs_on_kernels: bool) -> None:
    """Raise if a CUDA graph cannot capture this step. A replay runs no Python, so the host can decide nothing in it."""
    obstacles = {
        'its loss scale moves. Use "bf16-mixed", or a fixed loss_scale': policy.moving_scale,
        "half weights must be packed before each step. Use a mixed precision": policy.half_weights,
        "skip_spikes judges each step on the host. Drop skip_spikes": policy.skip_spikes is not None,
        "the optimizer runs its own code or has step hooks. Use Adam, AdamW, SGD, Adagrad or a fused class of "
        "precision_plugin.optim, without hooks": not runs_on_kernels,
    }
    for reason, applies in obstacles.items():
        if applies:
            raise RuntimeError(f"precision-plugin cannot let a CUDA graph capture this step, since {reason}.")


def _share_as_stored(zero: Any, method: Any) -> None:
    for rank, params in shares_of_zero(zero).items():
        broadcast(params, rank, zero.process_group)


def prepare(optimizer: Optimizer, policy: Policy) -> list[Any]:
    """Make the optimizer load and save float32 state, whatever its weights' dtype. Return the handles of the hooks."""
    hooks = []
    for part in parts_of(optimizer) if policy.state_bits == 8 else ():
        if (update_rule := native_rule(part, policy.fuse_optimizers)) is not None and update_rule.coded_moments:
            hooks += load_in_8_bits(part, update_rule)
    # ZeRO keeps a reference to the state that it has loaded for its local optimizer, which would keep the float32
    # tensors alive.
    if is_zero(optimizer):
        hooks.append(optimizer.register_load_state_dict_post_hook(lambda zero: zero.state.clear()))
    if is_zero(optimizer) and policy.half_weights:
        methods.wrap(optimizer, SHARE_WEIGHTS, _share_as_stored)
    for member in filter(takes_hooks, family(optimizer)):
        widen_state(member)
        if not isinstance(member, FusedOptimizer | Combined):  # these, or their parts, already have such hooks
            hooks += keep_float32_state(member)
        if torch_rule(member) is not None:
            allow_no_groups(member)
            hooks.append(member.register_state_dict_post_hook(save_counts_on_host, prepend=True))
    return hooks


def give_back(optimizer: Optimizer) -> None:
    """At the end of a run, unwrap the optimizer's methods, and put its step counts where torch expects them."""
    methods.unwrap_all(optimizer)
    for member in family(optimizer):
        if isinstance(member, FusedOptimizer) or torch_rule(member) is not None:
            give_counts_back(member)
