"""A model with half weights is traced or exported during its run. The oracle is the float32 model after the run."""

import io

from support.harness import mlp, needs_torchscript

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

pytestmark = [pytest.mark.cpu, pytest.mark.filterwarnings("ignore")]
each_precision = pytest.mark.parametrize("precision", ["16-true", "bf16-true"])
INPUT = torch.randn(16, 8, generator=torch.Generator().manual_seed(2))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.token, self.body = nn.Parameter(torch.randn(2, 16)), mlp()

    def forward(self, x):
        hidden = self.body[0](x).to(self.token.dtype) + self.token[1:].expand(x.shape[0], -1)
        return self.body[4](self.body[2](hidden) @ self.body[2].weight.T)


def reloaded(library, program):
    library.save(program, file := io.BytesIO())
    file.seek(0)
    return library.load(file)


def exported(net, **options):
    program = torch.export.export(net, (INPUT,), **options)
    values = [node.meta["val"] for node in program.graph.nodes if node.op == "placeholder"]
    assert {value.dtype for value in values} == {torch.float32}
    return reloaded(torch.export, program).module()


def in_onnx(net, **options):
    pytest.importorskip("onnxscript")
    from onnx.reference import ReferenceEvaluator

    torch.onnx.export(net, (INPUT,), "net.onnx", input_names=["x"], verbose=False, **options)
    evaluator = ReferenceEvaluator("net.onnx")
    return lambda x: torch.from_numpy(evaluator.run(None, {"x": x.numpy()})[0])


TRACERS = [
    pytest.param(lambda net: reloaded(torch.jit, torch.jit.trace(net, INPUT)), id="jit", marks=needs_torchscript),
    pytest.param(lambda net: make_fx(net)(INPUT), id="make_fx"),
    pytest.param(exported, id="export"),
    pytest.param(lambda net: exported(net, strict=True), id="strict export"),
    pytest.param(in_onnx, id="onnx", marks=pytest.mark.slow),
    pytest.param(lambda net: in_onnx(net, dynamo=False), id="onnx by jit", marks=[pytest.mark.slow, needs_torchscript]),
]


@each_precision
@pytest.mark.parametrize("trace", TRACERS)
def test_the_program_has_all_digits(host, precision, trace):
    run = host.fit(precision, host.module(Net, on_train_end=lambda self: self.seen.append(trace(self.net))), 3)
    torch.testing.assert_close(run.module.seen[0](INPUT), run.module.net(INPUT), rtol=1e-5, atol=1e-6)


@needs_torchscript
@each_precision
def test_a_trace_trains_and_follows_the_weights(host, precision):
    def on_fit_start(self):
        self.seen.append(torch.jit.trace(self.net, INPUT))

    run, _ = host.compare(precision, net=Net, on_fit_start=on_fit_start, forward=lambda self, x: self.seen[0](x))
    torch.testing.assert_close(run.module.seen[0](INPUT), run.module.net(INPUT), rtol=1e-5, atol=1e-6)


@needs_torchscript
@each_precision
def test_an_optimizer_in_torchscript_is_an_error_whose_fix_works(host, precision):
    update = torch.jit.CompilationUnit("def f(p: Tensor, grad: Tensor):\n    p.add_(grad, alpha=-1e-3)\n").f

    class Scripted(torch.optim.Optimizer):
        def __init__(self, params, passed=lambda p: p):
            super().__init__(params, {})
            self.passed = passed

        def step(self, closure):
            closure()
            with torch.no_grad():
                for p in self.param_groups[0]["params"]:
                    update(self.passed(p), p.grad)

    with pytest.raises(RuntimeError, match=r"Pass it parameter\.data"):
        host.fit(precision, host.module(optimizer=Scripted))
    host.compare(precision, optimizer=lambda params: Scripted(params, lambda p: p.data))
