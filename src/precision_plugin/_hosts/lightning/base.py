"""What the Trainer's and Fabric's plugins share: their arguments, their state, and the methods that users call."""

import copy
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from lightning_utilities.core.rank_zero import rank_zero_info
from torch import Tensor
from torch.optim import Optimizer

from precision_plugin import _files
from precision_plugin._arguments import named_errors
from precision_plugin._core import checkpoint
from precision_plugin._core.scales import LossId
from precision_plugin._engine import Engine, new_engine, unpickled_engine
from precision_plugin._hardware import fastest_precision, is_initialized
from precision_plugin._hosts.lightning.mailbox import Mailbox
from precision_plugin._hosts.scaler import Scaler
from precision_plugin._kernels.choice import backend_for
from precision_plugin._policy import AUTO, INIT_SCALE, MAX_SCALE, MIN_SCALE, make_policy
from precision_plugin._shims import lightning as shim

_REFUSED = {
    "xla": 'XLA steps by itself. Drop the plugin and use precision="bf16-true"',
    "deepspeed": 'DeepSpeed scales and steps by itself. Drop the plugin, or use strategy="ddp" with '
    "ZeroRedundancyOptimizer, or ModelParallelStrategy",
    "fsdp": "FSDP1 takes only its own precision plugin. Use FSDP2, through ModelParallelStrategy",
}


def refuse_unsupported(strategy: object) -> None:
    """Raise if the plugin cannot work with `strategy`, which is an instance or a name such as "deepspeed_stage_2"."""
    lightnings = [c.__name__ for c in type(strategy).__mro__ if "lightning" in c.__module__.split(".")[0]]
    names = strategy if isinstance(strategy, str) else " ".join(lightnings)
    for kind, reason in _REFUSED.items():
        if kind in names.lower():
            raise ValueError(f"AmpPrecision does not support this strategy: {reason}.")


class _Replaceable:
    """An object that can leave one of Lightning's own in its place in a pickle."""

    _stand_in: type | None = None

    def __reduce_ex__(self, protocol: Any) -> Any:
        return (self._stand_in, ()) if self._stand_in else super().__reduce_ex__(protocol)


class DirectSaving(_Replaceable):
    """A CheckpointIO mixin that writes straight to the file. Lightning's own builds the whole file in memory first."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        if storage_options is not None:
            # Lightning's method raises its usual error for `storage_options`.
            super().save_checkpoint(checkpoint, path, storage_options)  # type: ignore[misc]
        _files.save(checkpoint, path)


def _explained_loading(strategy: Any, load: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    try:
        return load(*args, **kwargs)
    except KeyError as error:
        if error.args != ("state",):
            raise
        raise ValueError(
            f"{type(strategy).__name__} finds no optimizer state that it can read. If this checkpoint is compact, "
            "make it portable first: precision-plugin convert IN OUT."
        ) from error


def unwrap(optimizer: Any) -> Optimizer:
    """Return the user's optimizer from inside Lightning's or Fabric's wrapper, if there is a wrapper."""
    wrapped = type(optimizer).__bases__[0].__name__ in ("LightningOptimizer", "_FabricOptimizer")
    return optimizer.optimizer if wrapped else optimizer  # type: ignore[no-any-return]


class PluginBase(_Replaceable, shim.Guest):
    _steps_end_batches = False
    _connector: Any = None  # Lightning's connector, which holds the strategy
    _choice: tuple[str, str] | None = None  # the precision that "auto" has chosen in this process, and the reason
    # True if the state came from the workers of a spawned fit. Lightning does not let a later fit continue from a
    # spawned one, so the next fit starts with a fresh state.
    _state_is_from_workers = False

    @named_errors
    def __init__(
        self,
        precision: str | int | None = None,
        *,
        opt_level: str | None = None,
        master_weights: bool | None = None,
        loss_scale: float | str | None = None,
        init_scale: float = INIT_SCALE,
        growth_interval: int | float = 2000,
        min_scale: float = MIN_SCALE,
        max_scale: float = MAX_SCALE,
        hysteresis: int = 1,
        max_consecutive_skips: int | float | None = 100,
        skip_together: bool = False,
        fuse_optimizers: bool | None = None,
        keep_float32: Sequence[str] | None = None,
        cache_casts: bool = False,
        diagnose: bool = True,
        state_bits: int = 32,
        stochastic_rounding: bool = False,
        skip_spikes: float | None = None,
        compact_checkpoints: bool = False,
        step_in_backward: bool = False,
        half_operators: Sequence[str] | str | None = None,
        auto_float32: bool = True,
        recompute_activations: bool = False,
        activation_bits: int = 16,
    ) -> None:
        """Mixed precision for a module that was written for float32.

        Args:
            precision: "16-mixed", "bf16-mixed", "16-true", "bf16-true", "32-true", or "auto" for the fastest that
                the device has hardware for. None takes the Trainer's precision, or else "16-mixed".
            opt_level: apex's name for a precision, "O0" to "O3".
            master_weights: Keep float32 masters behind half weights. On by default, except at O3.
            loss_scale: "dynamic", "adaptive" or a number. None means "dynamic" for float16, and otherwise no scaling.
            init_scale: The initial value of a dynamic or adaptive scale.
            growth_interval: The number of batches without an overflow after which a dynamic scale doubles.
            min_scale: The lowest value that the scale may take.
            max_scale: The highest value that the scale may take.
            hysteresis: The number of overflows in a row after which the scale is lowered.
            max_consecutive_skips: After this many skips in a row, training stops with a diagnosis. None never stops.
            skip_together: Once an optimizer skips, the optimizers that step later in that batch skip too.
            fuse_optimizers: Run plain Adam, AdamW, SGD and Adagrad on the kernels. On by default, except for
                "32-true".
            keep_float32: Modules to run in float32: dotted names, patterns with *, or class names.
            cache_casts: Cast each weight once per forward, however often it is used. The manual says when that is safe.
            diagnose: Look for the cause when steps keep being skipped.
            state_bits: 32, or 8 to keep the optimizer's moments in 8 bits.
            stochastic_rounding: With "bf16-true", keep no masters, and round each update into its weight at random.
            skip_spikes: Skip a step whose gradient norm lies this many standard deviations above the recent norms.
            compact_checkpoints: Save weights and moments as they are stored. Only the plugin resumes from such a file.
            step_in_backward: Update each weight as soon as its gradient is complete, and then free the gradient.
                Only the Trainer supports this.
            half_operators: Operators that our table is to leave to torch's autocast, such as "einsum".
            auto_float32: Run a module whose float16 forward overflows in float32 from then on.
            recompute_activations: Save fewer tensors for backward, by running cheap operators again. No bit changes.
            activation_bits: 16, or 8 to recompute and also hold large saved tensors in 8 bits, which rounds gradients.
        """
        self._arguments: dict[str, Any] = {name: value for name, value in locals().items() if name != "self"}
        shim.lift_refusals()
        self._own_engine = new_engine(
            make_policy(**self._arguments, awaits_host=True, chosen="32-true"), self._steps_end_batches
        )
        self._mailbox: Mailbox | None = None
        self._device = torch.device("cpu")

    def __getstate__(self) -> dict[str, Any]:
        engine = self._engine.pickled()  # this comes first, since reading `_engine` may load the workers' state
        return {**vars(self), "_own_engine": engine, "_choice": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        shim.lift_refusals()
        vars(self).update(state, _own_engine=unpickled_engine(*state["_own_engine"]))

    def __deepcopy__(self, memo: dict[int, Any]) -> "PluginBase":
        """Keep the plugin in a copy, even where a pickle would hold its stand-in."""
        twin = memo[id(self)] = object.__new__(type(self))
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return twin

    @property
    def _engine(self) -> Engine:
        if self._mailbox is not None and (state := self._mailbox.collect()):
            self._own_engine.load_state_dict(state, checkpoint.KEY)
            self._state_is_from_workers = True
        return self._own_engine

    def _join_host(self, precision: object, strategy: object, connector: Any) -> None:
        refuse_unsupported(strategy)
        policy = make_policy(**self._arguments, host_precision=precision, chosen="32-true")
        self._own_engine, self._connector, self._choice = self._engine.successor(policy), connector, None
        self._mailbox = Mailbox() if shim.may_spawn(strategy) else None

    def _choose_precision(self, strategy: Any) -> None:
        """Resolve "auto" to a precision, before the first model is prepared. All ranks must call this together."""
        if self._own_engine.policy.is_auto and self._choice is None:
            self._choice = fastest_precision(strategy.root_device, strategy.reduce_boolean_decision)
            rank_zero_info('AmpPrecision("auto") uses {}, since {}.'.format(*self._choice))
            policy = make_policy(**self._arguments, host_precision=AUTO, chosen=self._choice[0])
            self._own_engine = self._engine.successor(policy)

    def _wrap_saving(self, strategy: Any) -> None:
        if self._enabled_in:
            self._stay_out_of_pickles(strategy)
        if self._engine.policy.compute_dtype is not torch.float32:
            shim.wrap_strategy(strategy, shim.COLLECT_WEIGHTS, self._collect_weights)
        if self._engine.policy.compact_checkpoints:
            shim.wrap_strategy(strategy, shim.COLLECT_OPTIMIZER, self._collect_optimizer)
        shim.wrap_strategy(strategy, ["load_checkpoint"], _explained_loading)

    def _stay_out_of_pickles(self, strategy: Any) -> None:
        """Keep what `enable` has added out of a library's files, so that they load without this package.

        Once a Trainer has run, it is pickled along with its callbacks, as pytorch-tabular saves them. Until then the
        plugin has to stay in a pickle, which is how it reaches spawned workers.
        """
        plugins = sys.modules[self._enabled_in].plugins
        self._stand_in = plugins.Precision
        if isinstance(io := shim.checkpoint_io(strategy), DirectSaving):
            io._stand_in = plugins.TorchCheckpointIO

    def _collect_weights(self, _: Any, collect: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return self._engine.weights_to_save(functools.partial(collect, *args, **kwargs))

    def _collect_optimizer(self, _: Any, collect: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return self._engine.optimizer_to_save(functools.partial(collect, *args, **kwargs))

    def _save(self, _: Any, save: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self._engine.saving():
            return save(*args, **kwargs)

    @property
    def precision(self) -> str:
        """The precision in use. Before a run begins, "auto" gives what it would choose for this process's device alone.

        The value stays "auto" while that device is not initialised, because querying the device would initialise it,
        and workers could then no longer be forked.
        """
        if self._own_engine.policy.is_auto and self._choice is None:
            device = (
                self._connector.strategy.root_device if self._connector else torch.accelerator.current_accelerator()
            )
            device = device or self._device
            return fastest_precision(device)[0] if is_initialized(device) else AUTO
        return self._own_engine.policy.precision

    @property
    def device(self) -> str:
        return self._device.type

    @property
    def scaler(self) -> Scaler:
        return Scaler(lambda: self._engine)

    @property
    def skipped_steps(self) -> int:
        """How many optimizer steps have been skipped, those before a resume included."""
        return self._engine.skipped_steps()

    @property
    def float32_modules(self) -> list[str]:
        """The dotted names of the modules that the run itself has put into float32, those before a resume included."""
        return list(self._engine.promotions.names)

    @property
    def backend(self) -> str:
        """What runs the step: "native-cuda", "native-avx512", "native-avx2", "native-portable" or "torch"."""
        return "torch" if self._engine.policy.passthrough else backend_for(self._device).name

    def get_scale(self, loss_id: LossId = 0) -> float:
        """The scale that this loss's next backward will use."""
        return self._engine.scales().get(loss_id)

    def step_was_skipped(self, optimizer: Optimizer) -> bool:
        """Whether this optimizer's last step was skipped."""
        return self._engine.was_skipped(unwrap(optimizer))

    def step_together(self, *optimizers: Any) -> bool:
        """Step all of the optimizers or none, and return whether they stepped."""
        self._engine.skip_together([unwrap(optimizer) for optimizer in optimizers])
        for optimizer in optimizers:
            optimizer.step()
        return not any(self.step_was_skipped(optimizer) for optimizer in optimizers)

    @torch.compiler.disable
    def grad(
        self,
        outputs: Tensor | Sequence[Tensor],
        inputs: Tensor | Sequence[Tensor],
        grad_outputs: Tensor | Sequence[Tensor] | None = None,
        *,
        create_graph: bool = True,
        loss_id: LossId = "grad",
        **kwargs: Any,
    ) -> tuple[Tensor, ...]:
        """Run `torch.autograd.grad` under the scale of `loss_id`, and return unscaled gradients in float32.

        After an overflow the gradients are NaN, so that the step which depends on them is skipped.
        """
        kwargs.update(grad_outputs=grad_outputs, create_graph=create_graph)
        return self._engine.grad(outputs, inputs, loss_id, self._is_training(), **kwargs)  # type: ignore[no-any-return]

    def _is_training(self) -> bool:
        raise NotImplementedError

    def state_dict(self) -> dict[str, Any]:
        return self._engine.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load state saved by this plugin, GradScaler or apex. The constructor's arguments override saved settings."""
        if state_dict != {}:
            self._engine.load_state_dict(state_dict, checkpoint.KEY)
            self._state_is_from_workers = False
