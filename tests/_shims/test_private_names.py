"""The private names of torch and Lightning that the package uses. A new release of theirs is checked here first."""

import ast
import inspect
import pkgutil
import re

from support import ROOT

import pytest

from precision_plugin._shims import private

FSDP, TRAINER = "torch.distributed.fsdp._fully_shard", "pytorch_lightning.trainer.connectors"
# By where they are defined. Those that the shims look up with `private` name their own place.
ATTRIBUTES = {
    "torch": "_C _grouped_mm _fused_sgd_ _fused_adam_ _fused_adamw_",
    "torch:Tensor": "_version _backward_hooks _post_accumulate_grad_hooks _is_view _base",
    "torch:UntypedStorage": "_cdata",
    "torch.nn.parameter": "_is_param",
    "torch.autograd": "_engine_run_backward",
    "torch.autograd:Function": "_register_hook _raw_saved_tensors _input_metadata",
    "torch.amp.autocast_mode": "_fwd_used_autocast _dtype",
    "torch._dynamo.variables.tensor:TensorVariable": "_method_register_hook",
    "torch._ops": "_schema",
    "torch._dynamo.device_interface": "_cuda_getCurrentRawStream",
    "torch.nn:Module": "_modules _parameters _buffers _forward_hooks _forward_hooks_always_called "
    "_replicate_for_data_parallel _metadata _apply",
    "torch.optim:Optimizer": "_optimizer_step_pre_hooks _optimizer_step_post_hooks _optimizer_state_dict_post_hooks "
    "_warned_capturable_if_run_uncaptured",
    "torch.distributed.optim:ZeroRedundancyOptimizer": "_sync_params _partition_parameters",
    "torch.distributed.tensor:DTensor": "_local_tensor _spec",
    f"{FSDP}._fully_shard": "_get_fsdp_state _fsdp_param_group",
    f"{FSDP}._fsdp_param_group": "_init_mp_dtypes _module_info _partial_reduce_output",
    f"{FSDP}._fsdp_param": "_unsharded_param",
    f"{TRAINER}.accelerator_connector": "_check_config_and_set_final_flags",
    "pytorch_lightning:Trainer": "_logger_connector",
    "pytorch_lightning:LightningModule": "_current_fx_name",
    "pytorch_lightning.callbacks:WeightAveraging": "_latest_update_step",
    "pytorch_lightning.loops.training_epoch_loop": "_batches_that_stepped",
    "pytorch_lightning.plugins:Precision": "_after_closure",
    "pytorch_lightning.strategies:Strategy": "_precision_plugin",
    "pytorch_lightning.strategies:DDPStrategy": "_ddp_comm_hook _start_method",
    "lightning_fabric.strategies:Strategy": "_precision",
    "lightning_fabric.strategies:ModelParallelStrategy": "_parallelize_fn",
    "lightning_fabric.utilities.optimizer": "_optimizer_to_device",
    "lightning_fabric.wrappers": "_in_fabric_backward",
    "accelerate:Accelerator": "_models _optimizers",
    "transformers:Trainer": "_save_scaler",
}
IN_NEWER_TORCH = {"_fsdp_param_groups"}
PYTHONS = {"_replace", "_asdict", "_fields", "_getframe"}

SOURCE = ROOT / "src/precision_plugin"
NODES = [(path, node) for path in SOURCE.rglob("*.py") for node in ast.walk(ast.parse(path.read_text()))]
LOOKED_UP = sorted(
    {name for path in SOURCE.glob("_shims/*.py") for name in re.findall(r'private\("(.*?)"', path.read_text())}
)


def defined_by_us():
    for path, node in NODES:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield from (
                [node.attr] if path.parent.name != "_shims" or ast.unparse(node.value) in ("self", "check") else []
            )


def foreign(nodes):
    names = {
        getattr(node, "attr", None) or getattr(node, "value", None)
        for node in nodes
        if isinstance(node, ast.Attribute | ast.Constant)
    }
    return (
        {name for name in names if isinstance(name, str) and re.fullmatch(r"_[A-Za-z]\w*", name)}
        - set(defined_by_us())
        - PYTHONS
    )


def test_the_list_is_whole():
    used = foreign(node for path, node in NODES if path.parent.name == "_shims")
    ends_of_names = {name for name in used if name.endswith("_")} | {"_hooks"}
    assert used - ends_of_names - IN_NEWER_TORCH - set(" ".join(ATTRIBUTES.values()).split()) == set()


def test_there_are_none_outside_the_shims():
    outside = [node for path, node in NODES if path.parent.name != "_shims" and path.name != "_released_pickles.py"]
    assert foreign(node for node in outside if isinstance(node, ast.Attribute)) == set()
    modules = [node.module for node in outside if isinstance(node, ast.ImportFrom)]
    assert [name for name in modules if "._" in name and not name.startswith("precision_plugin")] == []


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("place", ATTRIBUTES)
def test_the_attributes_exist(place):
    owner = pkgutil.resolve_name(place)
    missing = [name for name in ATTRIBUTES[place].split() if not hasattr(owner, name)]
    assert [name for name in missing if not re.search(rf"\b{name}\b", inspect.getsource(owner))] == []


@pytest.mark.parametrize("name", LOOKED_UP)
def test_what_is_looked_up_exists(name):
    assert private(name) is not None


def test_one_that_is_gone_is_named_with_the_versions_that_work():
    with pytest.raises(ImportError, match=r"needs torch\._C\._no_such_name.*torch 2\.11"):
        private("torch._C:_no_such_name")
