"""apex's `fp16_utils`, on the same engine as `amp`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from precision_plugin._autocast.models import add_hooks
from precision_plugin._autocast.regions import Region
from precision_plugin._core.step.calls import StepOptions
from precision_plugin._engine import new_engine, unpickled_engine
from precision_plugin._policy import make_policy
from precision_plugin._store import give_masters, stored_dtype, unrounded_copy, write
from precision_plugin._trees import HALF
from precision_plugin.optim._base import OptimizerWrapper
from precision_plugin.optim._stepping import parameters

__all__ = ["FP16Model", "FP16_Optimizer", "network_to_half"]

_SCALE_ARGUMENTS = {"init_scale": "init_scale", "scale_window": "growth_interval"}


def network_to_half(network: nn.Module) -> nn.Module:
    """Give the network half weights and inputs, in place. Normalisation layers stay in float32."""
    new_engine(make_policy("16-true", shows_half=True)).add_model(network)
    add_hooks(network, Region(torch.float16, torch.float16, torch.float16).install(network))
    return network


class FP16Model(nn.Module):
    """`network_to_half` as a module, which holds the network as `network`."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network_to_half(network)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.network(*args, **kwargs)


class FP16_Optimizer(OptimizerWrapper):
    """Adds loss scaling and float32 masters to an optimizer over half weights.

    Args:
        init_optimizer: The optimizer, whose groups and state this one shares.
        static_loss_scale: The scale, unless `dynamic_loss_scale` is set.
        dynamic_loss_args: A dict with `init_scale` and `scale_window`. The latter is the number of steps without an
            overflow after which the scale doubles.
        verbose: Accepted, and without effect.
    """

    def __init__(
        self,
        init_optimizer: Optimizer,
        static_loss_scale: float = 1.0,
        dynamic_loss_scale: bool = False,
        dynamic_loss_args: dict[str, Any] | None = None,
        verbose: bool = True,
    ) -> None:
        arguments = dict(dynamic_loss_args or {})
        if arguments.pop("scale_factor", 2) != 2 or not arguments.keys() <= _SCALE_ARGUMENTS.keys():
            raise ValueError(
                f"dynamic_loss_args={dynamic_loss_args} is not supported. "
                "Pass init_scale and scale_window; scale_factor must stay 2."
            )
        policy = make_policy(
            "16-true",
            loss_scale="dynamic" if dynamic_loss_scale else static_loss_scale,
            **{_SCALE_ARGUMENTS[name]: value for name, value in arguments.items()},
        )
        super().__init__(init_optimizer)
        self._engine = new_engine(policy, steps_end_batches=True)
        self._engine.add_optimizer(init_optimizer)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_engine": self._engine.pickled()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({**state, "_engine": unpickled_engine(*state["_engine"])})
        self._engine.add_optimizer(self.optimizer)

    @property
    def loss_scale(self) -> float:
        return self._engine.scales().get(0)

    @property
    def overflow(self) -> bool:
        """Whether the next step will be skipped or, from a step until the next backward, whether that step was."""
        return self._engine.found_inf(self.optimizer) or self._engine.was_skipped(self.optimizer, since_backward=True)

    @torch.compiler.disable
    def backward(self, loss: Tensor, update_master_grads: bool = True, retain_graph: bool = False) -> None:
        """Run a scaled backward. When this returns, the gradients are unscaled, and accumulated in float32."""
        with self._engine.backward(loss) as scaled:
            scaled.backward(retain_graph=retain_graph)

    def update_master_grads(self) -> None:
        """Kept for apex programs. `backward` leaves nothing to be done here."""

    @torch.compiler.disable
    def clip_master_grads(self, max_norm: float, norm_type: float = 2) -> float:
        """Clip the gradients, and return their norm from before the clip. Return -1 after an overflow."""
        if self._engine.found_inf(self.optimizer):
            return -1
        return float(nn.utils.clip_grad_norm_(parameters(self.optimizer), max_norm, norm_type))

    @torch.compiler.disable
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        return self._engine.step(self.optimizer, closure, StepOptions())

    def zero_grad(self, set_to_none: bool = True, set_grads_to_None: bool = True) -> None:
        self.optimizer.zero_grad(set_to_none and set_grads_to_None)

    def _half_groups(self) -> list[list[Tensor]]:
        return [[p for p in group["params"] if stored_dtype(p) in HALF] for group in self.param_groups]

    def state_dict(self) -> dict[str, Any]:
        return {
            "loss_scaler": self._engine.state_dict(),
            "optimizer_state_dict": self.optimizer.state_dict(),
            "fp32_from_fp16": [[unrounded_copy(p) for p in group] for group in self._half_groups()],
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        groups, saved = self._half_groups(), state_dict.get("fp32_from_fp16", ())
        if [[p.shape for p in group] for group in groups] != [[value.shape for value in group] for group in saved]:
            raise ValueError(
                "The state's 'fp32_from_fp16' does not match this optimizer's half parameters. "
                "Load the state of an FP16_Optimizer over the same model."
            )
        self._engine.load_state_dict(state_dict["loss_scaler"], "loss_scaler")
        self.optimizer.load_state_dict(state_dict["optimizer_state_dict"])
        for group, values in zip(groups, saved, strict=True):
            give_masters(group)
            for p, value in zip(group, values, strict=True):
                write(p, value)
