"""Programs whose activations dwarf their weights. Attention has no dropout, so that every device fuses it.

These have two more sizes. `tall` is `large` with three times the rows, for peaks in which the weights hardly count.
`wide` has the widths of real models, in few layers and rows, for times in which matrix products have their real share.
"""

import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional

from workloads import gans
from workloads.language import next_token
from workloads.program import Program, sized
from workloads.vision import classifier, resnet_of

TEXT = dict(
    toy=(2, 32, 256, 4, 64),
    small=(4, 64, 512, 8, 128),
    large=(12, 128, 2048, 8, 256),
    gpu=(12, 768, 50304, 16, 1024),
    tall=(12, 128, 2048, 24, 256),
    wide=(4, 768, 8192, 4, 256),
)


@sized(**TEXT)
def heavy_gpt2(layers: int, width: int, words: int, rows: int, tokens: int) -> Program:
    sizes = dict(n_layer=layers, n_embd=width, n_head=max(2, width // 64), vocab_size=words, n_positions=tokens)
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, attn_pdrop=0.0, use_cache=False))
    return Program([model], [torch.randint(words, (rows, tokens))], [next_token])


@sized(**TEXT)
def heavy_llama_lora(layers: int, width: int, words: int, rows: int, tokens: int) -> Program:
    import peft

    sizes = dict(num_hidden_layers=layers, hidden_size=width, intermediate_size=3 * width, vocab_size=words)
    config = transformers.LlamaConfig(**sizes, num_attention_heads=max(2, width // 64), use_cache=False)
    adapters = peft.LoraConfig(r=8, target_modules="all-linear")
    model = peft.get_peft_model(transformers.LlamaForCausalLM(config), adapters)
    return Program([model], [torch.randint(words, (rows, tokens))], [next_token])


@sized(
    toy=(8, 32, 4, 32, 2),
    small=(16, 32, 4, 64, 4),
    large=(24, 64, 4, 128, 12),
    gpu=(128, 224, 16, 768, 12),
    tall=(72, 64, 4, 128, 12),
    wide=(4, 224, 16, 768, 4),
)
def heavy_vit(rows: int, side: int, patch: int, width: int, layers: int) -> Program:
    sizes = dict(image_size=side, patch_size=patch, hidden_size=width, intermediate_size=4 * width, num_labels=100)
    config = transformers.ViTConfig(**sizes, num_hidden_layers=layers, num_attention_heads=max(1, width // 64))
    return classifier(transformers.ViTForImageClassification(config), rows, side)


@sized(
    toy=(2, 64, 16), small=(4, 128, 16), large=(16, 224, 16), gpu=(256, 224, 64), tall=(48, 224, 16), wide=(4, 224, 64)
)
def heavy_resnet50(rows: int, side: int, width: int) -> Program:
    sizes = dict(embedding_size=width, hidden_sizes=[width * factor for factor in (4, 8, 16, 32)])
    return resnet_of(rows, side, **sizes, num_labels=100)


def denoising(model: nn.Module, images: Tensor, noise: Tensor) -> Tensor:
    return functional.mse_loss(model(images + noise, 500).sample, noise)


@sized(toy=(2, 16, 8), small=(4, 32, 16), large=(8, 64, 16), gpu=(32, 128, 128), tall=(24, 64, 16), wide=(2, 32, 128))
def heavy_unet(rows: int, side: int, width: int) -> Program:
    import diffusers

    channels = (width, width, 2 * width, 2 * width)
    model = diffusers.UNet2DModel(side, block_out_channels=channels, norm_num_groups=8)
    return Program([model], list(torch.randn(2, rows, 3, side, side)), [denoising])


@sized(toy=(16, 16), small=(64, 16), large=(256, 32), gpu=(4096, 64), tall=(768, 32), wide=(128, 128))
def heavy_dcgan(rows: int, width: int) -> Program:
    return gans.dcgan.build(rows, width)
