"""The modules of torch's `module_db`, each as if it stood in the middle of a larger model.

Importing `module_db` freezes torch's global flags, so no test imports this file into its own process.
"""

import copy
import functools

from support.harness import HALF_PRECISIONS
from support.sweeps.programs import Case, Program, as_variant, round_weights, rounded, shuffled

import torch
from torch import nn
from torch.testing._internal.common_modules import module_db
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from precision_plugin._half_weights import exemptions

VARIANTS = ["eager", "no_grad", "compiled", "compiled-no_grad"]
PRECISIONS = HALF_PRECISIONS
_INFOS = {info.name.removeprefix("nn."): info for info in module_db}
# torch draws these inputs with either sign, and accepts the NaN that follows.
_POSITIVE = ("KLDivLoss", "LPPool1d", "LPPool2d", "LPPool3d")
# Unless they are told, these look into a mask to see whether it is causal, which no whole graph can do.
_HINTS = dict(Transformer=dict(src_is_causal=False, tgt_is_causal=False), TransformerEncoder=dict(is_causal=False))


def names():
    return sorted(_INFOS)


@functools.lru_cache(1)
def _samples(name):
    info = _INFOS[name]
    torch.manual_seed(0)
    samples = info.module_inputs_func(info, device="cpu", dtype=torch.float32, requires_grad=True, training=True)
    return [sample for sample in samples if sample.forward_input is not None]


def _size(sample):
    leaves = tree_leaves((sample.forward_input.args, sample.forward_input.kwargs))
    return next(one.numel() for one in leaves if torch.is_tensor(one))


def cases(name, options):
    samples = _samples(name)
    # Scalars and empty inputs come last, so that a module's only compiled sample is none of them.
    drawn = sorted(shuffled(range(len(samples)), name, options.seed), key=lambda index: _size(samples[index]) < 2)
    for variant in options.variants:
        count = min(options.samples, options.compiled_samples) if variant.startswith("compiled") else options.samples
        chosen = drawn[:count] if options.sample is None else {options.sample} & set(drawn)
        yield from (Case(name, variant, index) for index in sorted(chosen))


def note(options):
    if options.sample is not None:
        return f"Only sample {options.sample} ran."
    return (
        f"At most {options.samples} samples of each module ran, and {options.compiled_samples} of them compiled "
        f"(seed {options.seed}). --samples and --compiled-samples take more."
    )


class _EarlierLayer(nn.Module):
    """Gives a sample's input as the result of a product, so in 16 bits. Its update is that input's gradient."""

    def __init__(self, value):
        super().__init__()
        self.weight, self.shape = nn.Parameter(rounded(value).reshape(-1, 1)), value.shape

    def forward(self, one):
        return nn.functional.linear(one, self.weight).view(self.shape)


def _build(name, sample):
    torch.manual_seed(0)
    arguments = copy.deepcopy(sample.constructor_input)
    module = _INFOS[name].module_cls(*arguments.args, **arguments.kwargs).float()
    for part in module.modules():  # Each dtype would draw its own mask.
        if isinstance(part, nn.Dropout):
            part.p = 0.0
        elif isinstance(getattr(part, "dropout", None), float):
            part.dropout = 0.0
    return module


def _fix_lazy_weights(module, twin, sample):
    """Have the lazy module take its first weights from the twin, since each dtype would draw other ones."""
    with torch.no_grad():
        twin(*sample.forward_input.args, **sample.forward_input.kwargs)
    round_weights(twin)

    def reset_parameters():
        with torch.no_grad():
            for name, p in module.named_parameters():
                p.copy_(twin.get_parameter(name))

    module.reset_parameters = reset_parameters


def _probed(outputs):
    """Return a loss whose gradient differs from element to element. That of a plain sum vanishes behind a norm."""
    generator = torch.Generator().manual_seed(1)
    floats = [one for one in tree_leaves(outputs) if torch.is_tensor(one) and one.is_floating_point()]
    probes = [rounded(torch.randn(one.shape, generator=generator, dtype=torch.float32)) for one in floats]
    return sum((one.float() * probe).sum() for one, probe in zip(floats, probes, strict=True))


def program(case, options):
    # The samples are so small that most of their layers would count as thin, and would run in float32.
    assert hasattr(exemptions, "THIN"), "the plugin's limit for thin layers has moved"
    exemptions.THIN = 0

    sample = _samples(case.name)[case.sample]
    module = twin = _build(case.name, sample)
    if _INFOS[case.name].is_lazy:
        _fix_lazy_weights(module, twin := _build(case.name, sample), sample)
    else:
        round_weights(module)

    leaves, layout = tree_flatten((sample.forward_input.args, _HINTS.get(case.name, {}) | sample.forward_input.kwargs))
    tensors = {str(place): one for place, one in enumerate(leaves) if torch.is_tensor(one)}
    if case.name in _POSITIVE:
        tensors = {place: one.nan_to_num(0.5).abs() for place, one in tensors.items()}
    floats = [place for place, one in tensors.items() if one.is_floating_point()]
    # The first float is an activation even if the sample asks for no gradient. Targets and masks come as the batch.
    fed = [place for place in floats if tensors[place].requires_grad] or floats[:1]
    inputs = nn.ModuleDict({place: _EarlierLayer(tensors.pop(place)) for place in fed})
    batch = {place: rounded(one) if one.is_floating_point() else one.clone() for place, one in tensors.items()}
    net = nn.ModuleDict(dict(inputs=inputs, module=as_variant(module, case.variant, options.backend)))

    def step(net, batch):
        given = batch | {place: layer(batch["one"]) for place, layer in net.inputs.items()}
        args, kwargs = tree_unflatten([given.get(str(place), one) for place, one in enumerate(leaves)], layout)
        outputs = net.module(*args, **kwargs)
        return _probed(outputs), outputs

    first = dict(zip((name for name, _ in net.module.named_parameters("module")), twin.parameters(), strict=True))
    stage = "no_grad" if case.variant.endswith("no_grad") else "train"
    return Program(net, batch | dict(one=torch.ones(1)), step, stage, module, first)
