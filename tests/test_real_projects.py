"""Programs of public projects whose tensors are subclasses, against float32."""

import warnings

from support.harness import HALF_PRECISIONS, QUIET, Host, needs_torchscript, stored_dtypes, tolerance, weights

import pytest
import torch

pytestmark = [
    pytest.mark.slow,
    pytest.mark.cpu,
    needs_torchscript,  # both projects use it as they are imported
    pytest.mark.xdist_group("real projects"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning"),  # by their imports
]
each_precision = pytest.mark.parametrize("precision", HALF_PRECISIONS)


def update_since(start, module, prefix=""):
    now = weights(module)
    return torch.cat([(now[name].float() - start[name]).flatten() for name in start if name.startswith(prefix)])


def relative_error(found, expected):
    return float((found - expected).norm() / expected.norm())


def assert_ran_in(precision, product, weight):
    """The middle of the model computed in 16 bits, and under a true precision its weight was stored in them."""
    half = torch.bfloat16 if precision.startswith("bf16") else torch.float16
    assert (product, weight) == (half, half if precision.endswith("true") else torch.float32)


def watch(layer):
    """Return a list that gets the dtypes of this layer's result and of its stored weight, at each call."""
    seen = []
    layer.register_forward_hook(lambda layer, _, result: seen.append((result.dtype, stored_dtypes(layer)["weight"])))
    return seen


def fit_swin_unetr(host, plugin, use_checkpoint=False, has_metadata=True):
    """Return the update of the whole model, that of its transformer, and what `watch` saw."""
    monai = pytest.importorskip("monai")
    pytest.importorskip("einops")

    def net():
        sizes = dict(spatial_dims=2, feature_size=12, depths=(2, 1, 1, 1), window_size=4)
        return monai.networks.nets.SwinUNETR(1, 2, **sizes, use_checkpoint=use_checkpoint)

    def loss(self, batch):
        logits = self(batch["image"])
        assert not has_metadata or logits.meta["patient"] == ["first", "second"]
        return monai.losses.DiceCELoss(to_onehot_y=True, softmax=True)(logits, batch["label"])

    def scan(patient):
        image = torch.randn(1, 64, 64)
        image = monai.data.MetaTensor(image, meta=dict(patient=patient)) if has_metadata else image
        return dict(image=image, label=(image > 0).float())

    module = host.module(net, lambda params: torch.optim.SGD(params, 0.05), loss=loss)
    seen = watch(module.net.swinViT.layers1[0].blocks[0].attn.qkv)
    start = host.fit(plugin, module, [monai.data.list_data_collate([scan("first"), scan("second")])] * 2).start
    return update_since(start, module), update_since(start, module, "net.swinViT."), seen


@each_precision
@pytest.mark.parametrize("use_checkpoint", [True, False], ids=["checkpointed", "plain"])
def test_monais_swin_unetr_on_meta_tensors(host, precision, use_checkpoint):
    """The decoder's leaky ReLUs make the transformer's update noisy in any 16 bits.

    So its error is held to that of the same precision on plain tensors, without checkpoints.
    """
    exact, exact_transformer, _ = fit_swin_unetr(host, None, use_checkpoint)
    _, plain_transformer, _ = fit_swin_unetr(host, precision, has_metadata=False)
    update, transformer, seen = fit_swin_unetr(host, precision, use_checkpoint)
    assert relative_error(update, exact) < 2 * tolerance(precision)
    assert relative_error(transformer, exact_transformer) < 1.5 * relative_error(plain_transformer, exact_transformer)
    assert_ran_in(precision, *seen[0])


def fit_poisson_solver(plugin):
    with warnings.catch_warnings():  # Its import would turn the suite's errors back into warnings.
        pina = pytest.importorskip("pina")
    from pina.domain import CartesianDomain
    from pina.equation import Equation
    from pina.model import FeedForward
    from pina.operator import laplacian
    from pina.optim import TorchOptimizer
    from pina.problem import SpatialProblem
    from pina.solver import PhysicsInformedSingleModelSolver

    def residual(points, values):
        force = (torch.pi * points.extract("x")).sin() * (torch.pi * points.extract("y")).sin()
        return laplacian(values, points, components=["u"], d=["x", "y"]) - force

    problem = type("Poisson", (SpatialProblem,), dict(
        output_variables=["u"],
        spatial_domain=CartesianDomain(dict(x=[0, 1], y=[0, 1])),
        domains=dict(inside=CartesianDomain(dict(x=[0, 1], y=[0, 1])), edge=CartesianDomain(dict(x=[0, 1], y=0.0))),
        conditions=dict(
            inside=pina.Condition(domain="inside", equation=Equation(residual)),
            edge=pina.Condition(domain="edge", equation=Equation(lambda points, values: values.extract("u"))),
        ),
    ))()  # fmt: skip
    torch.manual_seed(0)
    problem.discretise_domain(8, "grid")
    model = FeedForward(2, 1, inner_size=32, n_layers=3)
    solver = PhysicsInformedSingleModelSolver(problem, model, TorchOptimizer(torch.optim.SGD, lr=0.05))
    start, seen = weights(solver), watch(model.model[2])
    plugins = [] if plugin is None else [Host("lightning.pytorch").plugin(plugin)]
    pina.Trainer(solver, shuffle=False, plugins=plugins, max_epochs=4, accelerator="cpu", **QUIET).train()
    return update_since(start, solver), seen


@each_precision
@pytest.mark.filterwarnings("ignore:You defined a `validation_step`")
def test_a_physics_informed_solver_of_pina(precision):
    """Its tensors carry labels, and its loss holds second derivatives of the model."""
    expected, _ = fit_poisson_solver(None)
    found, seen = fit_poisson_solver(precision)
    assert relative_error(found, expected) < tolerance(precision)
    assert_ran_in(precision, *seen[0])
