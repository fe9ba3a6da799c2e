"""Which of a model's modules run in float32, and which of its weights are not rounded."""

import fnmatch
import math
import sys
from collections import Counter
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from precision_plugin._kernels import layouts
from precision_plugin._policy import Policy
from precision_plugin._shims.modules import own_parameters
from precision_plugin._shims.tensors import as_stored, has_storage, other_views
from precision_plugin._store import materialized_value

# Autocast does not reconcile these layers' dtypes on every device, so they keep float32 and cast their inputs.
UNCAST = (nn.Bilinear, nn.EmbeddingBag, nn.RMSNorm)
THIN = 8  # inputs or outputs of a layer
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


def is_norm(module: nn.Module) -> bool:
    return any("Norm" in kind.__name__ for kind in type(module).__mro__)


def _sensitive(module: nn.Module) -> bool:
    """Normalisation, weights that are reparametrised, and modules that own only gains and offsets."""
    return (
        isinstance(module, UNCAST)
        or is_norm(module)
        or isinstance(module, nn.utils.parametrize.ParametrizationList)
        or any(name.endswith(("_orig", "weight_g")) for name, _ in module.named_parameters(recurse=False))
        or all(is_lazy(p) or p.ndim < 2 for p in own_parameters(module))
    )


def _thin_sides(module: nn.Module) -> tuple[int | None, int | None]:
    """Its counts of inputs and of outputs, where they are few."""
    if isinstance(module, nn.Linear):
        sides = module.in_features, module.out_features
    elif isinstance(module, _CONVOLUTIONS) and module.groups == 1:
        sides = module.in_channels * math.prod(module.kernel_size), module.out_channels
    else:
        return None, None
    inputs, outputs = (side if 0 < side <= THIN else None for side in sides)
    return inputs, outputs


def _thin_edges(named: list[tuple[str, nn.Module]]) -> set[nn.Module]:
    """Layers that take coordinates or give a forecast, where 16 bits save nothing and lose most.

    The two halves of a low-rank product are thin too, but no edge: the first has no bias, and the second is close by.
    """
    thin = [(name, module, *_thin_sides(module)) for name, module in named if any(_thin_sides(module))]
    edges = {module for _, module, *_ in thin}
    for place, (name, first, inputs, rank) in enumerate(thin):
        family = name.split(".")[:-2]
        for other, second, width, outputs in thin[place + 1 : place + 9]:
            is_pair = rank and width == rank and first.bias is None and not (inputs or outputs)
            if is_pair and other.split(".")[: len(family)] == family:
                edges -= {first, second}
    return edges


def _is_image_head(module: nn.Module) -> bool:
    """A float32 copy of its input, the largest activation of a decoder, would be saved for backward."""
    window = getattr(module, "kernel_size", ())
    return len(window) > 1 and math.prod(window) > 1 and _thin_sides(module)[0] is None


def _is_metric(module: nn.Module) -> bool:
    return isinstance(module, getattr(sys.modules.get("torchmetrics"), "Metric", ()))


def _matches(pattern: str, name: str, module: nn.Module) -> bool:
    return fnmatch.fnmatchcase(name, pattern) or pattern == type(module).__name__


def check_names(root: nn.Module, policy: Policy) -> None:
    named = list(root.named_modules(remove_duplicate=False))
    for pattern in policy.keep_float32:
        if not any(c in pattern for c in "*?[") and not any(_matches(pattern, *pair) for pair in named):
            raise ValueError(
                f"keep_float32 names {pattern!r}, but the model has no module of that name or class. Its names "
                f"begin with {[name for name, _ in named[1:9]]}. For a module added later, use a pattern with *."
            )


def _listed(modules: list[nn.Module], attribute: str) -> Iterator[nn.Module | Tensor]:
    """What Hugging Face models name in that attribute, by the ends of dotted names."""
    for model in modules:
        if ends := getattr(model, attribute, None):
            for name, part in (*model.named_modules(), *model.named_parameters()):
                if any(fnmatch.fnmatchcase(f".{name}", f"*.{end}") for end in ends):
                    yield part


def _overlapping(params: list[Tensor], policy: Policy) -> set[int]:
    """Those that overlap each other, or a flat buffer of the user's. Rounding would give each memory of its own."""
    with as_stored():
        memory = [p if (value := materialized_value(p)) is None else value for p in params]
        plain = [p for p in params if policy.half_weights and type(p) in layouts.PLAIN and has_storage(p)]
        users = Counter(p.untyped_storage().data_ptr() for p in plain)
        memory += other_views([p for p in plain if users[p.untyped_storage().data_ptr()] > 1])
        return {id(params[index]) for index in layouts.overlapping(memory) if index < len(params)}


class Exemptions:
    def __init__(self, root: nn.Module, policy: Policy) -> None:
        named, modules = list(root.named_modules(remove_duplicate=False)), list(root.modules())
        listed = list(_listed(modules, "_keep_in_fp32_modules"))  # for their range, which bfloat16 has too
        strict = list(_listed(modules, "_keep_in_fp32_modules_strict"))
        asked = [module for name, module in named if any(_matches(p, name, module) for p in policy.keep_float32)]
        asked += [*strict, *(listed if policy.compute_dtype is torch.float16 else [])]
        self.kept = {module for module in asked if isinstance(module, nn.Module)}  # they run in float32
        self.scripted = {module for module in modules if isinstance(module, torch.jit.ScriptModule)}  # take no hooks
        self.metrics = set(filter(_is_metric, modules))  # their `update` runs in float32
        self.inside = {inner for module in self.kept | self.scripted | self.metrics for inner in module.modules()}

        edges = (_thin_edges(named) if policy.float32_norms else set()) - self.inside
        self.image_heads = set(filter(_is_image_head, edges))  # only their outputs are float32
        self.thin = edges - self.image_heads  # they run in float32, unless their weights came in 16 bits

        def ids(owners: set[nn.Module]) -> set[int]:
            return {id(p) for module in owners for p in own_parameters(module)}  # a tied weight is kept for all

        guarded = modules if policy.float32_norms else []
        self.needs_float32 = ids(self.inside | set(filter(is_norm, guarded)))  # even if frozen and loaded in 16 bits
        self.unrounded = self.needs_float32 | ids(set(filter(_sensitive, guarded)))
        self.unrounded |= {id(p) for module in guarded for p in own_parameters(module) if not is_lazy(p) and not p.ndim}
        for part in [*listed, *strict, *(() if policy.shows_half else self.thin)]:
            self.unrounded |= set(map(id, part.parameters() if isinstance(part, nn.Module) else [part]))
        self.shared = _overlapping(list(root.parameters()), policy)
        self._dtype = policy.compute_dtype if policy.half_weights else torch.float32

    def dtype_of(self, p: Tensor) -> torch.dtype:
        """In which a weight that trains is stored."""
        return torch.float32 if id(p) in self.unrounded or id(p) in self.shared else self._dtype
