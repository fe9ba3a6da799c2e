"""The plugin for Hugging Face's Trainer, and for Accelerate."""

import functools
import sys
from typing import Any

import torch

from precision_plugin._arguments import refuse_unknown
from precision_plugin._core.scales import LossId
from precision_plugin._engine import check_set_up, new_engine, unpickled_engine
from precision_plugin._hardware import fastest_precision
from precision_plugin._kernels.choice import backend_for
from precision_plugin._policy import AUTO, Policy, make_policy
from precision_plugin._shims import methods
from precision_plugin._shims.accelerate import has_prepared, prepared_optimizers
from precision_plugin._shims.tensors import is_sharded

try:
    from accelerate import Accelerator
    from accelerate.optimizer import AcceleratedOptimizer
except ModuleNotFoundError as error:
    raise ImportError(
        'precision_plugin.huggingface needs accelerate: pip install "precision-plugin[huggingface]"'
    ) from error

from precision_plugin._hosts.huggingface.accelerator import Link, Method

__all__ = ["Attachment", "attach"]

_HOST_DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}
_SHARDING = "Launch with plain DDP. For FSDP2, use AmpPrecision under Lightning's Trainer or Fabric"
_REFUSED = {
    "DEEPSPEED": "DeepSpeed scales and steps by itself. Drop the plugin, or launch with plain DDP",
    "MEGATRON_LM": "Megatron-LM scales and steps by itself. Drop the plugin, or launch with plain DDP",
    "XLA": "XLA steps by itself. Drop the plugin, and use bf16=True",
    "FSDP": f"Accelerate's FSDP1 and FSDP2 cast the weights by themselves. {_SHARDING}",
}
_NEED_LIGHTNING = {
    "step_in_backward": "needs to know the clip before the backward",
    "skip_together": "needs to know which steps make one batch",
}


class Attachment:
    """The object that `attach` returns. The Trainer or Accelerator keeps working if you drop this object.

    Their pickles hold it, so that they are attached again when they are loaded.
    """

    def __init__(self, link: Link) -> None:
        self._link = link

    @property
    def precision(self) -> str:
        """The precision in use. If "auto" was given, this is the precision that was chosen."""
        return self._link.engine.policy.precision

    @property
    def skipped_steps(self) -> int:
        """How many optimizer steps have been skipped, those before a resume included."""
        return self._link.engine.skipped_steps()

    @property
    def float32_modules(self) -> list[str]:
        """The dotted names of the modules that the run itself has put into float32, those before a resume included."""
        return list(self._link.engine.promotions.names)

    @property
    def backend(self) -> str:
        """What runs the step: "native-cuda", "native-avx512", "native-avx2", "native-portable" or "torch"."""
        return "torch" if self._link.engine.policy.passthrough else backend_for(self._link.device).name

    def get_scale(self, loss_id: LossId = 0) -> float:
        """The scale that this loss's next backward will use."""
        return self._link.engine.scales().get(loss_id)

    def _connect(self, target: Any) -> None:
        if isinstance(target, Accelerator):
            self._link.connect(target)
        else:
            from precision_plugin._hosts.huggingface.trainer import Runs  # Accelerate's users need no transformers

            Runs(target, self._link)
            methods.wrap_for_good(target, "create_accelerator_and_postprocess", self._with_new_accelerator)
        methods.wrap_for_good(target, "__reduce_ex__", self._reduce)

    def _with_new_accelerator(self, trainer: Any, create: Method) -> None:
        create()
        self._connect(trainer.accelerator)

    # Copies and pickles. A pickle names `Attachment` and `_blank`, so those names and their data must stay.

    def __getstate__(self) -> dict[str, Any]:
        return {"engine": self._link.engine.pickled(), "device": self._link.device}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._link = Link(unpickled_engine(*state["engine"]), state["device"])

    def __deepcopy__(self, memo: dict[int, Any]) -> "Attachment":
        return self  # the deep copy of an Accelerator is that same Accelerator

    def _reduce(self, target: Any, _: Method, protocol: int) -> tuple[Any, ...]:
        """Describe the target without our wrappers. If an Accelerator's own run is under way, add what it trains."""
        twin, engine, models, optimizers = methods.unwrapped_copy(target), self._link.engine, [], []
        if isinstance(target, Accelerator):
            twin.scaler = None
            if not self._link.trainer_runs:
                models = engine.models
                optimizers = [one for one in prepared_optimizers(target) if one.optimizer in engine.added_optimizers]
        return self._blank, (type(target),), (twin.__reduce_ex__(protocol)[2], models, optimizers)

    def _blank(self, kind: type) -> Any:
        """Return an empty Trainer or Accelerator, which attaches itself as soon as it is given its state."""
        target: Any = object.__new__(kind)

        def fill(saved: tuple[Any, list[torch.nn.Module], list[Any]]) -> None:
            state, models, optimizers = saved
            del target.__setstate__
            getattr(target, "__setstate__", vars(target).update)(state)
            self._connect(target)
            # A model that holds its own Accelerator is still empty here. It becomes an ordinary module.
            if all(vars(part) for model in models for part in model.modules()):
                for model in models:
                    self._link.adopt(model)
                for optimizer in filter(vars, optimizers):
                    self._link.manage(optimizer)

        target.__setstate__ = fill
        return target


def attach(target: Any, precision: str | int | None = None, **plugin_arguments: Any) -> Attachment:
    """Give a `transformers.Trainer` or an `accelerate.Accelerator` the plugin's mixed precision.

        trainer = transformers.Trainer(model, args, train_dataset=data)
        attach(trainer, "bf16-true", state_bits=8)

    Args:
        target: A Trainer before its `train`, or an Accelerator before its `prepare`. Subclasses will do.
        precision: As for AmpPrecision. None takes the target's `bf16` or `fp16` setting, or else "16-mixed".
        plugin_arguments: Further keywords of AmpPrecision, except `step_in_backward` and `skip_together`.
    """
    refuse_unknown("attach", list(plugin_arguments), make_policy)
    is_trainer = isinstance(target, getattr(sys.modules.get("transformers.trainer"), "Trainer", ()))
    accelerator = target.accelerator if is_trainer else target
    if not isinstance(accelerator, Accelerator):
        name = f"{type(target).__module__}.{type(target).__qualname__}"
        raise TypeError(f"attach takes a transformers.Trainer or an accelerate.Accelerator, not {name}.")
    if _is_attached(accelerator):
        raise ValueError(
            "This is attached already. Call attach once; for other arguments, build a new Trainer or Accelerator."
        )
    _check_host(target, accelerator)
    return _attach(target, accelerator, _policy(accelerator, accelerator.mixed_precision, precision, plugin_arguments))


def _is_attached(accelerator: Accelerator) -> bool:
    return bool(methods.wrappers(accelerator, "backward"))


def _attach(target: Any, accelerator: Accelerator, policy: Policy) -> Attachment:
    if is_trainer := target is not accelerator:
        check_set_up(policy, [accelerator.unwrap_model(target.model, keep_torch_compile=False)], [])
    attachment = Attachment(Link(new_engine(policy, steps_end_batches=True), accelerator.device))
    attachment._connect(accelerator)
    if is_trainer:
        # Remove the autocast wrapper that an earlier `evaluate` may have left on the model.
        accelerator.unwrap_model(target.model, keep_fp32_wrapper=False)
        attachment._connect(target)
    return attachment


def _check_host(target: Any, accelerator: Accelerator) -> None:
    """Raise if the plugin cannot serve this Trainer or Accelerator, whatever the plugin's arguments are."""
    if reason := _REFUSED.get(accelerator.distributed_type.name):
        raise ValueError(f"The plugin does not work here: {reason}.")
    if accelerator.parallelism_config is not None and accelerator.parallelism_config.non_data_parallel_size > 1:
        raise ValueError(f"The plugin does not work with tensor, context or sequence parallelism. {_SHARDING}.")
    if target is not accelerator:
        _check_trainer(target)
    elif has_prepared(accelerator):
        raise ValueError(
            "attach comes too late: this Accelerator has prepared a model or an optimizer. Call attach before prepare."
        )


def _check_trainer(trainer: Any) -> None:
    if trainer.is_in_train or isinstance(trainer.optimizer, AcceleratedOptimizer):
        raise ValueError(
            "attach comes too late: this Trainer has begun to train. Call attach before train, on a new Trainer."
        )
    for name in ("bf16_full_eval", "fp16_full_eval"):
        if getattr(trainer.args, name):
            raise ValueError(
                f"{name}=True would round the trained weights for good. Drop it: the plugin evaluates in its precision."
            )
    if any(map(is_sharded, trainer.model.parameters())):
        raise ValueError(f"The plugin does not work with a model that is loaded in shards. {_SHARDING}.")


def _policy(accelerator: Accelerator, host: str, precision: object, arguments: dict[str, Any]) -> Policy:
    """Check the plugin's arguments. `host` is the `mixed_precision` with which they have to agree, or "no"."""
    if precision is None and arguments.get("opt_level") is None and host in _HOST_DTYPES:
        precision = host
    build = functools.partial(make_policy, precision, widens=True, **arguments)
    policy = build(chosen="32-true")
    if host != "no" and (policy.is_auto or policy.compute_dtype is not _HOST_DTYPES.get(host)):
        raise ValueError(
            f"The precisions disagree: attach got {AUTO if policy.is_auto else policy.precision!r}, but {host}=True "
            f"or mixed_precision={host!r} is set, in the arguments or by `accelerate launch`. "
            f'Make them the same, or give a Trainer {host}=False and Accelerate mixed_precision="no".'
        )
    for name, need in _NEED_LIGHTNING.items():
        if getattr(policy, name):
            raise ValueError(f"{name} {need}, which Accelerate does not tell. Drop {name}, or use Lightning's Trainer.")
    if not policy.is_auto:
        return policy

    def on_all_ranks(flag: bool) -> bool:
        return bool(accelerator.gather(torch.tensor([int(flag)], device=accelerator.device)).all())

    chosen, reason = fastest_precision(accelerator.device, on_all_ranks)
    accelerator.print(f'precision "auto" uses {chosen}, since {reason}.')
    return build(chosen=chosen)
