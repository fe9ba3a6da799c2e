"""`amp.initialize`, which turns apex's options into a policy and sets up an engine for the models."""

from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from precision_plugin import _policy as policy
from precision_plugin._arguments import parse_count, parse_flag, refuse_unknown
from precision_plugin._autocast import regions
from precision_plugin._autocast.models import add_hooks
from precision_plugin._engine import Engine, check_set_up, new_engine
from precision_plugin._hosts import loops
from precision_plugin._trees import HALF
from precision_plugin.amp._state import State, listed

_APEX_NAMES = {"precision": "opt_level and half_dtype", "min_scale": "min_loss_scale", "max_scale": "max_loss_scale"}


def _policy_of(level: str, half: torch.dtype, cast_model_type: Any, per_op: Any, **arguments: Any) -> policy.Policy:
    if cast_model_type not in (None, False, torch.float32, *HALF):
        raise ValueError(f"cast_model_type={cast_model_type!r} is invalid. Pass torch.float16, bfloat16 or float32.")
    if half not in HALF:
        raise ValueError(f"half_dtype={half!r} is invalid. Pass torch.float16 or torch.bfloat16.")
    half = cast_model_type if cast_model_type in HALF else half
    half_weights = level in ("O2", "O3") if cast_model_type is None else cast_model_type in HALF
    per_op = level == "O1" if per_op is None else parse_flag("patch_torch_functions", per_op)
    width = "16" if half is torch.float16 else "bf16"
    precision = f"{width}-true" if half_weights else f"{width}-mixed" if per_op else "32-true"
    if arguments["loss_scale"] is None:
        arguments["loss_scale"] = "dynamic" if level in ("O1", "O2") and half is torch.float16 else 1.0
    if arguments["master_weights"] is None:
        arguments["master_weights"] = False if arguments.get("stochastic_rounding") else level != "O3"
    norms = arguments.pop("keep_batchnorm_fp32")
    float32_norms = level != "O3" if norms is None else parse_flag("keep_batchnorm_fp32", norms)
    return policy.make_policy(precision, float32_norms=float32_norms, shows_half=True, **arguments)


def _engine_for(wanted: policy.Policy, owners: list[Any]) -> Engine:
    """Return the engine to use. If one of the models or optimizers already belongs to a run, that run continues."""
    earlier = next((State.by_owner[one] for one in owners if one in State.by_owner), None)
    if earlier is None:
        return new_engine(wanted, steps_end_batches=True)
    if earlier.policy == wanted:
        return earlier
    earlier.close()
    for owner in [owner for owner, engine in State.by_owner.items() if engine is earlier]:
        del State.by_owner[owner]
    return earlier.successor(wanted)


def initialize(
    models: Any,
    optimizers: Any = None,
    enabled: bool = True,
    opt_level: str = "O1",
    cast_model_type: torch.dtype | None = None,
    patch_torch_functions: bool | None = None,
    keep_batchnorm_fp32: bool | str | None = None,
    master_weights: bool | None = None,
    loss_scale: float | str | None = None,
    cast_model_outputs: torch.dtype | None = None,
    num_losses: int = 1,
    verbosity: int = 1,
    min_loss_scale: float | None = None,
    max_loss_scale: float = policy.MAX_SCALE,
    *,
    half_dtype: torch.dtype = torch.float16,
    **options: Any,
) -> Any:
    """Set up models and optimizers in place, and return them as they were given.

    Args:
        models, optimizers: One of each, or lists.
        opt_level: "O0" is float32, as is `enabled=False`. "O1" is autocast, "O2" half weights with masters, and "O3"
            half weights alone.
        cast_model_type, patch_torch_functions, keep_batchnorm_fp32, master_weights: Override the level, as in apex.
        loss_scale: "dynamic", "adaptive" or a number.
        min_loss_scale, max_loss_scale: The range of a dynamic or adaptive scale.
        cast_model_outputs: The dtype that the models return, in the place of float32.
        num_losses: The minimum number of scales that `amp.state_dict` lists.
        verbosity: Accepted, and without effect.
        half_dtype: torch.float16 or torch.bfloat16.
        options: Further keywords of AmpPrecision, such as `keep_float32` or `growth_interval`.
    """
    refuse_unknown("amp.initialize", list(options), policy.make_policy)
    for name in options.keys() & _APEX_NAMES:
        raise TypeError(f"amp.initialize has no argument {name}. It has apex's names, so pass {_APEX_NAMES[name]}.")
    level = policy.parse_opt_level(opt_level) if enabled else "O0"
    model_list, optimizer_list = listed(models), listed(optimizers)
    if not all([isinstance(m, nn.Module) for m in model_list] + [hasattr(o, "param_groups") for o in optimizer_list]):
        raise TypeError("amp.initialize takes a module or a list of modules, then an optimizer or a list of them.")
    if options.get("skip_together"):
        raise ValueError("skip_together needs batches, which amp does not know. Name both optimizers in scale_loss.")
    for name in ("compact_checkpoints", "step_in_backward"):
        if parse_flag(name, options.get(name, False)):
            raise ValueError(f"{name} needs a Trainer, and under amp your own loop saves and steps. Drop {name}.")
    wanted = policy.make_policy("32-true")
    if enabled:
        wanted = _policy_of(
            level, half_dtype, cast_model_type, patch_torch_functions, keep_batchnorm_fp32=keep_batchnorm_fp32,
            master_weights=master_weights, loss_scale=loss_scale, max_scale=max_loss_scale,
            min_scale=policy.MIN_SCALE if min_loss_scale is None else min_loss_scale, **options,
        )  # fmt: skip
    count = parse_count("num_losses", num_losses)
    engine = _start(wanted, model_list, optimizer_list, cast_model_outputs)
    engine.allow_loss_ids(count)
    State.latest, State.num_losses = engine, count
    # If the caller passed an iterator, it is exhausted by now, so a list is returned in its place.
    models = models if isinstance(models, nn.Module | list | tuple) else model_list
    if optimizers is None:
        return models
    as_given = hasattr(optimizers, "param_groups") or isinstance(optimizers, list | tuple)
    return models, optimizers if as_given else optimizer_list


def _start(wanted: policy.Policy, roots: list[nn.Module], optimizers: list[Optimizer], outputs: Any) -> Engine:
    parts = [module for root in roots for module in root.modules()]
    check_set_up(wanted, roots, optimizers)
    for root in roots:
        wrapped = any(isinstance(module, nn.parallel.DistributedDataParallel) for module in root.modules())
        if wanted.half_weights and wrapped and not any(part in State.by_owner for part in parts):
            raise ValueError(
                "amp.initialize got a model inside DistributedDataParallel, which would stop averaging once its "
                "weights are cast. Call amp.initialize first, then wrap the model."
            )
    engine = _engine_for(wanted, [*parts, *optimizers])
    for root in roots:
        while isinstance(root, nn.DataParallel | nn.parallel.DistributedDataParallel):
            root = root.module
        if loops.adopt(engine, root, regions.device_type_of(root, ()), under_amp=True) and (
            wanted.compute_dtype is not torch.float32 or outputs is not None
        ):
            inputs = wanted.compute_dtype if wanted.half_weights else None
            dtypes = wanted.compute_dtype, inputs, outputs
            region = regions.Region(*dtypes, optional=inputs is None, uncached=not wanted.cache_casts)
            add_hooks(root, region.install(root))
        State.by_owner[root] = engine
    for optimizer in optimizers:
        engine.add_optimizer(optimizer)
        State.by_owner[optimizer] = engine
    return engine
