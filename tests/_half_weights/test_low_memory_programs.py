"""Whole programs, as users write them, with all memory settings at once."""

import copy
import pickle

from support.harness import adamw, assert_identical, batches, mse, weights, wide_mlp
from support.storage import BOTH

import pytest
import torch
from torch import nn

COMPACT = dict(BOTH, compact_checkpoints=True)
ALL = dict(COMPACT, step_in_backward=True)


def loader(count=3):
    return torch.utils.data.DataLoader(batches(count), batch_size=None)


def assert_no_difference(host, make, **options):
    """From the same run with portable checkpoints and an ordinary step."""
    found, expected = (
        host.fit(plugin, make(), 3, gradient_clip_val=0.5, **copy.deepcopy(options)) for plugin in (ALL, BOTH)
    )
    assert any(not torch.equal(value, found.start.get(name, value)) for name, value in found.weights.items())
    assert_identical(found.weights, expected.weights)
    return found


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("adapters", [False, True])
def test_a_language_model_with_gradient_checkpointing(host, reentrant, adapters):
    transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")

    def net():
        config = transformers.GPT2Config(n_layer=2, n_embd=64, n_head=2, vocab_size=128, use_cache=False)
        (model := transformers.GPT2LMHeadModel(config)).gradient_checkpointing_enable(dict(use_reentrant=reentrant))
        return peft.get_peft_model(model, peft.LoraConfig(fan_in_fan_out=True, r=64)) if adapters else model

    def loss(self, batch):
        return self.net(tokens := (20 * batch[1].abs()).long(), labels=tokens).loss

    assert_no_difference(host, lambda: host.module(net, adamw, loss=loss))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.lstm = nn.Embedding(128, 32, sparse=True), nn.LSTM(32, 64)
        self.heads = nn.ModuleList(nn.Linear(64, 4) for _ in range(2))

    def forward(self, x):
        return self.heads[int(x.sum() > 0)](self.lstm(self.table((20 * x.abs()).long().t()))[0][-1])


def test_a_sparse_table_a_recurrent_layer_and_a_head_that_a_batch_leaves_out(host):
    assert_no_difference(host, lambda: host.module(Recurrent, lambda params: torch.optim.SGD(params, 0.1)))


def test_layers_that_thaw_and_join_the_optimizer(host):
    class Thaw(host.pl.callbacks.BaseFinetuning):
        def freeze_before_training(self, module):
            self.freeze(module.net[2])

        def finetune_function(self, module, epoch, optimizer):
            if epoch == 1:
                self.unfreeze_and_add_param_group(module.net[2], optimizer)

    optimizer = lambda params: adamw([p for p in params if p.requires_grad])  # noqa: E731
    assert_no_difference(host, lambda: host.module(wide_mlp, optimizer), callbacks=[Thaw()], max_epochs=2)


@pytest.mark.filterwarnings("ignore")
def test_the_best_checkpoint_of_a_run_with_an_average_and_an_audit(host):
    def fit(plugin, epochs, path=None):
        step = lambda self, batch, _: self.log("loss", mse(self(batch[1]), batch[2]), batch_size=16)  # noqa: E731
        module = host.module(wide_mlp, adamw, validation_step=step, test_step=step)
        saver = host.pl.callbacks.ModelCheckpoint(f"run{len(plugin)}", monitor="loss", save_last=True)
        callbacks = [saver, host.pl.callbacks.WeightAveraging(), host.ours.PrecisionAudit()]
        trainer = host.trainer(plugin, callbacks=callbacks, enable_checkpointing=True, max_epochs=epochs)
        trainer.fit(module, loader(), loader(), ckpt_path=path)
        return weights(module), trainer.test(module, loader(), ckpt_path="best", verbose=False)

    fit(ALL, 2)
    found, expected = fit(ALL, 3, "last"), fit(BOTH, 3)
    assert_identical(found[0], expected[0])
    assert found[1] == expected[1]


@pytest.mark.filterwarnings("ignore")
def test_the_tuner_saves_and_restores(host):
    def suggestion(plugin):
        module = host.module(wide_mlp, adamw, lr=0.1)
        start, tuner = weights(module), host.pl.tuner.Tuner(host.trainer(plugin))
        losses = tuner.lr_find(module, loader(30), num_training=20, min_lr=1e-4, max_lr=1e-2).results["loss"]
        torch.testing.assert_close(weights(module), start, rtol=2**-7, atol=0)  # a weight that has trained is rounded
        return losses

    assert suggestion(ALL) == suggestion(BOTH)


def test_copies_of_the_optimizer_and_the_plugin_hold_nothing_of_the_run(host):
    def on_train_end(self):
        self.seen += [
            pickle.loads(pickle.dumps(one)) for one in (*self.trainer.optimizers, self.trainer.precision_plugin)
        ]

    run = host.fit(ALL, host.module(wide_mlp, adamw, on_train_end=on_train_end))
    optimizer, plugin = run.module.seen
    assert_identical([optimizer.state_dict()["state"]], run.optimizer_state)
    assert plugin.state_dict() == run.plugin.state_dict()
    assert "load_state_dict" not in {**vars(optimizer), **vars(run.trainer.optimizers[0])}
    assert "save_checkpoint" not in vars(run.trainer)


def test_a_pretrained_file_is_not_kept_mapped(host):
    torch.save(
        nn.Sequential(nn.Linear(8, 96), nn.LayerNorm(96), nn.Linear(96, 96), nn.Linear(96, 4)).state_dict(),
        "pretrained.pt",
    )

    def net():
        model = nn.Sequential(nn.Linear(8, 96), nn.LayerNorm(96), nn.Linear(96, 96), nn.Linear(96, 4))
        model.load_state_dict(torch.load("pretrained.pt", mmap=True), assign=True)
        return model

    def is_mapped(*_):
        with open("/proc/self/maps") as maps:
            return "pretrained.pt" in maps.read()

    module = host.module(net, adamw, on_train_end=lambda self: self.seen.append(is_mapped()))
    assert is_mapped() and host.fit(BOTH, module).module.seen == [False]
