"""TRL's subclasses of the Trainer, against the same run in float32 with nothing attached."""

from support.harness import tolerance
from support.huggingface import WORDS, arguments, llama, rows, run

import peft
import pytest
import tokenizers
import torch
import transformers

datasets, trl = pytest.importorskip("datasets"), pytest.importorskip("trl")

pytestmark = pytest.mark.filterwarnings("ignore")


def data_options(examples):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(i): i for i in range(WORDS)}, "1"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", eos_token="2")
    return dict(train_dataset=datasets.Dataset.from_list(examples), eval_dataset=None, processing_class=tokenizer)


def text(tokens):
    return "".join(f" {token}" for token in tokens.tolist())


@pytest.mark.parametrize(("precision", "adapters"), [("bf16-true", False), ("bf16-true", True), ("16-mixed", False)])
def test_the_supervised_trainer(precision, adapters):
    def built(dtype, plugin):
        args = arguments(trl.SFTConfig, bf16=plugin == "bf16-true", learning_rate=0.01)
        options = data_options([dict(text=text(row["labels"])) for row in rows()])
        options["peft_config"] = peft.LoraConfig() if adapters else None
        return run(llama(dtype), plugin, args, trl.SFTTrainer, **options)

    oracle, ours = built(torch.float32, None).train(), built(torch.bfloat16, precision)
    ours.trainer.model.load_state_dict(oracle.start)
    ours.train().assert_like(oracle, 0.1)
    assert ours.logged("mean_token_accuracy") and ours.logged("amp/skipped_steps") == [0] * 6


@pytest.mark.parametrize("precision", ["16-true", "bf16-true"])
def test_preferences_against_a_reference_model(precision):
    def trained(dtype, plugin):
        def trainer(model, args, **options):
            return trl.DPOTrainer(model, llama(dtype), args, **options)

        parts = [row["labels"].chunk(2) for row in rows()]
        pairs = [dict(prompt=text(start), chosen=text(end), rejected=text(end.flip(0))) for start, end in parts]
        args = arguments(trl.DPOConfig, bf16=False, learning_rate=0.01)
        return run(llama(dtype), plugin, args, trainer, **data_options(pairs)).train()

    trained(torch.bfloat16, precision).assert_like(trained(torch.float32, None), tolerance(precision))
