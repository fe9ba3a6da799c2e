"""Train a digit classifier, save it, and resume it in another precision.

python examples/digits.py --config configs/digits-float16.yaml
"""

from pathlib import Path
from typing import Literal

import command_line
import digits_data
import torch
from pytorch_lightning import LightningModule, Trainer
from pytorch_lightning.cli import LightningArgumentParser, LightningCLI
from torch import Tensor, nn
from torch.utils.data import DataLoader

from precision_plugin import AmpPrecision


class Classifier(LightningModule):
    """An ordinary module, with nothing in it about precision."""

    def __init__(
        self, optimizer: Literal["adamw", "sgd"] = "adamw", lr: float = 3e-3, loss_weight: float = 1.0
    ) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))

    def training_step(self, batch: list[Tensor], index: int) -> Tensor:
        loss = nn.functional.cross_entropy(self.net(batch[0]), batch[1])
        self.log("loss", loss, prog_bar=True)
        return loss * self.hparams.loss_weight

    def test_step(self, batch: list[Tensor], index: int) -> None:
        logits = self.net(batch[0])
        self.log("accuracy", (logits.argmax(1) == batch[1]).float().mean())
        self.log("test_loss", nn.functional.cross_entropy(logits, batch[1]))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        if self.hparams.optimizer == "sgd":
            return torch.optim.SGD(self.parameters(), self.hparams.lr, momentum=0.9)
        return torch.optim.AdamW(self.parameters(), self.hparams.lr)

    def train_dataloader(self) -> DataLoader:
        return digits_data.loader(train=True)

    def test_dataloader(self) -> DataLoader:
        return digits_data.loader(train=False)


class DigitsCLI(LightningCLI):
    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_argument("--resume_precision", type=str | int, default="bf16-mixed", help="of the second stretch")
        parser.add_argument("--resume_epochs", type=int, default=5, help="length of the second stretch")


def report(trainer: Trainer, model: Classifier) -> None:
    accuracy = trainer.test(model, verbose=False)[0]["accuracy"]
    print(f"accuracy {accuracy:.1%}, {command_line.summary(trainer)}")


def main() -> None:
    cli = command_line.parse(Classifier, DigitsCLI)
    second_plugin = AmpPrecision(cli.config.resume_precision)  # a typing error should show before training
    cli.trainer.fit(cli.model)
    path = Path(cli.trainer.default_root_dir, "digits.ckpt")
    cli.trainer.save_checkpoint(path, weights_only=False)
    report(cli.trainer, cli.model)

    print(f"resuming from {path}")
    model = Classifier(**cli.config.model)
    trainer = Trainer(
        plugins=[second_plugin],
        devices=1,
        max_epochs=cli.trainer.current_epoch + cli.config.resume_epochs,
        gradient_clip_val=cli.trainer.gradient_clip_val,
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
    )
    trainer.fit(model, ckpt_path=path)
    report(trainer, model)


if __name__ == "__main__":
    main()
