"""Language models from transformers."""

import torch
import transformers
from torch import Tensor, nn

from workloads.program import Program, sized


def next_token(model: nn.Module, text: Tensor) -> Tensor:
    return model(input_ids=text, labels=text).loss


@sized(toy=(1, 16, 64, 2, 8), small=(2, 64, 256, 4, 32), large=(4, 256, 1024, 4, 128), gpu=(12, 768, 50304, 8, 512))
def gpt2(layers: int, width: int, words: int, rows: int, tokens: int) -> Program:
    sizes = dict(n_layer=layers, n_embd=width, n_head=max(2, width // 64), vocab_size=words, n_positions=tokens)
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, use_cache=False))
    return Program([model], [torch.randint(words, (rows, tokens))], [next_token])


@sized(toy=(2,), small=(6,), large=(24,), gpu=(24,))
def host_bound(layers: int) -> Program:
    """A GPT-2 so narrow that its time is that of the Python which a GPU would wait for."""
    return gpt2.build(layers, 16, 64, 2, 8)


@sized(toy=(1, 16, 64, 2, 8), small=(2, 64, 256, 4, 32), large=(4, 256, 2048, 4, 128), gpu=(12, 1024, 32000, 8, 512))
def llama(layers: int, width: int, words: int, rows: int, tokens: int) -> Program:
    heads = max(2, width // 64)
    sizes = dict(num_hidden_layers=layers, hidden_size=width, intermediate_size=3 * width, vocab_size=words)
    config = transformers.LlamaConfig(
        **sizes, num_attention_heads=heads, num_key_value_heads=heads // 2, use_cache=False
    )
    return Program([transformers.LlamaForCausalLM(config)], [torch.randint(words, (rows, tokens))], [next_token])
