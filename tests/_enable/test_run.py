"""`precision-plugin run`, as a shell starts it."""

import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

from support.harness import assert_same_update
from support.launching import WORKERS, launch_command

import pytest
import torch

from precision_plugin._enable.arguments import from_command_line

pytestmark = pytest.mark.cpu
RUN = [sys.executable, "-m", "precision_plugin", "run"]
NO_TRAINER = "built no Trainer"


def run(*arguments, **options):
    return subprocess.run([*RUN, *arguments], capture_output=True, text=True, timeout=300, **options)


@pytest.mark.parametrize(
    ("settings", "wanted"),
    [
        (["stochastic-rounding", "diagnose=No"], dict(stochastic_rounding=True, diagnose=False)),
        (["init_scale=2**10", "min_scale=2^-3"], dict(init_scale=1024, min_scale=0.125)),
        (["max_consecutive_skips=None", "keep_float32=null"], dict(max_consecutive_skips=None, keep_float32=None)),
        (["loss_scale='adaptive'"], dict(loss_scale="adaptive")),
        (["keep_float32=head, blocks.*", "keep_float32=1.10"], dict(keep_float32=["head", "blocks.*", "1.10"])),
        (["keep_float32=[\"a\", 'b']", "keep_float32=[c,d.[01]]"], dict(keep_float32=["a", "b", "c", "d.[01]"])),
        (["half_operators=sigmoid", "keep_float32=[]"], dict(half_operators=["sigmoid"], keep_float32=[])),
    ],
)
def test_settings_are_read_as_people_type_them(settings, wanted):
    assert from_command_line("bf16-true", settings) == ("bf16-true", wanted)
    assert from_command_line(None, ["precision=bf16-true", *settings]) == ("bf16-true", wanted)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("state_bits", "state_bits=VALUE"),
        ("diagnose=", "no value"),
        ("state_bits=4", "8 or 32"),
        ("init_scale=__import__('os').getpid()", "no valid scale"),
        ("half_operators=sigmod", "sigmoid"),
        ("precision=16", "twice"),
    ],
)
def test_a_bad_setting_gets_its_fix(setting, message):
    with pytest.raises(ValueError, match=message):
        from_command_line("bf16", [setting])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--set", "state_bit=8", "--", "touch", "started"], "probably mean state_bits"),
        (["--set", "state_bits=8", "diagnose=no", "--", "touch", "started"], "--set of its own"),
        (["--", "train.py"], "needs `python`"),
        (["--precision", "16"], "Name the command"),
    ],
)
def test_a_mistake_is_refused_before_the_program_starts(arguments, message):
    result = run(*arguments)
    assert result.returncode == 1 and message in result.stderr and "Traceback" not in result.stderr
    assert not Path("started").exists()


def test_a_program_that_never_trains_runs_as_it_would_without_us(tmp_path):
    Path("own").mkdir(), Path("tmp").mkdir()
    Path("own/sitecustomize.py").write_text("OWN = 'mine'")
    program = (
        "import json, os, sys, sitecustomize\n"
        "theirs = {n: v for n, v in os.environ.items() if n != 'PYTHONPATH' and 'PRECISION_PLUGIN_RUN' not in n}\n"
        "print(json.dumps([sys.argv, input(), sitecustomize.OWN, sys.path, theirs, 'torch' in sys.modules]))\n"
        "sys.exit(7)"
    )
    command = [sys.executable, "-c", program, "--set", "a b", "--", "$HOME; *"]
    options = dict(input="typed\n", env=os.environ | dict(PYTHONPATH="own", TMPDIR=str(tmp_path / "tmp")))
    ours, plain = run("--", *command, **options), subprocess.run(command, capture_output=True, text=True, **options)
    assert json.loads(ours.stdout) == json.loads(plain.stdout)
    assert ours.returncode == 7 and ours.stderr.count(NO_TRAINER) == 1 and os.listdir("tmp") == []


def test_a_command_that_the_plugin_cannot_reach_is_reported_too():
    result = run("--", sys.executable, "-I", "-c", "print('done')")
    assert (result.returncode, result.stdout, result.stderr.count(NO_TRAINER)) == (0, "done\n", 1)


@pytest.mark.slow
@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_the_program_gets_each_signal_once(send):
    program = (
        "import signal\n"
        "signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT]); print(flush=True)\n"
        "signal.sigwait([signal.SIGINT]); print(signal.sigtimedwait([signal.SIGINT], 0.5), flush=True); input()"
    )
    pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, start_new_session=True)
    with subprocess.Popen([*RUN, sys.executable, "-c", program], **pipes) as process:
        process.stdout.readline()
        send(process.pid, signal.SIGINT)
        assert process.stdout.readline() == "None\n"
        send(process.pid, signal.SIGTERM)
        assert process.wait(60) == -signal.SIGTERM


def two_ranks(launcher):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    if launcher == "torchrun":
        return f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}".split()
    if launcher == "accelerate":  # it starts several ranks only under --multi_gpu, which the program then overrides
        address = f"--main_process_ip 127.0.0.1 --main_process_port {port}"
        return f"-m accelerate.commands.launch --multi_gpu --num_processes 2 --mixed_precision bf16 {address}".split()
    return []


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["ddp", "ddp_spawn", "torchrun", "accelerate"])
def test_it_reaches_each_rank(host, launcher, tmp_path):
    program = ["accelerate" if launcher == "accelerate" else "lightning", launcher.replace("torchrun", "ddp")]
    command = [sys.executable, *two_ranks(launcher), WORKERS / "unedited.py", *program]
    status, log = launch_command([*RUN, "--precision", "bf16-true", "--set", "state_bits=8", "--", *command], tmp_path)
    assert status == 0 and log.count("runs this program's") == 1 and NO_TRAINER not in log, log
    oracle = host.fit(None)
    for rank in range(2):
        weights, stored = torch.load(f"{rank}.pt")
        assert stored is torch.bfloat16
        assert_same_update(weights, oracle.weights, oracle.start, 0.05)
