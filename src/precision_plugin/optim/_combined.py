"""An optimizer that combines several others."""

import copy
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from precision_plugin._interrupts import uninterrupted
from precision_plugin._shims.optimizers import run_state_dict_hooks
from precision_plugin.optim._stepping import parameters


class _State(MutableMapping[Tensor, Any]):
    """The state of all parts, as one mapping."""

    def __init__(self, parts: list[Optimizer]) -> None:
        self._parts = parts

    def _of(self, p: Tensor) -> Any:
        for part in self._parts:
            if p in part.state:
                return part.state
        return next((part.state for part in self._parts if any(p is own for own in parameters(part))), {})

    def __getitem__(self, p: Tensor) -> Any:
        return self._of(p)[p]

    def __setitem__(self, p: Tensor, value: Any) -> None:
        self._of(p)[p] = value

    def __delitem__(self, p: Tensor) -> None:
        del self._of(p)[p]

    def __contains__(self, p: object) -> bool:
        return any(p in part.state for part in self._parts)

    def get(self, p: Tensor, default: Any = None) -> Any:
        return self._of(p).get(p, default)

    def __iter__(self) -> Iterator[Tensor]:
        return (p for part in self._parts for p in part.state)

    def __len__(self) -> int:
        return sum(len(part.state) for part in self._parts)


class Combined(Optimizer):
    """Several optimizers, each with parameters of its own, as one: Muon on matrices and AdamW on the rest, say.

    Its `param_groups` are those of the parts, in order, so one scheduler serves all. A new group goes to the last
    part. Under the plugin, the parts are clipped together and skip a step together. Each part for which the plugin
    has an update rule runs on the kernels.

    Args:
        optimizers: The parts. No parameter may be in two of them.
    """

    def __init__(self, *optimizers: Optimizer) -> None:
        if not optimizers or not all(isinstance(part, Optimizer) for part in optimizers):
            given = ", ".join(type(part).__name__ for part in optimizers) or "nothing"
            raise TypeError(f"Combined takes one or more optimizers, but got {given}. Write Combined(muon, adamw).")
        if any(isinstance(part, torch.optim.LBFGS) for part in optimizers):
            raise ValueError("Combined runs the closure once, but LBFGS needs it several times. Use LBFGS alone.")
        self.optimizers: list[Optimizer] = [
            inner for part in optimizers for inner in (part.optimizers if isinstance(part, Combined) else [part])
        ]
        self._refuse_shared([])
        first, *others = (part.defaults for part in self.optimizers)
        self.defaults = {name: value for name, value in first.items() if all(name in other for other in others)}
        if "betas" not in self.defaults and all({"momentum", "betas"} & own.keys() for own in (first, *others)):
            self.defaults["momentum"] = None  # lets a scheduler cycle the momentum; see `_step_parts`
        super().__setstate__({})  # sets up the hooks, without the groups that __init__ would make

    def _refuse_shared(self, new: list[Any]) -> None:
        owners: dict[int, str] = {}
        for number, part in enumerate(self.optimizers):
            more = [{"params": new}] if part is self.optimizers[-1] else []
            for group_number, group in enumerate([*part.param_groups, *more]):
                for index, p in enumerate(group["params"]):
                    name = f" {group['param_names'][index]!r}" if "param_names" in group else ""
                    place = f"parameter {index}{name} in group {group_number} of part {number} ({type(part).__name__})"
                    if (earlier := owners.setdefault(id(p), place)) != place and f"of part {number} (" not in earlier:
                        raise ValueError(
                            f"A tensor of shape {tuple(p.shape)} is given to two optimizers: it is {earlier}, and "
                            f"{place}. Give it to one. Parts that are built from named_parameters() show its name here."
                        )

    def __getstate__(self) -> dict[str, Any]:
        return {"optimizers": self.optimizers, "defaults": self.defaults}

    def __repr__(self) -> str:
        return f"Combined({', '.join(map(repr, self.optimizers))})"

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        return [group for part in self.optimizers for group in part.param_groups]

    @property
    def state(self) -> _State:  # type: ignore[override]
        return _State(self.optimizers)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        given = param_group["params"]
        param_group["params"] = [given] if isinstance(given, Tensor) else list(given)
        self._refuse_shared([p[1] if isinstance(p, tuple) else p for p in param_group["params"]])
        self.optimizers[-1].add_param_group(param_group)

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        for part in self.optimizers:
            part.zero_grad(*args, **kwargs)

    @uninterrupted
    def _step_parts(self) -> None:
        """Step each part.

        A scheduler that cycles the momentum writes the same key into every group. If that key is "momentum", a part
        that reads "betas" would ignore it, so the value is copied into the first beta.
        """
        for part in self.optimizers:
            for group in part.param_groups if "momentum" not in part.defaults else ():
                if "momentum" in group and "betas" in group:
                    group["betas"] = (group["momentum"], *group["betas"][1:])
            part.step()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Call `closure` once, step each part, and return what `closure` returned."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        self._step_parts()
        return loss

    def state_dict(self) -> dict[str, Any]:
        """Return the state of all parts in the layout of a single optimizer."""
        run_state_dict_hooks(self, "state_dict_pre")
        state: dict[int, Any] = {}
        groups: list[dict[str, Any]] = []
        for part in self.optimizers:
            saved, first = part.state_dict(), sum(len(group["params"]) for group in groups)
            state.update({first + key: own for key, own in saved["state"].items()})
            groups += [{**group, "params": [first + key for key in group["params"]]} for group in saved["param_groups"]]
        return dict(run_state_dict_hooks(self, "state_dict_post", {"state": state, "param_groups": groups}))

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        saved = run_state_dict_hooks(self, "load_state_dict_pre", copy.copy(state_dict))
        groups = list(saved["param_groups"])
        ours, theirs = ([len(group["params"]) for group in some] for some in (self.param_groups, groups))
        if ours != theirs:
            raise ValueError(
                f"The saved groups have {theirs} parameters, but this Combined's have {ours}. "
                "Build it from the same parts, in the same order."
            )
        for part in self.optimizers:
            own, groups = groups[: len(part.param_groups)], groups[len(part.param_groups) :]
            places = {key: place for place, key in enumerate(key for group in own for key in group["params"])}
            part.load_state_dict(
                {
                    "state": {places[key]: value for key, value in saved["state"].items() if key in places},
                    "param_groups": [{**group, "params": [places[key] for key in group["params"]]} for group in own],
                }
            )
        run_state_dict_hooks(self, "load_state_dict_post")
