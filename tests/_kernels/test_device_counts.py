"""The device's bytes, the host's waits and the kernels' launches. docs/backends.md gives the same counts."""

import functools
import gc

from support import counting
from support.devices import SIMULATED
from support.harness import Wide, adamw, batches, mse, normed_mlp, wide_mlp
from support.loops import backward, data, initialize, made

import pytest
import torch
from lightning_fabric import Fabric
from torch import nn

from precision_plugin import fabric, optim
from precision_plugin._kernels import choice

pytestmark = pytest.mark.cuda

WIDTH, DEPTH = 128 if SIMULATED else 2048, 24  # a GPU's libraries take some megabytes of their own
SIX_BYTES = dict(precision="bf16-true", state_bits=8, stochastic_rounding=True)


def deep(host, **methods):
    """With one row in a batch, so that activations do not count."""

    def net():
        return nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(DEPTH)))

    def step(self, *_):
        return self(torch.ones(1, WIDTH, device=self.device)).float().mean()

    return host.module(net, adamw, training_step=step, validation_step=step, **methods)


def loader(count):
    return torch.utils.data.DataLoader(range(count), batch_size=None)


def peaks_of_a_fit(host, plugin, path=None, **options):
    def on_train_end(self):
        self.trainer.save_checkpoint("a.ckpt")
        peaks.end("saving")

    module = deep(
        host,
        on_train_start=lambda _: peaks.end("set-up"),
        on_validation_start=lambda _: peaks.end("steps"),
        on_validation_end=lambda _: peaks.end("validation"),
        on_train_end=on_train_end,
    )
    peaks = counting.Peaks(module)
    trainer = host.trainer(plugin, gradient_clip_val=1.0, num_sanity_val_steps=0, max_epochs=1 + bool(path), **options)
    trainer.fit(module, loader(3), loader(1), ckpt_path=path)
    peaks.end("the end")
    return peaks.phases


def about(count):
    """One layer's temporaries come on top."""
    return pytest.approx(count + 0.25, abs=0.35)


@pytest.mark.parametrize(
    ("plugin", "set_up", "steps", "between", "resume"),
    [
        ("16-mixed", 4, 18, 12, 12),  # a step holds the weights' casts beside the last step's gradients
        ("16-true", 2, 16, 14, 10),
        ("bf16-true", 2, 14, 12, 10),
        (dict(precision="bf16-true", state_bits=8), 2, 8.1, 6.1, 4.1),
        (SIX_BYTES, 2, 6.1, 4.1, 4.1),
    ],
    ids=str,
)
def test_peak_bytes_of_a_fit_and_of_its_resume(host, plugin, set_up, steps, between, resume):
    later = {"steps": about(steps), **dict.fromkeys(["validation", "saving", "the end"], about(between))}
    assert peaks_of_a_fit(host, plugin) == {"set-up": about(set_up), **later}
    assert peaks_of_a_fit(host, plugin, "a.ckpt") == {"set-up": about(resume), **later}


@pytest.mark.parametrize(
    ("plugin", "accumulation", "most"),
    [
        (SIX_BYTES, 3, 6.1),
        (dict(SIX_BYTES, compact_checkpoints=True), 3, 6.1),
        (dict(precision="bf16-true", state_bits=8), 3, 10.1),
        (dict(SIX_BYTES, step_in_backward=True), 1, 4.4),
        (dict(precision="16-true", state_bits=8, step_in_backward=True), 1, 8.3),  # with its first search
    ],
    ids=str,
)
def test_peak_bytes_of_a_whole_run(host, plugin, accumulation, most):
    for path in (None, "a.ckpt"):
        peak = max(peaks_of_a_fit(host, plugin, path, accumulate_grad_batches=accumulation).values())
        assert most - 0.3 < peak < most + 0.6  # a bucket's or a layer's temporaries come on top


@pytest.mark.parametrize("plugin", ["16-true", "bf16-true", SIX_BYTES], ids=str)
@pytest.mark.parametrize("stage", ["validate", "test", "predict"])
def test_evaluation_needs_two_bytes_and_loses_no_digit(host, plugin, stage):
    module = deep(host)
    module.test_step = module.predict_step = module.validation_step
    start, peaks = [p.detach().clone() for p in module.parameters()], counting.Peaks(module)
    getattr(host.trainer(plugin), stage)(module, loader(2))
    peaks.end(stage)
    assert peaks.phases == {stage: about(2)}
    assert all(map(torch.equal, module.parameters(), start))


@pytest.mark.parametrize("way", ["fabric", "to", "cuda", "there and back"])
def test_half_weights_move_as_they_are_stored(host, way):
    model = deep(host).net
    start, peaks = [p.detach().clone() for p in model.parameters()], counting.Peaks(model)
    if way == "fabric":
        Fabric(accelerator="cuda", devices=1, plugins=fabric.AmpPrecision("bf16-true")).setup(model)
    else:
        initialize("O2", model, None)
        model.to("cuda") if way == "to" else model.cuda() if way == "cuda" else model.cuda().cpu().to(0)
    peaks.end("moving")
    assert peaks.phases == {"moving": about(2)}
    assert all(
        p.is_cuda and torch.equal(p.detach().cpu(), then) for p, then in zip(model.parameters(), start, strict=True)
    )


@pytest.mark.gpu
def test_the_search_for_a_scale_gives_way_where_only_lightnings_peak_fits(host):
    """The search retains the graph, for which cuDNN copies all that a recurrent layer has saved."""

    def fit(plugin):
        def step(self, *_):
            return self.net(torch.ones(256, 256, 512, device=self.device))[0].float().square().mean()

        gc.collect(), torch.cuda.empty_cache(), torch.cuda.reset_peak_memory_stats()
        return host.fit(plugin, host.module(lambda: nn.LSTM(512, 512, 3), training_step=step), 3)

    peer = fit(host.pl.plugins.MixedPrecision("16-mixed", "cuda"))
    limit = 1.05 * torch.cuda.max_memory_reserved()
    fit("16-mixed")
    assert torch.cuda.max_memory_allocated() > limit
    torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.mem_get_info()[1])
    try:
        fit(dict(precision="16-mixed", init_scale=2.0**16)).assert_like(peer, 0.05)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def waits_by_batch(host, plugin, count=6, trainer=None, **module):
    """Within each batch, whose data is on the device already."""
    marks, found = [], []

    def on_train_batch_end(self, *_):
        found.append(waits[marks[-1] :])

    hooks = dict(on_train_batch_start=lambda *_: marks.append(len(waits)), on_train_batch_end=on_train_batch_end)
    callback = host.pl.callbacks.LambdaCallback(on_train_batch_end=hooks.pop("on_train_batch_end"))
    with counting.waits() as waits:
        run = host.fit(plugin, host.module(**hooks, **module), count, callbacks=[callback], **(trainer or {}))
    assert run.plugin.skipped_steps == 0
    return found


def manually(self, batch, index):
    optimizer = self.optimizers()
    optimizer.zero_grad()
    for _ in range(2):
        self.manual_backward(self.loss(batch))
    self.clip_gradients(optimizer, 0.1, "norm")
    optimizer.step()


OPTIMIZERS = {
    "adamw": adamw,
    "sgd": functools.partial(torch.optim.SGD, lr=0.01, momentum=0.9, nesterov=True),
    "adagrad": functools.partial(torch.optim.Adagrad, lr_decay=0.1, weight_decay=0.1),
    "lamb": optim.FusedLAMB,
    "lion": functools.partial(optim.FusedLion, weight_decay=0.1),
    "novograd": optim.FusedNovoGrad,
}


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("plugin", ["bf16-mixed", SIX_BYTES | dict(state_bits=32)], ids=["mixed", "half"])
def test_without_a_moving_scale_the_host_waits_only_for_the_batch_before_last(host, device, plugin, name):
    """And in the first step once for all the state that is made then, and once for all masters that are dropped."""
    fit = functools.partial(waits_by_batch, host, plugin, net=normed_mlp, optimizer=OPTIMIZERS[name])
    fit(count=1)  # the self-check reads its results
    found = fit(trainer=dict(gradient_clip_val=0.1))
    assert len(found[0]) <= 1 + (plugin != "bf16-mixed") and found[1:] == [[], *4 * [["an event"]]], found


@pytest.mark.parametrize(
    ("plugin", "module", "each"),
    [
        ("bf16-true", {}, 1),
        (SIX_BYTES, dict(net=wide_mlp), 1),
        ("16-mixed", {}, 1),
        ("16-true", {}, 1),
        ("bf16-true", dict(manual=True, training_step=manually), 1),
        (dict(precision="16-mixed", loss_scale=64.0), dict(manual=True, training_step=manually), 1),
        ("16-mixed", dict(manual=True, training_step=manually), 4),
        (dict(precision="bf16-mixed", skip_spikes=6), {}, 1),
    ],
)
def test_waits_in_a_batch(host, plugin, module, each):
    found = waits_by_batch(host, plugin, optimizer=adamw, **module)
    assert [len(waits) for waits in found[2:]] == [each] * 4, found


@pytest.mark.parametrize(("half", "each"), [(torch.float16, 2), (torch.bfloat16, 2)])
def test_waits_in_a_batch_of_amp(half, each):
    model, counts = made(), []
    model, optimizer = initialize("O2", model, adamw(model.parameters()), half_dtype=half)
    for _, x, y in data(6):
        with counting.waits() as waits:
            optimizer.zero_grad()
            backward("O2", mse(model(x), y), optimizer)
            optimizer.step()
        counts.append(waits)
    assert list(map(len, counts[2:])) == [each] * 4, counts


@pytest.mark.parametrize(
    "make", [adamw, optim.FusedAdamW, optim.FusedNovoGrad, lambda p: optim.LARC(optim.FusedAdam(p))]
)
def test_after_a_fit_all_state_is_on_the_host(host, make):
    optimizer = host.fit("bf16-true", host.module(optimizer=make), batches(2)).trainer.optimizers[0]
    assert {value.device.type for own in optimizer.state.values() for value in dict.values(own)} == {"cpu"}


def stepped_once(make, count, dtypes=(torch.float32,)):
    params = [torch.ones(10, dtype=dtypes[index % len(dtypes)], device="cuda") for index in range(count)]
    for p in params:
        p.grad = torch.ones_like(p)
    (optimizer := make(params)).step()
    assert choice.backend_for(params[0].device).name == "native-cuda"
    return optimizer


@pytest.mark.parametrize("count", [37, 38, 600])
@pytest.mark.parametrize("dtypes", [[torch.float32], [torch.float32, torch.float16, torch.bfloat16]], ids=len)
def test_launches_do_not_grow_with_the_tensors(count, dtypes):
    optimizer, table = stepped_once(optim.FusedAdamW, count, dtypes), count < 38
    with counting.launches() as spy:
        optimizer.step()
    assert spy.call_count == table + len(dtypes) + 1


@pytest.mark.parametrize(("count", "parcels"), [(37, 1), (38, 2), (380, 10)])
def test_a_capture_takes_a_launch_for_every_38_tensors(count, parcels):
    """The group's settings take the room of one."""
    optimizer = stepped_once(optim.FusedAdamW, count)
    with counting.launches() as spy, torch.cuda.graph(torch.cuda.CUDAGraph()):
        optimizer.step()
    assert spy.call_count == parcels + 2


@pytest.mark.parametrize(("precision", "formats"), [("16-mixed", 1), ("bf16-true", 2)])
def test_launches_of_a_step_in_a_trainer(host, precision, formats):
    """Float32 norm layers beside half weights make two formats."""

    def net():
        return nn.Sequential(*(Wide(8, 8) for _ in range(20)), nn.LayerNorm(8), nn.Linear(8, 4))

    with counting.launches() as spy:
        module = host.module(net, adamw, on_train_batch_start=lambda self, *_: self.seen.append(spy.call_count))
        host.fit(precision, module, 4, gradient_clip_val=0.1)
    assert module.seen[3] - module.seen[2] == (formats + 2) + (formats + 1)
