"""Checks the user's arguments, and holds them together with the dtypes and defaults that follow from them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch

from precision_plugin._arguments import (
    parse_bits,
    parse_count,
    parse_flag,
    parse_positive,
    parse_scale,
    parse_state_bits,
)

INIT_SCALE, MIN_SCALE, MAX_SCALE = 65536.0, 2.0**-14, 2.0**64
OPT_LEVELS = {"O0": "32-true", "O1": "16-mixed", "O2": "16-true", "O3": "16-true"}
_PRECISIONS = ("16-mixed", "bf16-mixed", "16-true", "bf16-true", "32-true")
AUTO = "auto"
_NAMES = (*_PRECISIONS, AUTO)
_WIDTHS = {"fp16": "16", "float16": "16", "half": "16", "bfloat16": "bf16", "fp32": "32", "float32": "32"}


def parse_precision(value: object) -> str:
    if str(value).strip().lower() == AUTO:
        return AUTO
    width, _, kind = str(value).strip().lower().removeprefix("torch.").replace("_", "-").partition("-")
    width = _WIDTHS.get(width, width)
    name = f"{width}-{kind or ('true' if width == '32' else 'mixed')}"
    if name not in _PRECISIONS:
        raise ValueError(f"precision={value!r} is not supported. Use one of {', '.join(map(repr, _NAMES))}.")
    return name


def parse_opt_level(value: object) -> str:
    level = str(value).strip().upper()
    if level not in OPT_LEVELS:
        meant = f"O{level[-1:]}"
        hint = f' You probably mean "{meant}".' if meant in OPT_LEVELS else ""
        raise ValueError(
            f'opt_level={value!r} is unknown. Use "O0", "O1", "O2" or "O3", with the letter O and not a zero.{hint}'
        )
    return level


@dataclass(frozen=True)
class Policy:
    """The checked settings of a run. Build one with `make_policy`."""

    precision: str
    master_weights: bool
    loss_scale: str | float | None
    init_scale: float
    growth_interval: int
    min_scale: float
    max_scale: float
    hysteresis: int
    max_consecutive_skips: int | None
    skip_together: bool
    fuse_optimizers: bool
    keep_float32: tuple[str, ...]
    cache_casts: bool
    diagnose: bool
    float32_norms: bool = True  # only apex's front end turns this off
    shows_half: bool = False  # a half weight's `.dtype` is the dtype in which it is stored, as under apex
    state_bits: int = 32
    stochastic_rounding: bool = False
    skip_spikes: float | None = None
    compact_checkpoints: bool = False
    step_in_backward: bool = False
    is_auto: bool = False  # the user asked for "auto", so the precision was chosen to suit the hardware
    widens: bool = False  # under "32-true", weights that were loaded in 16 bits become float32 for the run
    half_operators: tuple[str, ...] = ()  # sorted, and without duplicates
    auto_float32: bool = True
    recompute_activations: bool = False
    activation_bits: int = 16

    @cached_property
    def compute_dtype(self) -> torch.dtype:
        return {"16": torch.float16, "bf16": torch.bfloat16, "32": torch.float32}[self.precision.split("-")[0]]

    @cached_property
    def half_weights(self) -> bool:
        return self.precision in ("16-true", "bf16-true")

    @cached_property
    def moving_scale(self) -> bool:
        return isinstance(self.loss_scale, str)

    @cached_property
    def is_scaled(self) -> bool:
        return self.loss_scale not in (None, 1.0)

    @cached_property
    def wraps_zero_grad(self) -> bool:
        """Whether the run is told of each `zero_grad`. Other runs leave that function of torch alone."""
        return self.is_scaled or self.half_weights

    @cached_property
    def passthrough(self) -> bool:
        """Whether the backward and the step are left to torch, exactly as without the plugin."""
        plain = self.precision == "32-true" and not self.is_scaled
        return plain and not self.fuse_optimizers and self.skip_spikes is None


def _precision(precision: object, level: str | None, host_precision: object) -> str:
    named = {}
    if precision is not None:
        named[f"AmpPrecision(precision={precision!r})"] = parse_precision(precision)
    if level is not None:
        named[f"AmpPrecision(opt_level={level!r})"] = OPT_LEVELS[level]
    if host_precision is not None:
        named[f"precision={host_precision!r} beside the plugin"] = parse_precision(host_precision)
    if len(set(named.values())) > 1:
        both = ", but ".join(f"{source} means {name!r}" for source, name in named.items())
        advice = "Remove one, or make them the same."
        if host_precision is not None:
            advice += (
                " If a library passes its precision unasked, drop the plugin, and call "
                f"precision_plugin.enable({next(iter(named.values()))!r}) before the library builds its Trainer."
            )
        raise ValueError(f"The precisions disagree: {both}. {advice}")
    return next(iter(named.values()), "16-mixed")


def _loss_scale(value: object, low: float, high: float) -> str | float:
    if (word := str(value).strip().lower()) in ("dynamic", "adaptive"):
        return word
    scale = parse_scale("loss_scale", value, also='"dynamic", "adaptive" or ')
    if (scale < low and low != MIN_SCALE) or (scale > high and high != MAX_SCALE):
        raise ValueError(
            f"loss_scale={scale:g} lies outside min_scale={low:g} to max_scale={high:g}. "
            "Pass a scale in that range, or widen the range."
        )
    return scale


def _names(argument: str, value: object, wanted: str) -> tuple[str, ...]:
    names = [value] if isinstance(value, str) else value or ()
    if not isinstance(names, Sequence) or not all(isinstance(name, str) for name in names):
        raise ValueError(f"{argument}={value!r} is invalid. Pass a list of {wanted}.")
    return tuple(names)


def make_policy(
    precision: object = None,
    *,
    host_precision: object = None,
    awaits_host: bool = False,
    chosen: str | None = None,
    opt_level: object = None,
    master_weights: object = None,
    loss_scale: object = None,
    init_scale: object = INIT_SCALE,
    growth_interval: object = 2000,
    min_scale: object = MIN_SCALE,
    max_scale: object = MAX_SCALE,
    hysteresis: object = 1,
    max_consecutive_skips: object = 100,
    skip_together: object = False,
    fuse_optimizers: object = None,
    keep_float32: Sequence[str] | str | None = None,
    cache_casts: object = False,
    diagnose: object = True,
    state_bits: object = 32,
    stochastic_rounding: object = False,
    skip_spikes: object = None,
    compact_checkpoints: object = False,
    step_in_backward: object = False,
    half_operators: Sequence[str] | str | None = None,
    auto_float32: object = True,
    recompute_activations: object = False,
    activation_bits: object = 16,
    float32_norms: bool = True,
    shows_half: bool = False,
    widens: bool = False,
) -> Policy:
    """Check each argument, in the spellings that people and YAML files use, and fill in what the precision implies.

    `host_precision` is the `precision=` that the Trainer or Fabric was given. `awaits_host` means that this value is
    not known yet, so that `stochastic_rounding` is not checked against the default precision. `chosen` is the precision
    that "auto" stands for.
    """
    level = None if opt_level is None else parse_opt_level(opt_level)
    name = wanted = _precision(precision, level, host_precision)
    if wanted == AUTO and (name := chosen or AUTO) == AUTO:
        raise ValueError('precision="auto" needs a Trainer or Fabric, which tell the device. Name a precision here.')
    low, high = parse_scale("min_scale", min_scale), parse_scale("max_scale", max_scale)
    if low > high:
        raise ValueError(f"min_scale={low:g} is above max_scale={high:g}. Lower min_scale or raise max_scale.")
    if loss_scale is None and name.startswith("16") and level != "O3":
        loss_scale = "dynamic"
    modules = 'module names or class names, such as ["head", "blocks.*.attention", "Embedding"]'
    kept = _names("keep_float32", keep_float32, modules)
    operators = _names("half_operators", half_operators, 'operator names, such as ["sigmoid", "mean"]')
    limit = max_consecutive_skips
    bits, stochastic = parse_state_bits(state_bits), parse_flag("stochastic_rounding", stochastic_rounding)
    in_backward = parse_flag("step_in_backward", step_in_backward)
    saved_bits = parse_bits("activation_bits", activation_bits, 16)
    needs_kernels = bits == 8 or stochastic or in_backward
    masters = (level != "O3" and not stochastic) if master_weights is None else master_weights
    fuses = (name != "32-true" or needs_kernels) if fuse_optimizers is None else fuse_optimizers
    policy = Policy(
        precision=name,
        master_weights=parse_flag("master_weights", masters),
        loss_scale=None if loss_scale is None else _loss_scale(loss_scale, low, high),
        init_scale=min(max(parse_scale("init_scale", init_scale), low), high),
        growth_interval=parse_count("growth_interval", growth_interval),
        min_scale=low,
        max_scale=high,
        hysteresis=parse_count("hysteresis", hysteresis),
        max_consecutive_skips=None if limit is None else parse_count("max_consecutive_skips", limit),
        skip_together=parse_flag("skip_together", skip_together),
        fuse_optimizers=parse_flag("fuse_optimizers", fuses),
        keep_float32=kept,
        half_operators=tuple(sorted(set(operators))),
        cache_casts=parse_flag("cache_casts", cache_casts),
        diagnose=parse_flag("diagnose", diagnose),
        float32_norms=float32_norms,
        shows_half=shows_half,
        state_bits=bits,
        stochastic_rounding=stochastic,
        skip_spikes=None if skip_spikes is None or skip_spikes is False else parse_positive("skip_spikes", skip_spikes),
        compact_checkpoints=parse_flag("compact_checkpoints", compact_checkpoints),
        step_in_backward=in_backward,
        auto_float32=parse_flag("auto_float32", auto_float32),
        recompute_activations=parse_flag("recompute_activations", recompute_activations) or saved_bits == 8,
        activation_bits=saved_bits,
        is_auto=wanted == AUTO,
        widens=name == "32-true" and (widens or wanted == AUTO),
    )
    if needs_kernels and not policy.fuse_optimizers:
        raise ValueError(
            "state_bits=8, stochastic_rounding and step_in_backward need our kernels. Drop fuse_optimizers=False."
        )
    if stochastic and policy.master_weights:
        raise ValueError("stochastic_rounding=True takes the place of masters. Drop master_weights=True.")
    is_settled = (precision, level, host_precision) != (None, None, None) or not awaits_host
    if stochastic and name != "bf16-true" and is_settled:
        raise ValueError(
            f'stochastic_rounding=True rounds bfloat16 weights, but the precision is {wanted!r}. Use "bf16-true", '
            "or drop stochastic_rounding."
        )
    return policy
