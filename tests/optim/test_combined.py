"""Several optimizers as one. The oracle steps torch's own optimizers by hand, in float32."""

import copy
import functools
import pickle

from support import loops
from support.devices import DEVICE
from support.harness import (
    EXACT,
    HALF_PRECISIONS,
    adamw,
    assert_identical,
    assert_same_update,
    batches,
    mlp,
    mse,
    sgd,
    tolerance,
    weights,
    wide_mlp,
)
from support.optimizers import apart, sgd_and_rmsprop

import pytest
import torch
from torch.optim import lr_scheduler

from precision_plugin._kernels.compiled import CompiledPlan
from precision_plugin.optim import LARC, Combined, FusedAdam, FusedLion


def muon_and_adamw(params):
    matrices, rest = apart(params)
    return Combined(torch.optim.Muon(matrices, lr=0.02), adamw(rest))


def by_hand(make, data, clip=None, schedule=None, net=mlp):
    torch.manual_seed(0)
    net = torch.nn.ModuleDict(dict(net=net())).to(DEVICE)
    parts = make(net.parameters()).optimizers
    schedulers = [schedule(part) for part in parts if schedule]
    for _, x, y in data:
        net.zero_grad()
        mse(net.net(x.to(DEVICE)), y.to(DEVICE)).backward()
        if clip:
            torch.nn.utils.clip_grad_norm_(net.parameters(), clip)
        for one in (*parts, *schedulers):
            one.step()
    return weights(net)


@pytest.mark.parametrize("plugin", [None, "32-true", EXACT, *HALF_PRECISIONS], ids=str)
@pytest.mark.parametrize("make", [muon_and_adamw, sgd_and_rmsprop])
def test_one_clip_and_one_skip_serve_all_parts(host, plugin, make):
    skipped = [] if plugin in (None, "32-true") else [0, 3]
    net = functools.partial(mlp, 10)  # with fewer columns than a batch has rows, its gradients have full rank
    run = host.fit(plugin, host.module(net, make, skipped), gradient_clip_val=0.1)
    within = tolerance(run.plugin.precision)
    if make is muon_and_adamw and skipped:
        within = max(0.1, 3 * within)  # Muon works in bfloat16, and magnifies a gradient's faint directions
    assert_same_update(run.weights, by_hand(make, batches(6, skipped), 0.1, net=net), run.start, within)
    assert getattr(run.plugin, "skipped_steps", 0) == len(skipped)


def test_it_accumulates_and_the_known_part_runs_on_the_kernels(host, monkeypatch):
    rejected, update = [], CompiledPlan.update
    host.fit("16-true", host.module(optimizer=sgd_and_rmsprop))  # so that the self-check is over
    monkeypatch.setattr(CompiledPlan, "update", lambda plan, how: (rejected.append(plan.rest), update(plan, how)))
    host.compare("16-true", optimizer=sgd_and_rmsprop, trainer=dict(accumulate_grad_batches=2))
    assert rejected == [[], [], []]


SCHEDULES = {
    "step": lambda optimizer: lr_scheduler.StepLR(optimizer, 2, 0.5),
    "one cycle": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=10),
    "warm-up": lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: (step + 1) / 6),
}


def sgd_and_adamw(params):
    matrices, rest = apart(params)
    return Combined(sgd(matrices), adamw(rest))


def scheduled(host, make, schedule, **options):
    def configure_optimizers(self):
        optimizer = make(self.parameters())
        return [optimizer], [dict(scheduler=schedule(optimizer), interval="step")]

    return host.module(configure_optimizers=configure_optimizers, **options)


@pytest.mark.parametrize("name", SCHEDULES)
@pytest.mark.parametrize("plugin", [None, EXACT], ids=["no plugin", "plugin"])
def test_one_scheduler_serves_all_parts_and_their_rates_are_logged(host, name, plugin):
    skipped = [2] if plugin else []
    run = host.fit(
        plugin,
        scheduled(host, sgd_and_adamw, SCHEDULES[name], overflows=skipped),
        logger=host.pl.loggers.CSVLogger("."),
        log_every_n_steps=1,
        callbacks=[monitor := host.pl.callbacks.LearningRateMonitor(log_momentum=True)],
    )
    assert_same_update(run.weights, by_hand(sgd_and_adamw, batches(6, skipped), None, SCHEDULES[name]), run.start, 1e-4)
    assert [len(set(rates)) > 2 for rates in monitor.lrs.values()] == [True, True]


def coded_and_muon(params):
    first, *rest = params
    return Combined(torch.optim.Muon([first], lr=0.02), adamw(rest))


@pytest.mark.parametrize("plugin", [None, "16-mixed", "16-true", dict(precision="bf16-true", state_bits=8)], ids=str)
def test_a_resume_is_bit_exact(host, plugin):
    def fit(path=None, **options):
        module = scheduled(host, coded_and_muon, SCHEDULES["step"], net=wide_mlp)
        return host.fit(plugin, module, 3, path, **options)

    fit().trainer.save_checkpoint("a.ckpt")
    resumed, whole = fit("a.ckpt", max_epochs=2), fit(max_epochs=2)
    assert_identical([resumed.weights, resumed.optimizer_state], [whole.weights, whole.optimizer_state])
    assert {value.dtype for own in whole.optimizer_state[0].values() for value in own.values()} == {torch.float32}


def test_manual_optimization_and_a_parts_own_hooks(host):
    def training_step(self, batch, index):
        self.zero_grad()
        self.manual_backward(self.loss(batch))
        self.optimizers().step()

    def on_train_start(self):
        for part in self.trainer.optimizers[0].optimizers:
            part.register_step_post_hook(lambda part, *_: self.seen.append(len(part.param_groups)))

    methods = dict(training_step=training_step, on_train_start=on_train_start)
    run, _ = host.compare("16-true", 4, [1], optimizer=sgd_and_rmsprop, manual=True, **methods)
    assert run.module.seen == [1] * 6


def test_copies_step_alike_and_a_new_group_goes_to_the_last_part():
    net = mlp()
    optimizer = Combined(sgd(net[0].parameters()), FusedLion([net[2].weight]))
    optimizer.add_param_group({"params": net[2].bias})
    results = []
    for model, one in (copy.deepcopy((net, optimizer)), pickle.loads(pickle.dumps((net, optimizer))), (net, optimizer)):
        one.step(lambda model=model: model(torch.ones(8)).sum().backward())
        assert [len(part.state) for part in one.optimizers] == [2, 2] and one.state[model[2].bias]["exp_avg"].all()
        results.append(weights(model))
    assert_identical(results[1:], results[:-1])


def test_bad_parts_are_refused():
    net = mlp()
    with pytest.raises(ValueError, match=r"two optimizers.*'2\.weight'.*SGD.*'weight'.*AdamW"):
        Combined(sgd(net.named_parameters()), adamw(net[2].named_parameters()))
    with pytest.raises(ValueError, match="two optimizers"):
        Combined(sgd(net[0].parameters()), adamw(net[2].parameters())).add_param_group({"params": net[0].bias})
    with pytest.raises(TypeError, match=r"got list. Write Combined\(muon, adamw\)"):
        Combined([sgd(net.parameters())])
    with pytest.raises(ValueError, match="Use LBFGS alone"):
        Combined(torch.optim.LBFGS(net.parameters()))
    with pytest.raises(ValueError, match="same parts, in the same order"):
        sgd_and_adamw(net.parameters()).load_state_dict(sgd(net.parameters()).state_dict())


class Named(Combined):
    pass


@pytest.mark.parametrize("kind", [Combined, Named])
@pytest.mark.parametrize("wrap", [lambda part: part, LARC], ids=["plain", "LARC"])
@pytest.mark.parametrize("loads_first", [False, True])
def test_its_state_loads_unrounded_under_amp(kind, wrap, loads_first):
    def made(saved=None):
        model = loops.made()
        optimizer = kind(adamw(model[0].parameters()), wrap(FusedAdam(model[2].parameters())))
        if saved and loads_first:
            optimizer.load_state_dict(saved)
        loops.initialize("O2", model, optimizer)
        if saved and not loads_first:
            optimizer.load_state_dict(saved)
        return model, optimizer

    model, optimizer = made()
    for _, x, y in loops.data(2):
        loops.backward("O2", mse(model(x), y) / 100, optimizer)
        optimizer.step()
    saved = copy.deepcopy(optimizer.state_dict())
    assert_identical(made(saved)[1].state_dict()["state"], saved["state"])


def test_a_subclass_and_a_nested_wrapper_follow_float32(host):
    def make(params):
        params = list(params)
        return Named(adamw(params[:2]), LARC(sgd(params[2:])))

    host.compare("16-true", skipped=[1], optimizer=make, trainer=dict(gradient_clip_val=0.3))
