"""A new model starts with new scales and counts, and the same model goes on with its own."""

import pickle

from support import huggingface, loops
from support.devices import DEVICE
from support.harness import assert_identical, mse, overflow, sgd, weights, wide_mlp
from support.storage import BOTH

import pytest
import torch
from accelerate import Accelerator
from lightning_fabric import Fabric

from precision_plugin import fabric
from precision_plugin.huggingface import attach

GUARDED = dict(precision="16-mixed", init_scale=1024.0, skip_spikes=6.0)


@pytest.mark.parametrize("settings", [GUARDED, BOTH], ids=["scales and norms", "random bits"])
@pytest.mark.parametrize("shares_a_frozen_base", [False, True])
def test_the_folds_of_a_cross_validation_are_alike(host, settings, shares_a_frozen_base):
    plugin, base, folds = host.plugin(settings), wide_mlp()[0].requires_grad_(False), []
    for _ in range(2):
        module = host.module(wide_mlp, overflows=[1])
        module.net[0] = base if shares_a_frozen_base else module.net[0]
        folds.append((host.fit(plugin, module).weights, plugin.state_dict()))
    assert_identical(folds[0][0], folds[1][0])
    assert folds[0][1] == folds[1][1] and plugin.skipped_steps == 1


@pytest.mark.parametrize("is_reset_in_place", [False, True])
def test_the_first_steps_of_a_fold_are_no_spikes(host, is_reset_in_place):
    """Their norms are far above those that the last fold ended with."""

    def build():
        loss = lambda self, batch: self(batch[1]).square().mean()  # noqa: E731
        return host.module(optimizer=lambda params: torch.optim.SGD(params, 0.5), loss=loss)

    plugin, module = host.plugin(dict(precision="bf16-mixed", skip_spikes=6.0)), build()
    for _ in range(2):
        module = module if is_reset_in_place else build()
        module.load_state_dict(build().state_dict())
        host.fit(plugin, module, 2, max_epochs=60)
    assert plugin.skipped_steps == 0


def test_the_same_model_and_loaded_state_go_on(host):
    run = host.fit(GUARDED, host.module(overflows=[1]))
    host.trainer(run.plugin).predict(host.module(predict_step=lambda *_: 0), torch.utils.data.DataLoader([0]))
    host.fit(run.plugin, run.module)
    assert (run.plugin.get_scale(), run.plugin.skipped_steps) == (256, 2)

    unpickled = pickle.loads(pickle.dumps(run.plugin))
    run.plugin.load_state_dict(run.plugin.state_dict())
    for plugin in (run.plugin, unpickled):
        assert (host.fit(plugin).plugin.get_scale(), plugin.skipped_steps) == (256, 2)


def test_an_optimizer_that_is_added_during_a_fit_resets_nothing(host):
    def training_step(self, batch, index):
        if index == 3:
            self.more = torch.nn.Linear(2, 2, device=self.device)
            self.trainer.optimizers = [*self.trainer.optimizers, sgd(self.more.parameters())]
        self.zero_grad()
        self.manual_backward(self.loss(batch))
        self.trainer.optimizers[0].step()

    plugin = host.fit(GUARDED, host.module(overflows=[1], manual=True, training_step=training_step)).plugin
    assert (plugin.get_scale(), plugin.skipped_steps) == (512, 1)


@pytest.mark.parametrize("front_end", ["fabric", "accelerate"])
def test_folds_in_a_plain_loop(front_end):
    if front_end == "fabric":
        launcher = Fabric(accelerator=DEVICE, devices=1, plugins=(plugin := fabric.AmpPrecision(**GUARDED)))
        set_up = launcher.setup
    else:
        huggingface.forget_accelerate()
        plugin = attach(launcher := Accelerator(cpu=DEVICE == "cpu"), **GUARDED)
        set_up = launcher.prepare
    for _ in range(2):
        model, optimizer = set_up(net := loops.made(), sgd(net.parameters()))
        for number, x, y in loops.data():
            optimizer.zero_grad()
            launcher.backward(overflow(mse(model(x), y), number == 1))
            optimizer.step()
        assert (plugin.get_scale(), plugin.skipped_steps) == (512, 1)


def test_equal_trials_of_a_search_end_alike():
    run, trials = huggingface.run(None, GUARDED, overflows=[1], model_init=lambda: huggingface.llama()), []
    for _ in range(2):
        trials.append(weights(run.train().trainer.model))
        assert (run.attached.get_scale(), run.attached.skipped_steps) == (512, 1)
    assert_identical(*trials)


def test_a_second_train_of_the_same_model_goes_on():
    run = huggingface.run(huggingface.llama(), GUARDED, overflows=[1]).train().train()
    assert (run.attached.get_scale(), run.attached.skipped_steps) == (256, 2)
