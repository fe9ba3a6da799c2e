"""What a run replaces of torch, and what happens when torch or another library does not do as we expect."""

import json
import types

from support import ROOT, loops
from support.harness import assert_identical, weights
from support.launching import launch

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from precision_plugin import amp
from precision_plugin._shims import private

pytestmark = pytest.mark.cpu
ENTRY = ["torch.autograd._engine_run_backward"]
ZERO_GRAD = ["Module.zero_grad", "Optimizer.zero_grad"]
HOOKS = ["Function._register_hook", "Tensor.register_hook", "Tensor.retain_grad"]
DYNAMO = ["torch._dynamo.variables.torch_function._get_all_args"]
DYNAMO += ["TorchInGraphFunctionVariable.torch_function_override_enabled"]
DYNAMO += ["torch._dynamo.variables.builder._clone_input"]
REPLACED = {
    "32-true": [],
    "bf16-mixed": ENTRY,
    "bf16-true": ENTRY + ZERO_GRAD + DYNAMO,
    "16-mixed": ENTRY + ZERO_GRAD + HOOKS,
    "16-true": ENTRY + ZERO_GRAD + HOOKS + DYNAMO,
}


def test_each_precision_replaces_only_what_it_needs_and_only_for_the_run(tmp_path):
    code, log = launch("patches.py", tmp_path)
    assert code == 0, log
    found = json.loads(next(line for line in log.splitlines() if line.startswith("{")))
    assert found == {name: dict(during=sorted(own), after=[], grads=["Tensor"]) for name, own in REPLACED.items()}


def test_the_manual_shows_that_list():
    rows = [line for line in (ROOT / "docs/plugin.md").read_text().splitlines() if line.startswith("|")]
    for name in REPLACED["16-true"]:
        (row,) = [row for row in rows if f"`{name}`" in row]
        assert {one for one in REPLACED if f"`{one}`" in row} == {one for one, own in REPLACED.items() if name in own}


@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
def test_another_librarys_wrapper_gets_each_backward_as_torch_makes_it(host, monkeypatch, no_other_run, precision):
    def wrapper(*args, **kwargs):
        calls.append((len(args), kwargs))
        return own(*args, **kwargs)

    calls, own = [], torch.autograd._engine_run_backward
    monkeypatch.setattr(torch.autograd, "_engine_run_backward", wrapper)
    found = []
    for plugin in (None, precision):
        host.fit(plugin, host.module(on_train_start=lambda _: calls.clear()), 3)
        found.append(list(calls))
    assert found[0] == found[1] and len(found[0]) == 3 and torch.autograd._engine_run_backward is wrapper


def test_a_wrapper_that_is_put_around_ours_during_a_run_stays(host, monkeypatch, no_other_run):
    def wrap(self):
        ours = torch.Tensor.register_hook
        torch.Tensor.register_hook = lambda *args: self.seen.append(1) or ours(*args)

    monkeypatch.setattr(torch.Tensor, "register_hook", torch.Tensor.register_hook)
    first = host.fit("16-mixed", host.module(on_train_start=wrap), 1)
    first.module.seen.clear()
    host.compare("16-mixed", skipped=[1])
    assert first.module.seen


def _renamed_entry(monkeypatch):
    def renamed(code):
        names = tuple("_run_engine" if name == "_engine_run_backward" else name for name in code.co_names)
        constants = tuple(renamed(one) if isinstance(one, types.CodeType) else one for one in code.co_consts)
        return code.replace(co_names=names, co_consts=constants)

    monkeypatch.setattr(torch.autograd, "_run_engine", torch.autograd._engine_run_backward, raising=False)
    for function in (torch.autograd.grad, torch.autograd.backward):
        monkeypatch.setattr(function, "__code__", renamed(function.__code__))


def _missing_entry(monkeypatch):
    _renamed_entry(monkeypatch)
    monkeypatch.delattr(torch.autograd, "_engine_run_backward")


def _nodes_without_a_class(monkeypatch):
    def apply(self, *grads):
        return vars(type(self))["_forward_cls"].backward(self, *grads)

    def unless_hidden(self, name):
        return types.MethodType(apply, self) if name == "apply" else object.__getattribute__(self, name)

    monkeypatch.setattr(torch.autograd.function.BackwardCFunction, "__getattribute__", unless_hidden, raising=False)


def _hooks_that_bypass_their_table(monkeypatch):
    def register_hook(tensor, hook):
        own(tensor, lambda grad: hook(grad))
        return own(tensor, lambda grad: None)

    own = torch.Tensor.register_hook
    monkeypatch.setattr(torch.Tensor, "register_hook", register_hook)


def _guards_that_ignore_autocast(monkeypatch):
    always_holds = lambda: types.SimpleNamespace(check=lambda: True)  # noqa: E731
    monkeypatch.setattr(torch._C._dynamo.guards, "GlobalStateGuard", always_holds)


def _compiler_that_hides_its_inputs(monkeypatch):
    monkeypatch.setattr(torch._guards.TracingContext, "__init__", lambda *_: None)


EVERY_RUN = [_renamed_entry, _missing_entry, _nodes_without_a_class, _guards_that_ignore_autocast]
EVERY_RUN += [_compiler_that_hides_its_inputs]


@pytest.mark.parametrize("fault", [*EVERY_RUN, _hooks_that_bypass_their_table])
def test_float16_is_refused_before_anything_changes(host, monkeypatch, no_other_run, fault):
    before, entry = weights(module := host.module()), torch.autograd._engine_run_backward
    with monkeypatch.context() as planted:
        fault(planted)
        with pytest.raises(RuntimeError, match=r'cannot ensure that .* Use "bf16-mixed"'):
            host.fit("16-true", module)
        with pytest.raises(RuntimeError, match="bf16-mixed"):
            amp.initialize(loops.made(), opt_level="O1")
    assert_identical(weights(module), before)
    assert {type(p) for p in module.parameters()} == {torch.nn.Parameter}
    assert torch.autograd._engine_run_backward is entry


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true"])
@pytest.mark.parametrize("fault", EVERY_RUN)
def test_bfloat16_goes_on_with_a_warning(host, monkeypatch, no_other_run, fault, precision):
    fault(monkeypatch)
    with pytest.warns(RuntimeWarning, match="cannot ensure that .* goes on without"):
        run, _ = host.compare(precision, skipped=[2])
    assert run.plugin.skipped_steps == 1


def test_half_weights_warn_of_a_compiler_that_dispatches_in_another_way(host, monkeypatch, no_other_run):
    monkeypatch.setattr(torch._dynamo.variables.torch_function, "can_dispatch_torch_function", lambda *_: False)
    with pytest.warns(RuntimeWarning, match="cannot ensure that compiled code keeps all digits"):
        host.compare("bf16-true")


def test_a_global_hook_of_the_users_sees_only_the_users_steps(host, no_other_run):
    seen = []
    with register_optimizer_step_post_hook(lambda optimizer, *_: seen.append(optimizer)):
        run = host.fit("16-mixed", data=3)
    assert seen == run.trainer.optimizers * 3


def test_a_private_name_that_is_gone_is_named_with_the_versions_that_work():
    with pytest.raises(ImportError, match=r"needs torch\._C\._no_such_name.*torch 2\.11"):
        private("torch._C:_no_such_name")
