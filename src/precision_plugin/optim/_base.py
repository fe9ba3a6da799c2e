"""The base classes of the fused optimizers, and of the optimizers that wrap another optimizer."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

from precision_plugin._arguments import parse_state_bits
from precision_plugin._interrupts import uninterrupted
from precision_plugin._kernels.backend import Control
from precision_plugin._kernels.rules import Rule
from precision_plugin._store import packed
from precision_plugin.optim._coded_state import load_in_8_bits
from precision_plugin.optim._float32_state import keep_float32_state
from precision_plugin.optim._masters import save_and_load_masters
from precision_plugin.optim._step_counts import save_counts_on_host
from precision_plugin.optim._stepping import Update, parameters, torch_rule


class FusedOptimizer(Optimizer):
    _rule: ClassVar[Rule]
    _step_supports_amp_scaling = True  # torch's GradScaler then hands over grad_scale and found_inf
    # These settings are kept out of `param_groups`, where loading a checkpoint would overwrite them.
    state_bits, master_weights, stochastic_rounding = 32, False, False

    def __init__(
        self,
        params: ParamsT,
        defaults: dict[str, Any],
        set_grad_none: bool,
        state_bits: int,
        master_weights: bool,
        stochastic_rounding: bool,
    ) -> None:
        if master_weights and stochastic_rounding:
            raise ValueError("stochastic_rounding=True takes the place of masters. Drop master_weights=True.")
        self.state_bits, self.master_weights = parse_state_bits(state_bits), master_weights
        self.stochastic_rounding = stochastic_rounding
        super().__init__(params, {**defaults, "set_grad_none": set_grad_none})
        if self.state_bits == 8 and (reason := why_not_8_bits(self, self._rule)):
            raise ValueError(f"state_bits=8 does not work here: {reason}.")
        self._register_hooks()

    def _register_hooks(self) -> None:
        keep_float32_state(self)
        self.register_state_dict_post_hook(save_counts_on_host)
        if self.state_bits == 8:
            load_in_8_bits(self, self._rule)
        if self.master_weights:
            save_and_load_masters(self)

    def __getstate__(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in ("state_bits", "master_weights", "stochastic_rounding")}
        return {**super().__getstate__(), **own}

    def __setstate__(self, state: dict[str, Any]) -> None:
        unpickling = "defaults" not in vars(self)
        if "_storage" in state:  # version 0.2 pickled the storage settings as one tuple
            self.state_bits, _, self.master_weights = state.pop("_storage")
        super().__setstate__(state)
        if unpickling:
            self._register_hooks()
        for group in self.param_groups:
            for name, value in self.defaults.items():
                group.setdefault(name, value)
            group_step = group.pop("step", 0)  # apex keeps one step count for each group, not for each parameter
            for p in group["params"]:
                own = self.state.get(p, {})
                if "exp_avg" in own and "step" in self._rule.state(group) and not isinstance(own.get("step"), Tensor):
                    count = float(own.get("step", group_step))
                    own["step"] = torch.tensor(count, dtype=torch.float32, device="cpu")

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        if self.stochastic_rounding and any(p.dtype is torch.float16 for p in param_group["params"]):
            self.param_groups.pop()
            raise ValueError(
                "stochastic_rounding=True rounds bfloat16 parameters, but these are float16. "
                "Convert the model with model.bfloat16(), or pass master_weights=True instead."
            )

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        super().zero_grad(self.defaults["set_grad_none"] if set_to_none is None else set_to_none)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the parameters that have a gradient, and return what `closure` returned."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        scale, found_inf = vars(self).get("grad_scale"), vars(self).get("found_inf")
        control = Control(grad_scale=scale, found_inf=found_inf, write_grads=scale is not None)
        if self.param_groups:
            self._update(control)
        return loss

    @torch.compiler.disable
    @uninterrupted
    def _update(self, control: Control) -> None:
        with packed(parameters(self)):
            Update(self, self._rule).run(control)


def why_not_8_bits(optimizer: Optimizer, rule: Rule | None) -> str | None:
    if optimizer.defaults.get("differentiable"):
        return "autograd cannot follow a step through 8-bit moments. Drop differentiable=True"
    if rule is None or not rule.coded_moments:
        return (
            f"{type(optimizer).__name__} cannot keep its state in 8 bits. Use torch.optim.Adam, AdamW or SGD, with no "
            "subclass or wrapper, or FusedAdam, FusedSGD, FusedLAMB or FusedLion; or pass state_bits=32"
        )
    if any(group.get("amsgrad") for group in optimizer.param_groups):
        return "AMSGrad's running maximum would keep every rounding error. Drop amsgrad=True, or pass state_bits=32"
    return None


def native_rule(optimizer: Optimizer, fuse_torch: bool) -> Rule | None:
    """Return the update rule with which the kernels can replace this optimizer's `step`, or None if there is none."""
    if isinstance(optimizer, FusedOptimizer):
        own_step = getattr(type(optimizer).step, "__wrapped__", None) is FusedOptimizer.step
        rule = optimizer._rule if own_step else None
    else:
        rule = torch_rule(optimizer) if fuse_torch else None
    return None if rule is None or optimizer.defaults.get("differentiable") else rule


class OptimizerWrapper(Optimizer):
    """An Optimizer that shares the groups and state of an inner optimizer, even after that one loads a checkpoint."""

    param_groups: Any = property(attrgetter("optimizer.param_groups"))
    state: Any = property(attrgetter("optimizer.state"))
    defaults: Any = property(attrgetter("optimizer.defaults"))

    def __init__(self, optimizer: Optimizer) -> None:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(
                f"{type(self).__name__} wraps an optimizer, but got {type(optimizer).__name__}. "
                f"Write {type(self).__name__}(torch.optim.SGD(model.parameters(), lr=0.1))."
            )
        self.optimizer = optimizer
        super().__setstate__({})  # sets up the hooks, without the groups that __init__ would make

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "step" and name[0] != "_"}

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.optimizer.add_param_group(param_group)

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        self.optimizer.zero_grad(*args, **kwargs)

    def state_dict(self) -> dict[str, Any]:
        return self.optimizer.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(state_dict)
