"""Two gloo ranks on loopback. The scenarios are in workers/ranks.py."""

import re

from support.harness import Host, adamw, batches, wide_mlp
from support.launching import WORKERS, launch
from support.storage import BOTH

import pytest

SCENARIOS = re.findall(r"\w+", re.search(r"SCENARIOS = \[(.*?)\]", (WORKERS / "ranks.py").read_text(), re.S)[1])
pytestmark = [pytest.mark.cpu, pytest.mark.slow, pytest.mark.xdist_group("ranks")]


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    folder, host = tmp_path_factory.mktemp("ranks"), Host()
    host.fit("16-true", host.module(optimizer=adamw, overflows=[1]), 3).trainer.save_checkpoint(folder / "one.ckpt")
    host.fit(BOTH, host.module(wide_mlp, adamw), 3).trainer.save_checkpoint(folder / "one-small.ckpt")
    code, log = launch("sharded_alone.py", folder, "write")
    assert code == 0, log
    return folder, launch("ranks.py", folder)[1]


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_on_two_ranks(two_ranks, scenario):
    folder, log = two_ranks
    assert (folder / f"{scenario}.passed").exists(), log


@pytest.mark.parametrize("name", ["ddp", "zero", "fsdp"])
@pytest.mark.parametrize("precision", ["16-mixed", "bf16-true"])
def test_a_checkpoint_of_two_ranks_resumes_on_one(host, two_ranks, name, precision):
    path = two_ranks[0] / f"{name}.ckpt"
    run = host.fit(dict(precision=precision, loss_scale="dynamic"), host.module(optimizer=adamw), 3, path, max_epochs=2)
    run.assert_like(host.fit(None, host.module(optimizer=adamw), batches(3, [1]) + batches(3)), 0.05)
    assert (run.plugin.get_scale(), run.plugin.skipped_steps) == (512, 1)


@pytest.mark.parametrize("name", ["ddp", "zero", "fsdp"])
@pytest.mark.parametrize("plugin", [BOTH, None], ids=["in 6 bytes", "no plugin"])
def test_a_checkpoint_of_two_ranks_in_6_bytes_resumes_on_one(host, two_ranks, name, plugin):
    run = host.fit(plugin, host.module(wide_mlp, adamw), 3, two_ranks[0] / f"{name}-small.ckpt", max_epochs=2)
    run.assert_like(host.fit(None, host.module(wide_mlp, adamw), 3, max_epochs=2), 0.2)


def test_a_sharded_checkpoint_of_two_ranks_resumes_on_one(two_ranks):
    code, log = launch("sharded_alone.py", two_ranks[0], "resume")
    assert code == 0, log


def test_spawn(tmp_path):
    code, log = launch("spawned.py", tmp_path)
    assert code == 0, log
