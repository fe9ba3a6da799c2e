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
THIN = 8  # a layer with at most this many inputs or outputs is called thin
THIN_LAYERS = "thin_layers"  # the name by which `half_operators` lets such layers run in 16 bits
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


def is_norm(module: nn.Module) -> bool:
    return any("Norm" in kind.__name__ for kind in type(module).__mro__)


def _sensitive(module: nn.Module) -> bool:
    """Return whether rounding the module's weights would do more harm than the memory is worth.

    That holds for normalisation layers, reparametrised weights, and modules that own only gains and offsets.
    """
    return (
        isinstance(module, UNCAST)
        or is_norm(module)
        or isinstance(module, nn.utils.parametrize.ParametrizationList)
        or any(name.endswith(("_orig", "weight_g")) for name, _ in module.named_parameters(recurse=False))
        or all(is_lazy(p) or p.ndim < 2 for p in own_parameters(module))
    )


def _thin_sides(module: nn.Module) -> tuple[int | None, int | None]:
    """Return the layer's numbers of inputs and of outputs. Each is None unless it is at most `THIN`."""
    if isinstance(module, nn.Linear):
        sides = module.in_features, module.out_features
    elif isinstance(module, _CONVOLUTIONS) and module.groups == 1:
        sides = module.in_channels * math.prod(module.kernel_size), module.out_channels
    else:
        return None, None
    inputs, outputs = (side if 0 < side <= THIN else None for side in sides)
    return inputs, outputs


def _thin_edges(named: list[tuple[str, nn.Module]]) -> set[nn.Module]:
    """Find the thin layers at a model's edges, such as those that take coordinates or output a forecast.

    In these layers 16 bits save nothing and lose the most. The two factors of a low-rank product, as in LoRA, are thin
    too, but are not edges. Such a pair is recognised by a first layer that has no bias, and a matching second layer
    close by.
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
    """Return whether this thin layer is a convolution that turns many channels into an image.

    If it ran in float32, a float32 copy of its input, the largest activation of a decoder, would be saved for backward.
    """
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
    """Yield the modules and parameters that Hugging Face models list in `attribute`, by suffixes of dotted names."""
    for model in modules:
        if ends := getattr(model, attribute, None):
            for name, part in (*model.named_modules(), *model.named_parameters()):
                if any(fnmatch.fnmatchcase(f".{name}", f"*.{end}") for end in ends):
                    yield part


def _overlapping(params: list[Tensor], policy: Policy) -> set[int]:
    """Return the ids of the parameters whose memory overlaps another parameter, or a flat buffer of the user's.

    Storing them in 16 bits would give each its own memory, and so end the sharing.
    """
    with as_stored():
        memory = [p if (value := materialized_value(p)) is None else value for p in params]
        plain = [p for p in params if policy.half_weights and type(p) in layouts.PLAIN and has_storage(p)]
        users = Counter(p.untyped_storage().data_ptr() for p in plain)
        memory += other_views([p for p in plain if users[p.untyped_storage().data_ptr()] > 1])
        return {id(params[index]) for index in layouts.overlapping(memory) if index < len(params)}


class Exemptions:
    def __init__(self, root: nn.Module, policy: Policy) -> None:
        named, modules = list(root.named_modules(remove_duplicate=False)), list(root.modules())
        # These need float32's range, which bfloat16 has too. So they run in float32 only under float16.
        listed = list(_listed(modules, "_keep_in_fp32_modules"))
        strict = list(_listed(modules, "_keep_in_fp32_modules_strict"))
        asked = [module for name, module in named if any(_matches(p, name, module) for p in policy.keep_float32)]
        asked += [*strict, *(listed if policy.compute_dtype is torch.float16 else [])]
        self.kept = {module for module in asked if isinstance(module, nn.Module)}  # these run in float32
        # Scripted modules cannot take hooks.
        self.scripted = {module for module in modules if isinstance(module, torch.jit.ScriptModule)}
        self.metrics = set(filter(_is_metric, modules))  # their `update` runs in float32
        self.inside = {inner for module in self.kept | self.scripted | self.metrics for inner in module.modules()}

        has_edges = policy.float32_norms and THIN_LAYERS not in policy.half_operators
        edges = (_thin_edges(named) if has_edges else set()) - self.inside
        self.image_heads = set(filter(_is_image_head, edges))  # only their outputs are float32
        self.thin = edges - self.image_heads  # These layers run in float32, unless their weights came in 16 bits.

        def ids(owners: set[nn.Module]) -> set[int]:
            # A tied weight is exempt for all modules that share it.
            return {id(p) for module in owners for p in own_parameters(module)}

        guarded = modules if policy.float32_norms else []
        # These weights become float32 even if they are frozen and were loaded in 16 bits.
        self.needs_float32 = ids(self.inside | set(filter(is_norm, guarded)))
        self.unrounded = self.needs_float32 | ids(set(filter(_sensitive, guarded)))
        self.unrounded |= {id(p) for module in guarded for p in own_parameters(module) if not is_lazy(p) and not p.ndim}
        for part in [*listed, *strict, *(() if policy.shows_half else self.thin)]:
            self.unrounded |= set(map(id, part.parameters() if isinstance(part, nn.Module) else [part]))
        self.shared = _overlapping(list(root.parameters()), policy)
        self._dtype = policy.compute_dtype if policy.half_weights else torch.float32

    def dtype_of(self, p: Tensor) -> torch.dtype:
        """Return the dtype in which this weight is stored if it trains."""
        return torch.float32 if id(p) in self.unrounded or id(p) in self.shared else self._dtype
