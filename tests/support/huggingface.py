"""Small models and runs under transformers' Trainer and Accelerate."""

import copy
from dataclasses import dataclass

from support.devices import DEVICE
from support.harness import assert_same_update, overflow, weights

import torch
import transformers
from accelerate.state import AcceleratorState, GradientState

from precision_plugin.huggingface import attach

WORDS = 64
SMALLEST = dict(precision="bf16-true", state_bits=8, stochastic_rounding=True)


def forget_accelerate():
    """It keeps its precision and its accumulation for the whole process."""
    AcceleratorState._reset_state(reset_partial_state=not torch.distributed.is_initialized())
    GradientState._reset_state()


def rounded(model, dtype):
    """The same values in every dtype, so that float32 is an oracle for a model that was loaded in 16 bits."""
    for p in model.parameters():
        p.data = p.data.bfloat16().half().to(dtype)
    return model


def llama(dtype=torch.float32, kind=transformers.LlamaForCausalLM, **settings):
    torch.manual_seed(0)
    sizes = dict(hidden_size=64, intermediate_size=96, num_hidden_layers=1, num_attention_heads=4, vocab_size=WORDS)
    return rounded(kind(transformers.LlamaConfig(**sizes, pad_token_id=0, initializer_range=0.1, **settings)), dtype)


def t5(dtype=torch.float32):
    torch.manual_seed(0)
    sizes = dict(d_model=32, d_kv=16, d_ff=48, num_layers=1, num_heads=2, vocab_size=WORDS)
    config = transformers.T5Config(**sizes, decoder_start_token_id=0, dropout_rate=0.0, feed_forward_proj="gated-gelu")
    return rounded(transformers.T5ForConditionalGeneration(config), dtype)


def rows(count=32):
    starts = torch.randint(WORDS - 15, (count, 1), generator=torch.Generator().manual_seed(1))
    return [dict(input_ids=row, labels=row) for row in starts + torch.arange(3, 15)]


def arguments(kind=transformers.TrainingArguments, **changes):
    """SGD, since Adam would hide a wrong scale."""
    forget_accelerate()
    quiet = dict(output_dir="run", save_strategy="no", report_to=[], disable_tqdm=True, dataloader_pin_memory=False)
    steps = dict(max_steps=6, logging_steps=1, per_device_train_batch_size=4, optim="sgd", learning_rate=0.1)
    return kind(**quiet | steps | dict(use_cpu=DEVICE == "cpu") | changes)


def calling(**hooks):
    """A callback whose hooks get the model."""
    methods = {name: lambda *_, hook=hook, model, **__: hook(model) and None for name, hook in hooks.items()}
    return [type("Callback", (transformers.TrainerCallback,), methods)()]


class Overflowing(transformers.Trainer):
    overflows = ()  # steps

    def compute_loss(self, *args, **kwargs):
        loss = super().compute_loss(*args, **kwargs)
        return overflow(loss, self.model.training and self.state.global_step in self.overflows)


@dataclass
class Run:
    trainer: object
    attached: object
    start: dict

    def train(self, **options):
        self.trainer.train(**options)
        return self

    @property
    def weights(self):
        return weights(self.trainer.model)

    @property
    def optimizer_state(self):
        return copy.deepcopy(self.trainer.optimizer.optimizer.state_dict()["state"])

    def logged(self, name):
        return [entry[name] for entry in self.trainer.state.log_history if name in entry]

    def assert_like(self, oracle, within):
        assert_same_update(self.weights, oracle.weights, oracle.start, within)


def run(model, plugin=None, args=None, kind=Overflowing, overflows=(), **options):
    """`plugin` is a precision, or all of attach's arguments. Nothing has trained yet."""
    trainer = kind(model, args or arguments(), **dict(train_dataset=rows(), eval_dataset=rows(8)) | options)
    trainer.overflows, start = overflows, weights(trainer.model)
    trainer.remove_callback(transformers.PrinterCallback)
    plugin = dict(precision=plugin) if isinstance(plugin, str) else plugin
    return Run(trainer, None if plugin is None else attach(trainer, **plugin), start)
