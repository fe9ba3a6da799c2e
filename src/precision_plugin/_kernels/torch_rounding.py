"""In torch operations, the update of a tensor whose moments are in 8 bits or whose weight is rounded at random."""

import torch
from torch import Tensor

from precision_plugin._kernels import codes, layouts
from precision_plugin._kernels.formats import join, master_of, split
from precision_plugin._kernels.noise import noise, rounded_at_random
from precision_plugin._kernels.rules import Group, Operands, Rule, State
from precision_plugin._kernels.torch_lists import bucket_size
from precision_plugin._shims.tensors import local
from precision_plugin._trees import HALF


def _is_stochastic(group: Group, p: Tensor) -> bool:
    lacks_master = group.stochastic and p.dtype is torch.bfloat16 and master_of(p) is None
    return lacks_master and layouts.is_dense(local(p))


def draws_bits(group: Group, p: Tensor, state: State) -> bool:
    return group.codes_of(p, state) is not None or _is_stochastic(group, p)


def update(rule: Rule, group: Group, p: Tensor, state: State, o: Operands) -> None:
    """Update one parameter, whose tensors `o` holds as they are stored.

    Unless the update rule needs whole tensors, the update goes piece by piece, so that the float32 copies take little
    memory.
    """
    (weight,), (grad,), master, all_records = o.weights, o.grads, local(master_of(p)), group.codes_of(p, state)
    if any(moment.is_sparse for (moment,) in o.moments):  # a sparse moment stays sparse, as torch's own SGD needs it
        rule.formula(group.settings, o._replace(weights=[value := weight.float()]))
        weight.copy_(rounded_at_random(value, noise(group.seeds[id(p)], o.steps[0], 0, p.numel()).view(p.shape)))
        return
    if not layouts.all_dense_alike([weight], [grad]):
        grad = torch.empty_like(weight, dtype=torch.float32).copy_(grad.to_dense())
    size = max(1, weight.numel()) if rule.needs_whole_tensors else bucket_size(weight.device)
    for begin in range(0, weight.numel(), size):

        def cut(whole: Tensor, begin: int = begin) -> Tensor:
            return layouts.flat(whole)[begin : begin + size]

        stored, own_master = cut(weight), None if master is None else cut(master)
        bits = noise(group.seeds[id(p)], o.steps[0], begin, len(stored))
        records = None if all_records is None else codes.records_of(all_records, begin, len(stored))
        decoded = [] if records is None else codes.decode(records, len(stored), rule.logarithmic)
        now = decoded or [cut(moment) for (moment,) in o.moments]
        value = join(stored, own_master) if stored.dtype in HALF else stored
        rule.formula(group.settings, o._replace(weights=[value], grads=[cut(grad)], moments=[[one] for one in now]))
        if records is not None:
            new = codes.encode(now, rule.logarithmic, bits)
            records.copy_(new if o.skip is None else torch.where(o.skip, records, new))
        if _is_stochastic(group, p):
            stored.copy_(rounded_at_random(value, bits))
        elif value is not stored:
            split(value, stored, own_master)
