"""Half weights under FSDP2.

The float32 shards are the masters, and FSDP2 is told to gather them in half precision. Shards that came in 16 bits
become float32 once they train. Under stochastic rounding the shards that train are bfloat16 themselves.

FSDP2 gives all weights of one `fully_shard` call one dtype, so normalisation layers are half too, and a call that
covers a module of `keep_float32` is gathered in float32.
"""

import weakref
from typing import Any

import torch
from torch import nn

from precision_plugin._half_weights import loaded_shards
from precision_plugin._half_weights.exemptions import Exemptions
from precision_plugin._policy import Policy
from precision_plugin._shims.fsdp import units
from precision_plugin._trees import HALF

# For each unit that we have changed: its original policies, and the indices of the shards that are rounded at random.
_given: "weakref.WeakKeyDictionary[Any, tuple[Any, list[int]]]" = weakref.WeakKeyDictionary()


def owners(root: nn.Module) -> set[nn.Module]:
    """The modules whose parameters FSDP2 swaps in and out."""
    return {owner for unit in units(root) for owner in unit.owners}


def widen_trained(root: nn.Module) -> None:
    """Make float32 the 16-bit shards that train, except those that we round at random. Watch frozen ones for writes."""
    for unit in units(root):
        rounded = _given[unit.key][1] if unit.key in _given else []
        half = [place for place, p in enumerate(unit.params) if p.dtype in HALF and p.requires_grad]
        if places := [place for place in half if place not in rounded]:
            loaded_shards.stop_watching(unit)
            unit.change(unit.dtypes, dict.fromkeys(places, torch.float32))
        loaded_shards.watch(unit)


def convert(root: nn.Module, policy: Policy, exemptions: Exemptions, training: bool) -> None:
    for unit in units(root) if policy.half_weights else ():
        is_float32 = all(p.dtype is torch.float32 for p in unit.params if p.requires_grad)
        if unit.key not in _given and is_float32 and exemptions.inside.isdisjoint(unit.owners):
            rounds = policy.stochastic_rounding and training
            places = [place for place, p in enumerate(unit.params) if rounds and p.requires_grad]
            _given[unit.key] = unit.dtypes, places
            unit.change(unit.gathering_in(policy.compute_dtype), dict.fromkeys(places, policy.compute_dtype))


def restore(root: nn.Module) -> None:
    for unit in units(root):
        loaded_shards.stop_watching(unit)
        if unit.key in _given:
            dtypes, places = _given.pop(unit.key)
            unit.change(dtypes, dict.fromkeys(places, torch.float32))
