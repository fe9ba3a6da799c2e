"""apex's `amp` for plain training loops: `from precision_plugin import amp`.

docs/apex.md lists the differences from apex. This is the only module with global state.
"""

import functools
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from precision_plugin._core import checkpoint, loops, models, policy, regions
from precision_plugin._core import optimizers as _optimizers
from precision_plugin._core.engine import Engine
from precision_plugin._core.scale import MAX_LOSS_IDS, LossId, ScaleState
from precision_plugin._kernels.masters import HALF
from precision_plugin.optim._base import OptimizerWrapper

__all__ = [
    "disable_casts", "float_function", "half_function", "init", "initialize", "load_state_dict", "master_params",
    "promote_function", "register_float_function", "register_half_function", "register_promote_function",
    "scale_loss", "state_dict",
]  # fmt: skip


class _State:
    latest: Engine | None = None
    num_losses = 1
    by_owner: ClassVar["weakref.WeakKeyDictionary[Any, Engine]"] = weakref.WeakKeyDictionary()  # models, optimizers


def _listed(value: Any) -> list[Any]:
    single = isinstance(value, nn.Module) or hasattr(value, "param_groups") or not isinstance(value, Iterable)
    return [] if value is None else [value] if single else list(value)


def _policy(level: str, half: torch.dtype, cast_model_type: Any, per_op: Any, **arguments: Any) -> policy.Policy:
    if cast_model_type not in (None, False, torch.float32, *HALF):
        raise ValueError(f"cast_model_type={cast_model_type!r} is invalid. Pass torch.float16, bfloat16 or float32.")
    if half not in HALF:
        raise ValueError(f"half_dtype={half!r} is invalid. Pass torch.float16 or torch.bfloat16.")
    half = cast_model_type if cast_model_type in HALF else half
    half_weights = level in ("O2", "O3") if cast_model_type is None else cast_model_type in HALF
    per_op = level == "O1" if per_op is None else policy.parse_flag("patch_torch_functions", per_op)
    width = "16" if half is torch.float16 else "bf16"
    precision = f"{width}-true" if half_weights else f"{width}-mixed" if per_op else "32-true"
    if arguments["loss_scale"] is None:
        arguments["loss_scale"] = "dynamic" if level in ("O1", "O2") and half is torch.float16 else 1.0
    if arguments["master_weights"] is None:
        arguments["master_weights"] = level != "O3"
    norms = arguments.pop("keep_batchnorm_fp32")
    float32_norms = level != "O3" if norms is None else policy.parse_flag("keep_batchnorm_fp32", norms)
    return policy.make_policy(precision, float32_norms=float32_norms, **arguments)


def _engine_for(wanted: policy.Policy, owners: list[Any]) -> Engine:
    """Initialising again continues the run that the model or the optimizer already belongs to."""
    earlier = next((_State.by_owner[one] for one in owners if one in _State.by_owner), None)
    if earlier is None:
        return Engine(wanted, steps_end_batches=True)
    if earlier.policy == wanted:
        return earlier
    earlier.release()
    for owner in [owner for owner, engine in _State.by_owner.items() if engine is earlier]:
        del _State.by_owner[owner]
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
    max_loss_scale: float = 2.0**24,
    *,
    half_dtype: torch.dtype = torch.float16,
    **options: Any,
) -> Any:
    """Set up models and optimizers in place, and return them as they were given.

    `half_dtype=torch.bfloat16` chooses bfloat16. `options` are further keywords of AmpPrecision,
    such as `keep_float32` or `growth_interval`.
    """
    level = policy.parse_opt_level(opt_level) if enabled else "O0"
    model_list, optimizer_list = _listed(models), _listed(optimizers)
    if not all(isinstance(m, nn.Module) for m in model_list) or not all(
        hasattr(o, "param_groups") for o in optimizer_list
    ):
        raise TypeError("amp.initialize takes a module or a list of modules, then an optimizer or a list of them.")
    if options.get("skip_together"):
        raise ValueError("skip_together needs batches, which amp does not know. Name both optimizers in scale_loss.")
    wanted = policy.make_policy("32-true")
    if enabled:
        wanted = _policy(
            level, half_dtype, cast_model_type, patch_torch_functions, keep_batchnorm_fp32=keep_batchnorm_fp32,
            master_weights=master_weights, loss_scale=loss_scale, max_scale=max_loss_scale,
            min_scale=policy.MIN_SCALE if min_loss_scale is None else min_loss_scale, **options,
        )  # fmt: skip
    count = policy.parse_count("num_losses", num_losses)
    engine = _start(wanted, model_list, optimizer_list, cast_model_outputs)
    engine.scales.limit = max(MAX_LOSS_IDS, count)
    _State.latest, _State.num_losses = engine, count
    models = models if isinstance(models, nn.Module | list | tuple) else model_list
    if optimizers is None:
        return models
    return models, optimizers if hasattr(optimizers, "param_groups") or isinstance(
        optimizers, list | tuple
    ) else optimizer_list


def _start(wanted: policy.Policy, roots: list[nn.Module], optimizers: list[Optimizer], outputs: Any) -> Engine:
    parts = [module for root in roots for module in root.modules()]
    engine = _engine_for(wanted, [*parts, *optimizers])
    for root in roots:
        models.check_names(root, wanted)
        wrapped = any(isinstance(module, nn.parallel.DistributedDataParallel) for module in root.modules())
        if wanted.half_weights and wrapped and not any(part in _State.by_owner for part in parts):
            raise ValueError(
                "amp.initialize got a model inside DistributedDataParallel, which would stop averaging once its "
                "weights are cast. Call amp.initialize first, then wrap the model."
            )
    for root in roots:
        while isinstance(root, nn.DataParallel | nn.parallel.DistributedDataParallel):
            root = root.module
        if loops.adopt(engine, root) and (wanted.compute_dtype is not torch.float32 or outputs is not None):
            inputs = wanted.compute_dtype if wanted.half_weights else None
            region = regions.Region(wanted.compute_dtype, inputs, outputs or torch.float32, optional=inputs is None)
            models.add_hooks(root, region.install(root))
        _State.by_owner[root] = engine
    for optimizer in optimizers:
        engine.stepper.watch(optimizer)
        _State.by_owner[optimizer] = engine
    return engine


def _latest() -> Engine:
    if _State.latest is None:
        raise RuntimeError("amp is not set up. Call amp.initialize(model, optimizer) first.")
    return _State.latest


def _engine_of(optimizers: list[Optimizer]) -> Engine:
    members = (member for optimizer in optimizers for member in _optimizers.family(optimizer))
    return next((_State.by_owner[member] for member in members if member in _State.by_owner), None) or _latest()


@contextmanager
def scale_loss(
    loss: Tensor,
    optimizers: Any,
    loss_id: LossId = 0,
    model: Any = None,
    delay_unscale: bool = False,
    delay_overflow_check: bool = False,
) -> Iterator[Tensor]:
    """Yield the float32 loss times its scale. On exit the gradients are true, and the scale moves.

    After an overflow, the next `step()` of each of `optimizers` does nothing. The two delays
    put off only the moving of the scale.
    """
    named = _listed(optimizers)
    engine = _engine_of(named)
    records = [engine.stepper.watch(optimizer) for optimizer in named]
    for optimizer in named:
        _State.by_owner.setdefault(optimizer, engine)
    with engine.backward(loss, loss_id, reveal=True) as scaled:
        yield scaled
    if engine.backward_overflowed and any(engine.overflowed(optimizer) for optimizer in named):
        for record in records:
            record.doomed = True
    if not delay_unscale and not delay_overflow_check:
        engine.end_batch()


def master_params(optimizer: Optimizer) -> Iterator[Tensor]:
    """The float32 values that the optimizer updates, with the gradients that it will use."""
    engine = _engine_of([optimizer])
    for p in _optimizers.parameters(optimizer):
        yield _optimizers.exposed_master(p) if engine.policy.master_weights and p.dtype in HALF else p


def state_dict(destination: dict[str, Any] | None = None) -> dict[str, Any]:
    """The scales, in apex's layout."""
    scales = _latest().scales
    destination = OrderedDict() if destination is None else destination
    ids = list(dict.fromkeys([*range(_State.num_losses), *scales.states]))
    for index, loss_id in enumerate(ids):
        state = scales.states.get(loss_id, ScaleState(scales.get(loss_id), found=True))
        destination[f"loss_scaler{index}"] = checkpoint.as_apex(index, loss_id, state)
    return destination


def load_state_dict(state_dict: dict[str, Any]) -> None:
    """Takes what `state_dict` wrote, here or in apex."""
    _latest().load_state_dict(state_dict, "amp")


@contextmanager
def disable_casts() -> Iterator[None]:
    """Under O1, run the enclosed code, models included, in the dtypes of its tensors."""
    with regions.casts_disabled() if _casting() else nullcontext():
        yield


def _casting() -> torch.dtype | None:
    engine = _State.latest
    if engine is None or not engine.policy.precision.endswith("mixed") or regions.casts_are_disabled():
        return None
    return engine.policy.compute_dtype


def _with_casts(function: Callable[..., Any], choose: Callable[[torch.dtype, Any], torch.dtype]) -> Callable[..., Any]:
    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        half = _casting()
        if half is None:
            return function(*args, **kwargs)
        dtype = choose(half, (args, kwargs))
        args, kwargs = regions.cast((args, kwargs), dtype)
        with regions.casts_disabled() if dtype is not half else nullcontext():
            return function(*args, **kwargs)

    return wrapper


def _widest(half: torch.dtype, arguments: Any) -> torch.dtype:
    dtypes = [t.dtype for t in regions.flatten(arguments) if isinstance(t, Tensor) and t.is_floating_point()]
    return functools.reduce(torch.promote_types, dtypes, half)


def half_function(function: Callable[..., Any]) -> Callable[..., Any]:
    """Under O1, cast the function's floating arguments to half precision."""
    return _with_casts(function, lambda half, _: half)


def float_function(function: Callable[..., Any]) -> Callable[..., Any]:
    """Under O1, run the function in float32."""
    return _with_casts(function, lambda *_: torch.float32)


def promote_function(function: Callable[..., Any]) -> Callable[..., Any]:
    """Under O1, cast the function's floating arguments to the widest of their dtypes."""
    return _with_casts(function, _widest)


def _register(decorator: Callable[..., Any], module: Any, name: str) -> None:
    if not hasattr(module, name):
        raise ValueError(f"{module!r} has no function named {name!r}. Pass the module that defines it.")
    setattr(module, name, decorator(getattr(module, name)))


register_half_function = functools.partial(_register, half_function)
register_float_function = functools.partial(_register, float_function)
register_promote_function = functools.partial(_register, promote_function)


class _NumberedLosses(OptimizerWrapper):
    """Gives the losses between two steps the ids 0, 1 and so on."""

    def __init__(self, optimizer: Optimizer, first_id: int, count: int) -> None:
        super().__init__(optimizer)
        self.first_id, self.count, self.done = first_id, count, 0

    def scale_loss(self, loss: Tensor) -> AbstractContextManager[Tensor]:
        self.done += 1
        return scale_loss(loss, self.optimizer, self.first_id + (self.done - 1) % self.count)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        self.done = 0
        return self.optimizer.step() if closure is None else self.optimizer.step(closure)


class _Handle:
    """What `init` returns."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._ids = 0

    def is_active(self) -> bool:
        return not self._engine.policy.passthrough

    def scale_loss(self, loss: Tensor, optimizer: Optimizer) -> AbstractContextManager[Tensor]:
        _State.by_owner[optimizer] = self._engine
        return scale_loss(loss, optimizer)

    def wrap_optimizer(self, optimizer: Optimizer, num_loss: int = 1) -> _NumberedLosses:
        _State.by_owner[optimizer] = self._engine
        self._ids += policy.parse_count("num_loss", num_loss)
        _State.num_losses = max(_State.num_losses, self._ids)
        return _NumberedLosses(optimizer, self._ids - num_loss, num_loss)

    def autocast(self) -> AbstractContextManager[Any]:
        """The casts, for a forward: `init` is given no model to put them on."""
        device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
        return torch.autocast(device.type, torch.float16, enabled=self.is_active())


def init(
    enabled: bool = True,
    loss_scale: float | str = "dynamic",
    enable_caching: bool = True,
    verbose: bool = False,
    allow_banned: bool = False,
) -> _Handle:
    """apex's older interface. It scales losses; for casts, wrap the forward in `handle.autocast()`."""
    wanted = policy.make_policy("16-mixed", loss_scale=loss_scale) if enabled else policy.make_policy("32-true")
    _State.latest, _State.num_losses = Engine(wanted, steps_end_batches=True), 1
    return _Handle(_State.latest)
