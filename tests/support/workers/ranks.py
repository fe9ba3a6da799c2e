"""Scenarios for two gloo ranks. Each compares a run with its float32 twin under the same strategy.

Lightning starts the second rank by running this script again. Rank 0 records each scenario that
held on both ranks; the first that fails ends the run.
"""

import contextlib
import functools
import itertools
import math
import os
import sys
import time
import unittest.mock
import warnings
from datetime import timedelta
from pathlib import Path

from support import loops
from support.faults import Apply, masked
from support.harness import (
    EXACT,
    Host,
    Wide,
    adamw,
    assert_identical,
    assert_same_update,
    batches,
    mlp,
    mse,
    overflow,
    sgd,
    tolerance,
    weights,
    wide_mlp,
)
from support.hooked import CHANGERS, OBSERVERS, Hooked
from support.manual_steps import pair
from support.optimizers import Early, sgd_and_rmsprop
from support.overflowing import Energy, calm_energy, gentle, loud_at
from support.recomputing import allocated, large_batches, transformer
from support.storage import BOTH, CODED, is_coded

import pytest
import torch
import torch.distributed as dist
from lightning_fabric import Fabric
from lightning_fabric.strategies import ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.utils.checkpoint import checkpoint

from precision_plugin._core.checkpoint import as_apex
from precision_plugin._core.scales import ScaleState
from precision_plugin._core.step.parts import parts_of
from precision_plugin._kernels.compiled import CompiledPlan
from precision_plugin.fabric import AmpPrecision as FabricPlugin

host = Host()
RANK = int(os.environ.get("LOCAL_RANK", 0))
TIMEOUT = timedelta(seconds=60)


def own_batches(count, without=()):
    return [(number, x + RANK, y) for number, x, y in batches(count, without)]


def fit(plugin, module, data, strategy=None, ckpt_path=None, **options):
    strategy = strategy or ddp()
    return host.fit(
        plugin, module, data, ckpt_path, strategy=strategy, devices=2, use_distributed_sampler=False, **options
    )


def ddp(**options):
    return host.pl.strategies.DDPStrategy(timeout=TIMEOUT, **options)


def fsdp(sharded_files=False):
    return host.pl.strategies.ModelParallelStrategy(2, 1, save_distributed_checkpoint=sharded_files, timeout=TIMEOUT)


def whole(state):
    return {name: getattr(value, "full_tensor", lambda v=value: v)() for name, value in state.items()}


def assert_ranks_agree(*values):
    both = [None, None]
    dist.all_gather_object(both, values)
    assert_identical(*both)


def check(run, oracle, skipped, scales):
    found = whole(run.module.state_dict())
    assert_same_update(found, whole(oracle.module.state_dict()), oracle.start, tolerance(run.plugin.precision))
    assert_ranks_agree(found)
    assert run.plugin.skipped_steps == skipped
    if not run.plugin.precision.startswith("bf16"):
        assert {loss_id: run.plugin.get_scale(loss_id) for loss_id in scales} == scales


def troubled(self, batch):
    """An overflow on rank 1 in batch 2, and a NaN loss on rank 0 in batch 6."""
    loss = overflow(mse(self(batch[1]), batch[2]), (RANK, batch[0]) == (1, 2))
    return loss * math.nan if (RANK, batch[0]) == (0, 6) else loss


def automatic(plugin, strategy, accumulate=1, **methods):
    options = dict(accumulate_grad_batches=accumulate, gradient_clip_val=0.1)
    good = own_batches(10, [2, 6] if accumulate == 1 else [2, 3, 6, 7])
    oracle = fit(None, host.module(**methods), good, strategy(), **options)
    check(
        fit(plugin, host.module(loss=troubled, **methods), own_batches(10), strategy(), **options), oracle, 2, {0: 512}
    )


def ddp_automatic():
    for plugin, accumulate, view in itertools.product(
        [EXACT, "16-mixed", "16-true", "bf16-true"], [1, 2], [False, True]
    ):
        automatic(plugin, functools.partial(ddp, gradient_as_bucket_view=view), accumulate)


def ddp_ranks_that_start_from_different_weights():
    def net():
        torch.manual_seed(RANK)
        return mlp()

    for plugin in ("16-true", "bf16-true"):
        assert_ranks_agree(fit(plugin, host.module(net), own_batches(3)).weights)


def pruning_under_ddp():
    how = dict(amount=0.1, parameter_names=["weight"], use_lottery_ticket_hypothesis=False)
    for plugin, permanent in itertools.product(["16-true", "bf16-true"], [False, True]):
        run, oracle = (
            fit(
                one,
                host.module(),
                own_batches(3),
                ddp(find_unused_parameters=True),
                callbacks=[host.pl.callbacks.ModelPruning("l1_unstructured", make_pruning_permanent=permanent, **how)],
                max_epochs=3,
            )
            for one in (plugin, None)
        )
        assert_ranks_agree(run.weights)
        torch.testing.assert_close(run.weights, oracle.weights, atol=0.01, rtol=0)


def ddp_goes_on_averaging_after_user_code_has_written_the_weights():
    def on_train_batch_end(self, *_):
        self.net[2].weight.data = self.net[2].weight.data * 0.999
        self.net.float().load_state_dict(self.net.state_dict())

    for plugin in ("16-true", "bf16-true"):
        run, oracle = (
            fit(one, host.module(on_train_batch_end=on_train_batch_end), own_batches(5)) for one in (plugin, None)
        )
        check(run, oracle, 0, {})


def ddp_a_model_that_was_loaded_in_16_bits():
    def net(dtype):
        model = mlp().bfloat16().to(dtype)
        model[:3].requires_grad_(False)
        model.insert(3, nn.Linear(16, 16).bfloat16().to(dtype))
        return model

    def slow(params):
        return torch.optim.SGD([p for p in params if p.requires_grad], 1e-4)

    oracle = fit(None, host.module(lambda: net(torch.float32), slow), own_batches(4))
    for plugin in ("16-mixed", "bf16-mixed", "16-true", "bf16-true"):
        check(fit(plugin, host.module(lambda: net(torch.bfloat16), slow), own_batches(4)), oracle, 0, {})


def slow(params):
    return torch.optim.SGD(params, 1e-3)


def loaded_in(dtype, frozen=False):
    model = mlp().bfloat16().to(dtype)
    model[2].requires_grad_(not frozen)
    return model


def ddp_goes_on_averaging_after_a_cast_of_the_live_model():
    oracle = fit(None, host.module(optimizer=slow), own_batches(5))
    for plugin in ("16-mixed", "bf16-mixed", "bf16-true"):
        module = host.module(optimizer=slow, on_train_batch_end=lambda self, *_: self.net.half() and None)
        check(fit(plugin, module, own_batches(5)), oracle, 0, {})


def ddp_a_frozen_16_bit_layer_that_is_written_or_thaws():
    """DDP knows nothing of a layer that was frozen when it began, so both ranks get the same data."""

    def write(self, *_):
        self.net[2].weight.data.mul_(1 - 1e-4)

    thaw = dict(on_train_batch_start=lambda self, batch, index: self.net[2].requires_grad_(index > 0) and None)
    read = dict(on_before_optimizer_step=lambda self, _: self.net[2].weight.norm())
    for methods in (dict(on_train_batch_end=write), thaw | read):
        oracle = fit(None, host.module(lambda: loaded_in(torch.float32, frozen=True), slow, **methods), 5)
        for plugin in ("16-mixed", "bf16-mixed", "bf16-true"):
            module = host.module(lambda: loaded_in(torch.bfloat16, frozen=True), slow, **methods)
            check(fit(plugin, module, 5), oracle, 0, {})


def fsdp2_a_model_that_was_loaded_in_16_bits():
    thaw = lambda self, batch, index: self.net[2].requires_grad_(index > 0) and None  # noqa: E731
    for frozen in (False, True):
        methods = dict(configure_model=shard, **(dict(on_train_batch_start=thaw) if frozen else {}))
        build = functools.partial(loaded_in, frozen=frozen)
        oracle = fit(None, host.module(lambda b=build: b(torch.float32), slow, **methods), own_batches(5), fsdp())
        for plugin in ("16-mixed", "bf16-mixed", "bf16-true"):
            module = host.module(lambda b=build: b(torch.bfloat16), slow, **methods)
            check(fit(plugin, module, own_batches(5), fsdp()), oracle, 0, {})


def fsdp2_a_frozen_16_bit_layer_that_is_written():
    @torch.no_grad()
    def by_foreach(p):
        torch._foreach_lerp_([p], [torch.zeros_like(p)], 1e-4)

    writes = [
        lambda p: p.data.mul_(1 - 1e-4),
        lambda p: p.detach().copy_(p * (1 - 1e-4)),
        lambda p: p.to_local().mul_(1 - 1e-4),
        by_foreach,
    ]

    def module(dtype, write):
        def on_train_batch_end(self, *_):
            write(self.net[2].weight)

        methods = dict(configure_model=shard, on_train_batch_end=on_train_batch_end)
        optimizer = lambda params: torch.optim.SGD([p for p in params if p.requires_grad], 1e-3, 0.5)  # noqa: E731
        return host.module(lambda: loaded_in(dtype, frozen=True), optimizer, **methods)

    for write, plugin in itertools.product(writes, ("16-mixed", "bf16-true")):
        oracle = fit(None, module(torch.float32, write), own_batches(5), fsdp())
        check(fit(plugin, module(torch.bfloat16, write), own_batches(5), fsdp()), oracle, 0, {})

    # What has been written survives a resume into 16 bits, and a layer that is only read stays in them.
    for sharded_files, write in itertools.product((False, True), (writes[0], torch.Tensor.norm)):
        oracle = fit(None, module(torch.float32, write), own_batches(3), fsdp(), max_epochs=2)
        first = fit("bf16-mixed", module(torch.bfloat16, write), own_batches(3), fsdp(sharded_files))
        first.trainer.save_checkpoint(path := f"written-{sharded_files}-{write is writes[0]}.ckpt")
        run = fit("bf16-mixed", module(torch.bfloat16, write), own_batches(3), fsdp(sharded_files), path, max_epochs=2)
        check(run, oracle, 0, {})
        assert run.module.net[2].weight.dtype is (torch.float32 if write is writes[0] else torch.bfloat16)
        assert type(run.module.net[2].weight) is type(oracle.module.net[2].weight)


def stochastic_rounding_with_bucket_views_and_a_reused_block():
    def training_step(self, batch, index):
        x = self.net[0](batch[1])
        for block in list(self.net[2:4]) * 5:
            x = x + 0.1 * checkpoint(block, x, use_reentrant=False).tanh()
        self.manual_backward(mse(self.net[-1](x), batch[2]))
        if index % 3 == 2:
            self.optimizers().step()
            self.optimizers().zero_grad()

    def module():
        net = lambda: wide_mlp().insert(3, nn.Linear(96, 96))  # noqa: E731
        return host.module(net, lambda params: torch.optim.SGD(params, 0.01), manual=True, training_step=training_step)

    plugin = dict(precision="bf16-true", stochastic_rounding=True)
    run, oracle = (fit(one, module(), own_batches(12), ddp(gradient_as_bucket_view=True)) for one in (plugin, None))
    assert_ranks_agree(run.weights)
    found, true = ((one.weights["net.2.weight"] - oracle.start["net.2.weight"]).flatten() for one in (run, oracle))
    assert float(found @ true / (true @ true)) == pytest.approx(1, abs=0.1)  # random rounding adds only noise


def ddp_unused_parameters():
    def forward(self, x):
        return self.net[RANK](x)

    for plugin in ("16-mixed", "16-true"):
        net = lambda: nn.ModuleList(mlp() for _ in range(3))  # noqa: E731
        automatic(plugin, functools.partial(ddp, find_unused_parameters=True), 2, net=net, forward=forward)


def ddp_a_hook_that_spoils_one_ranks_gradient():
    def on_after_backward(self):
        if (RANK, self.global_step) == (1, 2):
            self.net[2].bias.grad[0] = math.inf

    run = fit("16-mixed", host.module(on_after_backward=on_after_backward), own_batches(5))
    check(run, fit(None, host.module(), own_batches(5, [2])), 1, {0: 512})


def ddp_the_first_search_costs_no_step():
    def loss(self, batch):
        return mse(self(batch[1]), batch[2]) * (1e4 if RANK else 1)

    for precision, unused, accumulate in itertools.product(["16-mixed", "16-true"], [False, True], [1, 2]):
        run, oracle = (
            fit(
                plugin,
                host.module(loss=loss, optimizer=lambda params: torch.optim.SGD(params, 1e-5)),
                own_batches(4),
                ddp(find_unused_parameters=unused),
                accumulate_grad_batches=accumulate,
            )
            for plugin in (host.AmpPrecision(precision), None)
        )
        check(run, oracle, 0, {})
        assert_ranks_agree(run.plugin.get_scale())


def hooks_see_true_gradients():
    """Also where only one rank has them, as a logger's."""
    names = ["parameter", "after accumulation", "activation", "function"]
    for plugin, name, view in itertools.product(["16-mixed", "16-true"], names, [False, True]):
        automatic(
            plugin, functools.partial(ddp, gradient_as_bucket_view=view), 2, net=lambda n=name: Hooked(CHANGERS[n])
        )
    for plugin, name in itertools.product(["16-mixed", "16-true"], ["activation", "after accumulation"]):
        way = CHANGERS[name]
        shard_and_hook = lambda self, way=way: [fully_shard(self.net), way.set_up and way.set_up(self.net)]  # noqa: E731
        net = functools.partial(Hooked, way._replace(set_up=None))
        automatic(plugin, fsdp, net=net, configure_model=shard_and_hook)
    for name, view in itertools.product(["after accumulation", "another's grad"], [False, True]):
        net = functools.partial(Hooked, OBSERVERS[name] if RANK == 0 else None)
        automatic("16-mixed", functools.partial(ddp, gradient_as_bucket_view=view), net=net)


def ddp_the_users_own_backwards():
    """A penalty on both ranks, and on one a look at the input's gradient and an optimizer of its own."""

    def loss(self, batch):
        x = batch[1].clone().requires_grad_()
        (slope,) = torch.autograd.grad(self(x).sum(), x, create_graph=True)
        if RANK == 0:
            optimizer = torch.optim.SGD([x := batch[1].clone().requires_grad_()], 1.0)
            (1e-9 * self(x).float().sum()).backward(inputs=[x])
            optimizer.step()
            torch.testing.assert_close(x.grad, 1e-9 * slope.detach().float(), atol=1e-11, rtol=0.01)
        return overflow(mse(self(batch[1]), batch[2]) + slope.square().mean(), RANK and batch[0] in self.overflows)

    oracle = fit(None, host.module(loss=loss), own_batches(5, [2]))
    for plugin in ("16-mixed", "16-true"):
        check(fit(plugin, host.module(loss=loss, overflows=[2]), own_batches(5)), oracle, 1, {0: 512})


def averaging_by_hand_in_the_background():
    def train(level):
        model, pending = loops.made(), []
        _, optimizer = loops.initialize(level, model, sgd(model.parameters()))
        for p in model.parameters():
            p.register_post_accumulate_grad_hook(lambda p: pending.append(dist.all_reduce(p.grad, async_op=True)))
        for _, x, y in own_batches(4):
            optimizer.zero_grad()
            time.sleep(0.1 * RANK)
            loops.backward(level, mse(model(x), y), optimizer)
            while pending:
                pending.pop().wait()
            optimizer.step()
        return weights(model)

    for level in ("O1", "O2"):
        assert_ranks_agree(found := train(level))
        assert_same_update(found, train(None), weights(loops.made()), 0.01)


def thin_edges():
    for plugin in ("16-mixed", "16-true", "bf16-true"):
        automatic(plugin, ddp)
        automatic(plugin, fsdp, configure_model=shard)


def ddp_a_loss_that_shrinks():
    def loss(self, batch):
        self.trainer.optimizers[0].param_groups[0]["lr"] = 0.05 / 0.5 ** batch[0]
        return 0.5 ** batch[0] * mse(self(batch[1]), batch[2])

    module = functools.partial(host.module, loss=loss, optimizer=torch.optim.SGD)
    run = fit("16-mixed", module(), own_batches(40))
    check(run, fit(None, module(), own_batches(40)), 0, {})
    assert_ranks_agree(run.plugin.get_scale())


def fsdp2_holds_back_the_gradients_of_several_losses():
    def training_step(self, batch, index):
        self.optimizers().zero_grad()
        for loss_id, target in (("large", 0), ("small", batch[2])):
            self.net.set_requires_gradient_sync(loss_id == "small")
            named = {"loss_id": loss_id} if self.trainer.scaler else {}
            self.manual_backward(mse(self(batch[1]), target), **named)
        self.optimizers().step()

    def module():
        return host.module(manual=True, training_step=training_step, configure_model=lambda self: fully_shard(self.net))

    oracle = fit(None, module(), own_batches(4), fsdp())
    for precision in ("16-mixed", "16-true"):
        plugin = host.plugin(precision)
        plugin.load_state_dict({"loss_scaler0": as_apex(0, "large", ScaleState(16.0, has_held=True))})
        check(fit(plugin, module(), own_batches(4), fsdp()), oracle, 0, {"large": 16, "small": 1024})


def ddp_manual():
    for plugin, view, sync_first, culprit in itertools.product([EXACT, "16-true"], [False, True], [False, True], "ab"):

        def training_step(self, batch, index, sync_first=sync_first, culprit=culprit):
            self.zero_grad(set_to_none=bool(index % 2))
            for number, loss_id in enumerate("ab"):
                loss = overflow(self.net.losses(batch)[number], (RANK, batch[0], loss_id) == (1, 2, culprit))
                with contextlib.nullcontext() if number or sync_first else self.trainer.model.no_sync():
                    self.manual_backward(loss, **({} if self.trainer.scaler is None else {"loss_id": loss_id}))
            for optimizer in self.optimizers():
                optimizer.step()

        strategy = functools.partial(ddp, find_unused_parameters=True, gradient_as_bucket_view=view)
        plugin = {
            **(plugin if isinstance(plugin, dict) else {"precision": plugin}),
            "init_scale": 16,
            "growth_interval": 1,
        }
        run = fit(plugin, pair(host, training_step, share=True), own_batches(5), strategy())
        oracle = fit(None, pair(host, training_step, share=True), own_batches(5, [2]), strategy())
        check(run, oracle, 2, {"a": 512, "b": 512, culprit: 128})


def ddp_a_toggled_gan_with_a_penalty():
    def training_step(self, batch, index):
        number, x, y = batch
        for optimizer, head in zip(self.optimizers(), (self.net.a, self.net.b), strict=True):
            with self.toggled_optimizer(optimizer):
                optimizer.zero_grad()
                grad = getattr(self.trainer.precision_plugin, "grad", torch.autograd.grad)
                score = overflow(head(x.requires_grad_()).float().sum(), (RANK, number) == (1, 2))
                (slope,) = grad(score, x, create_graph=True)
                self.manual_backward(slope.square().mean() + mse(self.net.a(x) + self.net.b(x), y))
                optimizer.step()

    runs = [
        fit(plugin, pair(host, training_step), own_batches(5, without), ddp(find_unused_parameters=True))
        for plugin, without in (("16-mixed", []), (None, [2]))
    ]
    check(*runs, 2, {0: 1024, "grad": 512})


def ddp_stops_on_all_ranks_with_the_diagnosis():
    net = lambda: nn.Sequential(Wide(8, 4), Apply(masked if RANK else nn.Tanh()))  # noqa: E731
    module = host.module(net)
    start = weights(module)
    with warnings.catch_warnings(), pytest.raises(FloatingPointError, match=r"forward.*module 'net\.1'.*mask"):
        warnings.simplefilter("ignore")
        fit(dict(max_consecutive_skips=5, auto_float32=False), module, own_batches(9))
    assert_identical(weights(module), start)


def collectives(plugin, module, strategy):
    """Of five steps after the first, at which the ranks agree on a scale."""
    counts = []
    module.on_train_batch_start = lambda *_: counts.append(dist.group.WORLD._get_sequence_number_for_group())
    fit(plugin, module, own_batches(7), strategy, gradient_clip_val=plugin and 1.0)
    return counts[6] - counts[1]


def a_healthy_step_adds_no_collective_to_ddp_and_one_to_fsdp():
    assert collectives("16-mixed", host.module(), ddp()) == collectives(None, host.module(), ddp()) > 0
    ours, theirs = (collectives(p, host.module(configure_model=shard), fsdp()) for p in ("16-mixed", None))
    assert ours == theirs + 5


@contextlib.contextmanager
def kernels_only():
    """For a fit of two steps."""
    rejected, update = [], CompiledPlan.update
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(CompiledPlan, "update", lambda plan, control: (rejected.append(plan.rest), update(plan, control)))
        yield
    assert rejected == [[], []]


def zero(params, inner=torch.optim.AdamW):
    return ZeroRedundancyOptimizer(list(params), inner, lr=1e-2, eps=1e-3)


def zero_redundancy():
    for plugin, inner in itertools.product(
        ["16-mixed", "16-true", "bf16-true"], [torch.optim.AdamW, torch.optim.Adamax]
    ):
        automatic(plugin, ddp, optimizer=functools.partial(zero, inner=inner))
    with kernels_only():
        fit("16-true", host.module(optimizer=zero), own_batches(2))


def shard(self):
    if not hasattr(self.net[0].weight, "to_local"):
        for part in (self.net[0], self.net[2], self):
            fully_shard(part, mesh=self.device_mesh["data_parallel"])


def narrow():
    """With one output row, rank 1's shard of the last layer is empty."""
    return mlp()[:4].append(nn.Linear(16, 1))


def fsdp2():
    for plugin, make, accumulate in itertools.product(
        [EXACT, "16-mixed", "bf16-mixed"],
        [sgd, adamw, functools.partial(torch.optim.Adagrad, eps=1e-3), torch.optim.Adadelta],
        [1, 2],
    ):
        automatic(plugin, fsdp, accumulate, net=narrow, optimizer=make, configure_model=shard)
    automatic(EXACT, fsdp, net=narrow, optimizer=lambda params: Early(params, "ahead"), configure_model=shard)
    with kernels_only():
        fit("16-mixed", host.module(narrow, adamw, configure_model=shard), own_batches(2), fsdp())


def fsdp2_half_weights():
    for plugin, make, accumulate in itertools.product(["16-true", "bf16-true"], [sgd, adamw], [1, 2]):
        automatic(plugin, fsdp, accumulate, net=narrow, optimizer=make, configure_model=shard)
        module, seen = host.module(configure_model=shard), set()
        module.net[2].register_forward_hook(lambda layer, *_, seen=seen: seen.add(layer.weight.dtype))
        run = fit(plugin, module, own_batches(2), fsdp())
        assert seen == {torch.float16 if plugin == "16-true" else torch.bfloat16}
        assert {p.dtype for p in run.module.parameters()} == {torch.float32}


SMALL = {
    "ddp": (ddp, dict(net=wide_mlp, optimizer=adamw)),
    "zero": (ddp, dict(net=wide_mlp, optimizer=zero)),
    "fsdp": (fsdp, dict(net=wide_mlp, optimizer=adamw, configure_model=shard)),
    "sharded": (lambda: fsdp(True), dict(net=wide_mlp, optimizer=adamw, configure_model=shard)),
}


def eight_bits_and_stochastic_rounding():
    """`one-small.ckpt` comes from one rank, and the tests resume the others on one."""

    def on_train_end(self):
        self.seen += [is_coded(*parts_of(self.trainer.optimizers[0]))]
        self.trainer.save_checkpoint(f"{name}-small.ckpt")

    clip = dict(gradient_clip_val=0.1)
    for (name, (strategy, methods)), (plugin, within) in itertools.product(SMALL.items(), [(CODED, 0.06), (BOTH, 0.2)]):
        oracle = fit(None, host.module(**methods), own_batches(8, [2, 6]), strategy(), **clip)
        run = fit(plugin, host.module(loss=troubled, **methods), own_batches(8), strategy(), **clip)
        found = whole(run.module.state_dict())
        assert_same_update(found, whole(oracle.module.state_dict()), oracle.start, within)
        assert_ranks_agree(found)
        first = fit(plugin, host.module(on_train_end=on_train_end, **methods), 3, strategy())
        assert first.module.seen == [True] or (name, RANK) == ("zero", 1)  # which holds only small tensors
        resumed, uninterrupted = (
            whole(fit(plugin, host.module(**methods), 3, strategy(), path, max_epochs=2).module.state_dict())
            for path in (f"{name}-small.ckpt", None)
        )
        assert_identical(resumed, uninterrupted)
        if name != "sharded":
            moved = fit(plugin, host.module(**methods), 3, strategy(), "one-small.ckpt", max_epochs=2)
            assert_same_update(whole(moved.module.state_dict()), uninterrupted, oracle.start, 0.3)


def compact_checkpoints():
    """Written by two ranks, and resumed by two and by each alone. All see the same data."""
    plugin, window = dict(BOTH, compact_checkpoints=True), dict(accumulate_grad_batches=2)
    for name, (strategy, methods) in SMALL.items():
        path = f"{name}-compact.ckpt"
        save = lambda self, path=path: self.trainer.save_checkpoint(path)  # noqa: E731
        fit(plugin, host.module(on_train_end=save, **methods), 4, strategy(), **window)
        resumed, uninterrupted = (
            whole(fit(plugin, host.module(**methods), 4, strategy(), one, max_epochs=2, **window).module.state_dict())
            for one in (path, None)
        )
        assert_identical(resumed, uninterrupted)
        if name in ("ddp", "zero"):
            assert "compact_state" in torch.load(path)["optimizer_states"][0]
            alone = host.fit(BOTH, host.module(wide_mlp, adamw), 4, path, max_epochs=2, **window)
            assert_same_update(alone.weights, uninterrupted, alone.start, 0.3)
    strategy, methods = SMALL["fsdp"]
    with pytest.raises(ValueError, match="precision-plugin convert"):
        fit(plugin, host.module(**methods), 4, strategy(), "ddp-compact.ckpt", max_epochs=2)
    with pytest.raises(ValueError, match="Use one device"):
        fit(dict(step_in_backward=True), host.module(), 1)


def accumulation_with_stochastic_rounding():
    def look(self, _):
        self.seen.append(whole({"grad": self.net[2].weight.grad})["grad"].clone())

    for strategy, methods in [*SMALL.values(), (functools.partial(ddp, gradient_as_bucket_view=True), SMALL["ddp"][1])]:
        modules = (host.module(on_before_optimizer_step=look, **methods) for _ in range(2))
        (found,), (true,) = (
            fit(plugin, next(modules), own_batches(1) * 300, strategy(), accumulate_grad_batches=300).module.seen
            for plugin in (BOTH, None)
        )
        assert float((found * true).sum() / true.square().sum()) == pytest.approx(1, abs=0.015)


def ranks_agree_on_auto():
    for others, expected in (([], "32-true"), ([torch.float16], "16-mixed")):
        dtypes = others if RANK else [torch.float16, torch.bfloat16]
        with unittest.mock.patch("precision_plugin._hardware.half_dtypes", return_value=dtypes):
            run = fit("auto", host.module(), own_batches(2))
            assert run.plugin.precision == expected
            assert ("another rank" in run.plugin._choice[1]) == (RANK == 0)
        assert_ranks_agree(run.weights, run.plugin.get_scale())


def combined():
    for plugin in ("16-mixed", "bf16-true"):
        automatic(plugin, ddp, optimizer=sgd_and_rmsprop)
    automatic("16-mixed", fsdp, optimizer=sgd_and_rmsprop, configure_model=shard)


def a_spike_on_one_rank_is_skipped_on_both():
    def loss(self, batch):
        return mse(self(batch[1]), batch[2]) * (1000 if (RANK, batch[0]) == (1, 24) else 1)

    for strategy, methods in ((ddp, {}), (ddp, dict(optimizer=zero)), (fsdp, dict(configure_model=shard))):
        run = fit(
            dict(precision="bf16-mixed", skip_spikes=6), host.module(loss=loss, **methods), own_batches(27), strategy()
        )
        check(run, fit(None, host.module(**methods), own_batches(27, [24]), strategy()), 1, {})
        assert_ranks_agree(run.plugin.state_dict()["log_norms"])


def fsdp2_an_inf_in_one_shard():
    def training_step(self, batch, index):
        self.zero_grad()
        self.manual_backward(self.loss(batch))
        if (RANK, batch[0]) == (1, 2):
            self.net[2].weight.grad.to_local()[0, 0] = math.inf
        self.clip_gradients(self.optimizers(), 0.1, "norm")
        self.optimizers().step()

    module = functools.partial(host.module, manual=True, training_step=training_step, configure_model=shard)
    check(
        fit("16-mixed", module(), own_batches(5), fsdp()),
        fit(None, module(), own_batches(5, [2]), fsdp()),
        1,
        {0: 1024},
    )


def checkpoints():
    """`one*.ckpt` come from one rank, and the tests resume the others on one. All ranks see the same data."""
    oracle = fit(None, host.module(optimizer=adamw), batches(3, [1]) + batches(3))
    kinds = {
        "ddp": ("bf16-true", ddp, dict(optimizer=adamw)),
        "zero": ("16-true", ddp, dict(optimizer=zero)),
        "fsdp": ("16-mixed", fsdp, dict(optimizer=adamw, configure_model=shard)),
        "sharded": ("16-mixed", lambda: fsdp(True), dict(optimizer=adamw, configure_model=shard)),
    }
    for name, (precision, strategy, methods) in kinds.items():
        path = "one-sharded.ckpt" if name == "sharded" else "one.ckpt"
        check(fit(precision, host.module(**methods), 3, strategy(), path, max_epochs=2), oracle, 1, {0: 512})
        save = lambda self, name=name: self.trainer.save_checkpoint(f"{name}.ckpt")  # noqa: E731
        first = dict(precision=precision, loss_scale="dynamic")
        uninterrupted = fit(first, host.module(overflows=[1], **methods), 3, strategy(), max_epochs=2)
        fit(first, host.module(overflows=[1], on_train_end=save, **methods), 3, strategy())
        resumed = fit(first, host.module(overflows=[1], **methods), 3, strategy(), f"{name}.ckpt", max_epochs=2)
        assert_identical(whole(resumed.module.state_dict()), whole(uninterrupted.module.state_dict()))


def amp_under_ddp():
    for level, view in itertools.product(["O1", "O2"], [False, True]):
        wrap = functools.partial(nn.parallel.DistributedDataParallel, gradient_as_bucket_view=view)
        found = loops.train_critic(level, wrap, RANK, overflows=[2] if RANK else [])
        assert loops.scales() == [1024, 512, 1024]
        assert_ranks_agree(found)
        assert_same_update(
            found, loops.train_critic(None, wrap, RANK, without=[2]), weights(loops.made(loops.critic)), 0.01
        )
    with pytest.raises(ValueError, match="then wrap"):
        loops.amp.initialize(wrap(mlp()), opt_level="O2")


def fabric_under_ddp():
    def run(plugin, batches):
        fabric = Fabric(accelerator="cpu", devices=2, strategy="ddp", plugins=plugin)
        fabric.launch()
        model = loops.made()
        model, optimizer = fabric.setup(model, sgd(model.parameters()))
        for number, x, y in batches:
            optimizer.zero_grad()
            with fabric.no_backward_sync(model):
                fabric.backward(overflow(mse(model(x), y), (RANK, number) == (1, 2)))
            fabric.backward(mse(model(x), 0))
            fabric.clip_gradients(model, optimizer, max_norm=0.1)
            optimizer.step()
        return weights(model)

    for precision in ("16-mixed", "16-true"):
        plugin = FabricPlugin(precision, init_scale=1024)
        found = run(plugin, own_batches(5))
        assert_same_update(found, run(None, own_batches(5, [2])), weights(loops.made()), 0.01)
        assert_ranks_agree(found)
        assert (plugin.get_scale(), plugin.skipped_steps) == (512, 1)


def fabric_under_fsdp2():
    def parallelize(model, mesh):
        for part in (model[0], model[2], model):
            fully_shard(part, mesh=mesh["data_parallel"])
        return model

    def run(plugin, batches):
        strategy = ModelParallelStrategy(parallelize, 2, 1, timeout=TIMEOUT)
        fabric = Fabric(accelerator="cpu", devices=2, strategy=strategy, plugins=plugin)
        fabric.launch()
        model = fabric.setup(loops.made(wide_mlp))
        optimizer = fabric.setup_optimizers(adamw(model.parameters()))
        for number, x, y in batches:
            optimizer.zero_grad()
            fabric.backward(overflow(mse(model(x), y), (RANK, number) == (1, 2)))
            optimizer.step()
        assert is_coded(optimizer) == (plugin is not None)
        return {name: value.float() for name, value in whole(model.state_dict()).items()}

    oracle, start = run(None, own_batches(5, [2])), weights(loops.made(wide_mlp))
    for settings, within in (({**CODED, "precision": "16-true"}, 0.03), (CODED, 0.06), (BOTH, 0.2)):
        assert_same_update(run(FabricPlugin(**settings, init_scale=1024), own_batches(5)), oracle, start, within)


def the_audit_under_ddp():
    audited = fit("bf16-true", host.module(), own_batches(3), callbacks=[callback := host.ours.PrecisionAudit()])
    assert callback.result.keep_float32 == [] and 0 < callback.result.gradient_error < 0.05
    assert_identical(audited.weights, fit("bf16-true", host.module(), own_batches(3)).weights)


def an_overflow_on_one_rank_is_mended_on_both():
    class Talks(Energy):
        def forward(self, x):
            dist.all_reduce(torch.zeros(1), group=self.group())
            return super().forward(x)

    def talking(group=None):
        net = calm_energy()
        net[2].__class__, net[2].group = Talks, lambda: group
        return net

    def configure_model(self):
        for layer in self.net:
            fully_shard(layer, mesh=self.device_mesh["data_parallel"])

    sharded = functools.partial(host.pl.strategies.ModelParallelStrategy, 2, 1, timeout=TIMEOUT)
    data = loud_at(12, [2, 5, 9] if RANK else [])
    for precision, net, strategy, methods in [
        ("16-mixed", calm_energy, ddp, {}),
        ("16-true", calm_energy, ddp, {}),
        ("16-mixed", talking, ddp, {}),
        ("16-mixed", functools.partial(talking, dist.new_group(timeout=TIMEOUT)), ddp, {}),
        ("16-mixed", calm_energy, sharded, dict(configure_model=configure_model)),
    ]:
        run = fit(precision, host.module(net, gentle, **methods), data, strategy())
        assert run.plugin.float32_modules == ["net.2"] and run.plugin.skipped_steps == 1
        found = {name: value.full_tensor() if methods else value for name, value in run.module.state_dict().items()}
        oracle = fit(None, host.module(net, gentle), data[:2] + data[3:])
        assert_same_update({name: value.cpu() for name, value in found.items()}, oracle.weights, oracle.start, 0.02)
    module = host.module(calm_energy, predict_step=lambda self, batch, index: self(batch[1]))
    trainer = host.trainer("16-mixed", strategy=ddp(), devices=2, use_distributed_sampler=False)
    outputs = trainer.predict(module, torch.utils.data.DataLoader(data[: 3 + RANK], batch_size=None))
    assert torch.cat(outputs).isfinite().all() and trainer.precision_plugin.float32_modules == ["net.2"]


def recomputed_activations():
    def configure_model(self):
        for part in (*self.net[1:], self.net):
            fully_shard(part, mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch, index):
        with allocated() as held:
            loss = self.loss(batch)
        self.seen.append(held.bytes)
        return loss

    data = [(number, x + RANK, y) for number, x, y in large_batches(4)]
    for precision in ("16-mixed", "bf16-true"):
        for strategy, methods in [(ddp, {}), (fsdp, dict(configure_model=configure_model))]:
            plain, lean, coded = (
                fit(
                    dict(precision=precision, **setting),
                    host.module(transformer, adamw, training_step=training_step, **methods),
                    data,
                    strategy(),
                    accumulate_grad_batches=2,
                )
                for setting in ({}, dict(recompute_activations=True), dict(activation_bits=8))
            )
            assert_same_update(whole(coded.module.state_dict()), whole(plain.module.state_dict()), plain.start, 0.1)
            assert coded.module.seen[-1] < 0.7 * lean.module.seen[-1], (coded.module.seen, lean.module.seen)
            assert_identical(whole(lean.module.state_dict()), whole(plain.module.state_dict()))
            assert lean.module.seen[-1] < 0.7 * plain.module.seen[-1], (lean.module.seen, plain.module.seen)


SCENARIOS = [
    ddp_ranks_that_start_from_different_weights, ddp_the_first_search_costs_no_step,
    pruning_under_ddp, ddp_goes_on_averaging_after_user_code_has_written_the_weights,
    ddp_a_model_that_was_loaded_in_16_bits,
    ddp_automatic, ddp_unused_parameters, ddp_a_hook_that_spoils_one_ranks_gradient, ddp_manual,
    ddp_a_toggled_gan_with_a_penalty, ddp_stops_on_all_ranks_with_the_diagnosis,
    a_healthy_step_adds_no_collective_to_ddp_and_one_to_fsdp, zero_redundancy, fsdp2, fsdp2_an_inf_in_one_shard,
    fsdp2_half_weights, eight_bits_and_stochastic_rounding, combined, a_spike_on_one_rank_is_skipped_on_both,
    checkpoints, amp_under_ddp, fabric_under_ddp, fabric_under_fsdp2, the_audit_under_ddp,
    hooks_see_true_gradients, ddp_the_users_own_backwards, ddp_a_loss_that_shrinks,
    fsdp2_holds_back_the_gradients_of_several_losses, thin_edges, averaging_by_hand_in_the_background,
    compact_checkpoints, accumulation_with_stochastic_rounding, ranks_agree_on_auto,
    ddp_goes_on_averaging_after_a_cast_of_the_live_model, ddp_a_frozen_16_bit_layer_that_is_written_or_thaws,
    fsdp2_a_model_that_was_loaded_in_16_bits, stochastic_rounding_with_bucket_views_and_a_reused_block,
    fsdp2_a_frozen_16_bit_layer_that_is_written, an_overflow_on_one_rank_is_mended_on_both, recomputed_activations,
]  # fmt: skip

if __name__ == "__main__":
    fit("16-mixed", host.module(), 1)  # launches rank 1
    for scenario in SCENARIOS:
        if scenario.__name__ in sys.argv[1:] or not sys.argv[1:]:
            scenario()
            dist.barrier()
            Path(f"{scenario.__name__}.passed").touch()
