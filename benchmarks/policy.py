"""Shows that it is still mixed precision: the products that run in 16 bits, and the bytes saved for backward.

    python benchmarks/policy.py [MODEL ...]
    PRECISION_PLUGIN_TEST_DEVICE=cuda python tests/on_device.py benchmarks/policy.py    # on the simulated device

Both are counted in a Trainer, under Lightning's plugin and under ours, in `bf16-mixed`. The models are built from their
configurations, narrower and shallower than usual. Only on `cuda` is the peer CUDA's autocast, which saves more than
the CPU's. Attention has no dropout, so that the simulated device fuses it as a GPU does.
"""

import argparse
from collections import Counter
from collections.abc import Callable
from typing import Any

import measuring
import pytorch_lightning as pl
import torch
import transformers
from pytorch_lightning.plugins import MixedPrecision
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from precision_plugin import AmpPrecision

Workload = tuple[nn.Module, Callable[[nn.Module], Tensor]]  # a model, and what gives its loss
SIZES = dict(hidden_size=256, num_hidden_layers=4, num_attention_heads=4)


def on_text(model: nn.Module) -> Workload:
    text = torch.randint(2048, (2, 128), device=measuring.DEVICE)
    return model, lambda model: model(input_ids=text, labels=text).loss


def on_images(model: nn.Module) -> Workload:
    images, labels = torch.randn(2, 3, 96, 96, device=measuring.DEVICE), torch.arange(2, device=measuring.DEVICE)
    return model, lambda model: model(pixel_values=images, labels=labels).loss


def gpt2() -> Workload:
    return on_text(transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=2048, attn_pdrop=0.0, **SIZES)))


def llama(attention: str = "sdpa") -> Workload:
    config = transformers.LlamaConfig(vocab_size=2048, intermediate_size=704, attn_implementation=attention, **SIZES)
    return on_text(transformers.LlamaForCausalLM(config))


def llama_with_lora() -> Workload:
    import peft

    model, loss = llama()
    return peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules="all-linear")), loss


def resnet() -> Workload:
    return on_images(transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000)))


def vit() -> Workload:
    config = transformers.ViTConfig(image_size=96, intermediate_size=1024, num_labels=1000, **SIZES)
    return on_images(transformers.ViTForImageClassification(config))


def unet() -> Workload:
    import diffusers

    images = torch.randn(2, 3, 32, 32, device=measuring.DEVICE)
    model = diffusers.UNet2DModel(32, block_out_channels=(64, 64, 128, 128))
    return model, lambda model: nn.functional.mse_loss(model(images, 500).sample, images)


def spectral_norm_gan() -> Workload:
    def up(inputs: int, outputs: int) -> list[nn.Module]:
        return [nn.ConvTranspose2d(inputs, outputs, 4, 2, 1), nn.BatchNorm2d(outputs), nn.ReLU()]

    def down(inputs: int, outputs: int, size: int = 4, step: int = 2) -> list[nn.Module]:
        return [nn.utils.parametrizations.spectral_norm(nn.Conv2d(inputs, outputs, size, step, 1)), nn.LeakyReLU(0.1)]

    generator = [nn.Linear(128, 8192), nn.Unflatten(1, (512, 4, 4)), *up(512, 256), *up(256, 128), *up(128, 64)]
    generator += [nn.Conv2d(64, 3, 3, 1, 1), nn.Tanh()]
    critic = [*down(3, 64, 3, 1), *down(64, 64), *down(64, 128, 3, 1), *down(128, 128), *down(128, 256, 3, 1)]
    critic += [*down(256, 256), *down(256, 512, 3, 1), nn.Flatten(), nn.utils.spectral_norm(nn.Linear(8192, 1))]
    noise, real = torch.randn(16, 128, device=measuring.DEVICE), torch.randn(16, 3, 32, 32, device=measuring.DEVICE)
    model = nn.Sequential(nn.Sequential(*generator), nn.Sequential(*critic))
    return model, lambda model: (1 + model(noise)).relu().mean() + (1 - model[1](real)).relu().mean()


MODELS: dict[str, Callable[[], Workload]] = {
    "gpt2": gpt2,
    "llama": llama,
    "llama-eager": lambda: llama("eager"),
    "llama-lora": llama_with_lora,
    "resnet50": resnet,
    "vit": vit,
    "unet": unet,
    "sn-gan": spectral_norm_gan,
}


# torch counts a GPU's fused attention, but not the CPU's, which the simulated device runs.
FORMULAS = flop_registry | {
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: flop_registry[
        torch.ops.aten._scaled_dot_product_flash_attention
    ],
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward: flop_registry[
        torch.ops.aten._scaled_dot_product_flash_attention_backward
    ],
}


class Arithmetic(TorchDispatchMode):
    """Adds that of each product in 16 bits to a counter."""

    def __init__(self, counts: Counter[str], name: str) -> None:
        super().__init__()
        self._counts, self._name = counts, name

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **(kwargs or {}))
        formula = FORMULAS.get(operator.overloadpacket)
        if formula is not None and args[0].dtype is torch.bfloat16:
            self._counts[self._name] += formula(*args, **(kwargs or {}), out_val=result)
        return result


class Module(pl.LightningModule):
    def __init__(self, model: nn.Module, loss: Callable[[nn.Module], Tensor]) -> None:
        super().__init__()
        self.model, self.loss, self.counts = model, loss, Counter[str]()

    def training_step(self, batch: int) -> Tensor:
        weights, saved = {p.untyped_storage().data_ptr() for p in self.parameters()}, {}

        def pack(tensor: Tensor) -> Tensor:
            saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor.detach()

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor), Arithmetic(self.counts, "training"):
            loss = self.loss(self.model)
        self.counts["saved"] = sum(size for address, size in saved.items() if address not in weights)
        return loss

    def backward(self, loss: Tensor) -> None:
        with Arithmetic(self.counts, "training"):
            loss.backward()

    def validation_step(self, batch: int) -> None:
        with Arithmetic(self.counts, "validation"):
            self.loss(self.model)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD([p for p in self.parameters() if p.requires_grad], 0.0)


def counts(workload: Callable[[], Workload], plugin: object) -> Counter[str]:
    torch.manual_seed(0)
    module, data = Module(*workload()), torch.utils.data.DataLoader([0])
    measuring.trainer(plugin, max_epochs=1, num_sanity_val_steps=0).fit(module, data, data)
    return module.counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", help=", ".join(MODELS))
    arguments = parser.parse_args()
    if unknown := set(arguments.models) - set(MODELS):
        parser.error(f"unknown model {unknown.pop()!r}; choose from {', '.join(MODELS)}")
    transformers.logging.set_verbosity_error()
    print(measuring.hardware(), end="\n\n")
    measuring.print_row(["of autocast's", "16-bit arithmetic, training", "validation", "bytes saved for backward"])
    measuring.print_row(["---"] * 4)
    for name in arguments.models or MODELS:
        peer = counts(MODELS[name], MixedPrecision("bf16-mixed", measuring.DEVICE))
        ours = counts(MODELS[name], AmpPrecision("bf16-mixed"))
        measuring.print_row([name, *(f"{ours[key] / peer[key]:.1%}" for key in ("training", "validation", "saved"))])


if __name__ == "__main__":
    main()
