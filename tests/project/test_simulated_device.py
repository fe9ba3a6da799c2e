"""The simulated device notices what it is meant to, and it provokes the failures that a sound GPU never has."""

import ctypes
import threading

from support import simulated_cuda
from support.launching import launch

import pytest
import torch
from torch.nn import Parameter

from precision_plugin._kernels import choice
from precision_plugin.optim import FusedAdamW, FusedSGD

pytestmark = pytest.mark.simulated


def test_it_has_a_gpus_rules():
    x, threads = torch.ones(2, 2, device="cuda", requires_grad=True), []
    x.register_hook(lambda grad: threads.append(threading.get_ident()))
    with torch.autocast("cuda", torch.float16):
        product = x @ x
        assert (product.dtype, product.sum().dtype, product.softmax(0).dtype) == (torch.float16, *[torch.float32] * 2)
    product.sum().backward()
    assert threads not in ([], [threading.get_ident()]) and x.grad.tolist() == [[4, 4], [4, 4]]
    assert torch.empty(3, device="cuda").isnan().all()
    with pytest.raises(RuntimeError, match="same device"):
        x + torch.ones(2)


def test_it_draws_from_a_generator_of_its_own():
    before = torch.get_rng_state()
    with torch.random.fork_rng():
        first = torch.dropout(torch.rand(9, device="cuda"), 0.5, True)
        assert torch.equal(torch.get_rng_state(), before)
    assert torch.equal(first, torch.dropout(torch.rand(9, device="cuda"), 0.5, True))


@pytest.mark.parametrize("waits", [False, True])
def test_it_notices_a_stream_that_does_not_wait(races, waits):
    x, side = torch.ones(2, device="cuda"), torch.cuda.Stream()
    if waits:
        side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        x.neg()
    assert races.value == (not waits)
    races.value = 0


def test_a_copy_to_the_host_arrives_when_the_host_has_waited():
    copy = torch.ones(2, device="cuda").to("cpu", non_blocking=True)
    event = torch.cuda.current_stream().record_event()
    assert copy.isnan().all() and not event.query()
    event.synchronize()
    assert copy.tolist() == [1, 1] and event.query()


@pytest.mark.parametrize(("shift", "fault"), [(16, "outside the device's allocations"), (2, "misaligned")])
def test_a_kernel_that_strays_fails(capfd, shift, fault):
    grad = torch.ones(4, device="cuda")
    backend = choice.backend_for(grad.device)
    table = backend._viewer.plan_grads([grad])
    block, sums = backend.upload(table), torch.empty(3, dtype=torch.float64, device="cuda")
    with pytest.raises(RuntimeError, match="CUDA_ERROR_LAUNCH_FAILED"):
        backend.run(table.pass_one(block.data_ptr(), sums.data_ptr() + shift, False, 1.0, 0))
    assert fault in capfd.readouterr().err


@pytest.mark.parametrize(
    ("owner", "name", "value", "cause"),
    [
        (torch.cuda.get_device_properties, "major", 6, "this GPU is sm_6"),
        (lambda: torch.version, "cuda", "11.8", r"NVRTC 1\d\.\d+ is newer than torch's CUDA 11.8"),
        (lambda: simulated_cuda.variable("refuses_images"), "value", 1, "failed with CUDA_ERROR_INVALID_IMAGE"),
    ],
)
def test_a_failure_warns_once_with_its_cause_and_falls_back(monkeypatch, new_back_end, owner, name, value, cause):
    def stepped(make):
        p = Parameter(torch.arange(40.0, device="cuda"))
        p.grad = p.detach().cos()
        make([p]).step()
        return p

    monkeypatch.setattr(owner(), name, value)
    with pytest.warns(UserWarning, match=cause) as caught:
        found, _ = stepped(FusedAdamW), stepped(FusedSGD)
    assert len(caught) == 1 and choice.backend_for(found.device).name == "torch"
    torch.testing.assert_close(found, stepped(torch.optim.AdamW))
    context = ctypes.c_void_p()
    assert simulated_cuda.driver().cuCtxGetCurrent(ctypes.byref(context)) == 0 and context.value is None


def test_half_weights_race_with_nothing_when_ddp_is_built_on_another_stream(tmp_path):
    code, log = launch("ddp_streams.py", tmp_path, device={})
    assert code == 0, log


@pytest.mark.parametrize("mask", [None, "causal", "boolean"])
def test_attention_saves_no_matrix_of_scores(mask):
    inputs, saved = [torch.randn(2, 2, 256, 8, requires_grad=True) for _ in range(3)], []

    def gradients(device):
        allowed = torch.arange(256, device=device)[None] < 200 if mask == "boolean" else None
        parts = [part.to(device) for part in inputs]
        with torch.autograd.graph.saved_tensors_hooks(
            lambda one: saved.append(one.numel()) or one.detach(), lambda one: one
        ):
            result = torch.nn.functional.scaled_dot_product_attention(*parts, allowed, is_causal=mask == "causal")
        return torch.autograd.grad(result.square().sum(), inputs)

    found = gradients("cuda")
    assert max(saved) == inputs[0].numel()
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        torch.testing.assert_close(found, gradients("cpu"), atol=1e-4, rtol=1e-4)
