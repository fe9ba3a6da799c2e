"""Fine-tune distilbert/distilgpt2 on a text file.

python examples/finetune_gpt2.py --config configs/gpt2.yaml --model.text my-text.txt
"""

from pathlib import Path

import command_line
import text_file
import torch
from pytorch_lightning import LightningModule
from torch import Tensor
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

from precision_plugin.optim import Combined


class LanguageModel(LightningModule):
    loaded_in = torch.float32

    def __init__(
        self,
        text: str,
        name: str = "distilbert/distilgpt2",
        length: int = 128,
        batch_size: int = 4,
        lr: float = 5e-5,
        muon: bool = False,
    ) -> None:
        """A causal language model and its training text.

        Args:
            text: The path of a UTF-8 text file.
            name: A model on the Hugging Face hub, or a folder that holds one.
            length: Tokens per sequence.
            batch_size: Sequences per batch.
            lr: The learning rate.
            muon: Train the matrices of the blocks with Muon, and only the rest with AdamW.
        """
        super().__init__()
        self.save_hyperparameters()
        content = text_file.read(text)
        self.tokenizer = AutoTokenizer.from_pretrained(name)
        self.sequences = text_file.sequences(content, self.tokenizer, length)
        self.model = AutoModelForCausalLM.from_pretrained(name, dtype=self.loaded_in).train()
        self.losses: list[float] = []

    def training_step(self, batch: Tensor, index: int) -> Tensor:
        loss = self.model(batch, labels=batch).loss
        self.losses.append(loss.item())
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        trained = [p for p in self.parameters() if p.requires_grad]
        if not self.hparams.muon:
            return torch.optim.AdamW(trained, self.hparams.lr)
        tables = {module.weight for module in self.modules() if isinstance(module, torch.nn.Embedding)}
        matrices = [p for p in trained if p.ndim == 2 and p not in tables]
        rest = [p for p in trained if p.ndim != 2 or p in tables]
        muon = torch.optim.Muon(matrices, self.hparams.lr, adjust_lr_fn="match_rms_adamw")
        return Combined(muon, torch.optim.AdamW([{"params": rest}], self.hparams.lr))

    def train_dataloader(self) -> DataLoader:
        return DataLoader(self.sequences, self.hparams.batch_size, shuffle=True)


def main() -> None:
    cli = command_line.parse(LanguageModel)
    cli.trainer.fit(cli.model)
    folder = Path(cli.trainer.default_root_dir, "model")
    cli.model.model.save_pretrained(folder)
    cli.model.tokenizer.save_pretrained(folder)
    losses = cli.model.losses
    print(f"loss from {losses[0]:.3f} to {losses[-1]:.3f}, {command_line.summary(cli.trainer)}, saved in {folder}")


if __name__ == "__main__":
    main()
