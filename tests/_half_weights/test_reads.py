"""A weight that was only read is not packed again, and no write is taken for a read."""

import weakref
from unittest import mock

from support import loops
from support.devices import DEVICE
from support.harness import assert_identical, mse, sgd

import pytest
import torch
from torch import Tensor, nn

from precision_plugin import _kernels
from precision_plugin._half_weights import functions
from precision_plugin._shims.tensors import as_stored

PLUGINS = pytest.mark.parametrize(
    "plugin", ["16-true", "bf16-true", dict(precision="bf16-true", stochastic_rounding=True)], ids=str
)


def after_a_step(host, plugin, action):
    """Call `action` on a half weight in the middle of a fit, and return the next forward's 16 bits of that weight."""

    def on_train_batch_end(self, *_):
        if self.global_step == 1:
            self.seen.append(action(self.net[2].weight))

    def loss(self, batch):
        with as_stored():
            self.stored = self.net[2].weight.detach().float()
        return mse(self(batch[1]), batch[2])

    return host.fit(plugin, host.module(on_train_batch_end=on_train_batch_end, loss=loss), 2).module.stored


@PLUGINS
def test_an_average_and_a_penalty_pack_no_weight(host, plugin):
    def on_train_start(self):
        self.average = [p.detach().clone() for p in self.parameters()]

    @torch.no_grad()
    def on_train_batch_end(self, *_):
        torch._foreach_lerp_(self.average, list(self.parameters()), 0.5)
        self.average[2].mul_(0.5).add_(self.net[2].weight, alpha=0.5)
        self.seen.append(split.call_count)

    def loss(self, batch):
        return mse(self(batch[1]), batch[2]) + 0.01 * sum(p.square().sum() for p in self.parameters())

    methods = dict(on_train_start=on_train_start, on_train_batch_end=on_train_batch_end, loss=loss)
    with mock.patch.object(_kernels, "split", wraps=_kernels.split) as split:
        run, oracle = host.compare(plugin, within=0.3, **methods)
    assert len(set(run.module.seen)) == 1 and run.module.seen[0] > 0  # the set-up has packed them
    torch.testing.assert_close(run.module.average, oracle.module.average, atol=3e-3, rtol=0)


class Writing(Tensor):
    """A subclass whose `add` writes into the other operand."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        return args[0].fill_(2.0)


@torch.overrides.wrap_torch_function(lambda p: (p,))
def normalize(p):
    """This has the name of a function of torch that only reads."""
    p.fill_(2.0)


def twos(p):
    return torch.full(p.shape, 2.0, device=DEVICE)


WRITES = {
    "in place": lambda p: p.copy_(twos(p)),
    "into itself": lambda p: p.sub_(p).add_(2),
    "into a view of itself": lambda p: p.t().sub_(p.t()).add_(2),
    "foreach": lambda p: torch._foreach_copy_([p], [twos(p)]),
    "out": lambda p: torch.add(p * 0, 2, out=p),
    "an out of another name": lambda p: torch.ops.aten.max.dim_max(twos(p)[None], 0, max=p, max_values=twos(p).long()),
    "data": lambda p: p.data.fill_(2),
    "numpy": lambda p: p.detach().numpy().fill(2) if p.is_cpu else p.detach().fill_(2),
    "a cast that is no copy": lambda p: p.to(memory_format=torch.preserve_format).data.fill_(2),
    "a function with a known name": normalize,
    "a subclass": lambda p: torch.add(p, twos(p).as_subclass(Writing)),
}


@PLUGINS
@pytest.mark.parametrize("name", WRITES)
def test_a_write_between_reads_is_seen_and_kept(host, plugin, name):
    def action(p):
        penalty = p.square().sum()  # its graph keeps what it has read
        with torch.no_grad():
            WRITES[name](p)
        assert p.min() == p.max() == 2
        return penalty

    assert (after_a_step(host, plugin, action) == 2).all()


@PLUGINS
def test_a_graph_that_reads_a_weight_often_holds_at_most_two_copies(host, plugin):
    def action(p):
        nodes = [p.square().grad_fn for _ in range(10)]
        assert len({node._saved_self.data_ptr() for node in nodes}) <= 2

    after_a_step(host, plugin, action)


def test_a_weight_that_is_read_often_is_not_joined_each_time(host):
    def action(p):
        with mock.patch.object(_kernels, "join", wraps=_kernels.join) as join:
            assert len({p.sum().item() for _ in range(50)}) == 1
        assert join.call_count <= 5

    after_a_step(host, "bf16-true", action)


def test_a_read_leaves_no_float32_memory_behind(host):
    def action(p):
        memory = weakref.ref(p.square().grad_fn._saved_self.untyped_storage())
        assert memory() is None

    after_a_step(host, "bf16-true", action)


def test_a_backward_through_a_read_notices_a_step():
    model = loops.made(lambda: nn.Linear(16, 16))
    model, optimizer = loops.initialize("O2", model, sgd(model.parameters()), half_dtype=torch.bfloat16)
    stale = model.weight.square().sum()
    loops.backward("O2", model(torch.ones(16, device=DEVICE)).sum(), optimizer)
    optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


@PLUGINS
def test_reads_change_no_bit_of_a_fit(host, plugin):
    read = dict(on_train_batch_end=lambda self, *_: self.seen.append([p.norm() for p in self.parameters()]))
    assert_identical(host.fit(plugin, host.module(**read)).weights, host.fit(plugin).weights)


def test_torchs_schemas_agree_that_the_listed_functions_only_read():
    schemas = [
        schema
        for name in functions._READS
        for form in (name, f"{name}_", f"_foreach_{name}", f"_foreach_{name}_")
        for schema in torch._C._jit_get_schemas_for_operator(f"aten::{form}")
        if schema.arguments and str(schema.arguments[0].type) in ("Tensor", "List[Tensor]")
    ]
    assert len(schemas) > 300
    for schema in schemas:
        positional = [argument for argument in schema.arguments if not argument.kwarg_only]
        at_risk, _ = functions.may_be_written(schema.name.removeprefix("aten::"), positional, {})
        assert [one.name for one in positional[len(at_risk) :] if one.alias_info] == [], schema
