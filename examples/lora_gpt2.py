"""Fine-tune distilbert/distilgpt2 with LoRA adapters. The frozen base is loaded in bfloat16, and stays so.

python examples/lora_gpt2.py --config configs/lora.yaml --model.text my-text.txt
"""

from pathlib import Path

import command_line
import peft
import torch
from finetune_gpt2 import LanguageModel


class Lora(LanguageModel):
    loaded_in = torch.bfloat16

    def __init__(self, rank: int = 8, **settings: object) -> None:
        """The language model, with adapters on its attention layers.

        Args:
            rank: The adapters' inner width.
            settings: Those of LanguageModel.
        """
        super().__init__(**settings)
        self.model = peft.get_peft_model(self.model, peft.LoraConfig(r=rank, lora_alpha=2 * rank, fan_in_fan_out=True))

    def on_train_end(self) -> None:
        frozen = [p for p in self.parameters() if not p.requires_grad]
        self.base_bytes = sum(p.nbytes for p in frozen) / sum(p.numel() for p in frozen)


def main() -> None:
    cli = command_line.parse(Lora)
    cli.trainer.fit(cli.model)
    folder = Path(cli.trainer.default_root_dir, "adapters")
    cli.model.model.save_pretrained(folder)
    losses = cli.model.losses
    print(f"loss from {losses[0]:.3f} to {losses[-1]:.3f}, {command_line.summary(cli.trainer)}, saved in {folder}")
    print(f"the frozen base held {cli.model.base_bytes:.2f} bytes a parameter")


if __name__ == "__main__":
    main()
