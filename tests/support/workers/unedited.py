"""A program that knows nothing of the plugin. Each rank saves its weights, and whether its middle layer was half."""

import sys

from support.harness import QUIET, Toy, batches, mse, stored_dtypes, weights

import torch

host, strategy = sys.argv[1:]


def save(model, rank):
    torch.save((weights(model), stored_dtypes(model)["net.2.weight"]), f"{rank}.pt")


if host == "accelerate":
    from accelerate import Accelerator

    class Module(Toy, torch.nn.Module):
        pass

    accelerator = Accelerator(cpu=True)
    outer, optimizer = accelerator.prepare(model := Module(), model.configure_optimizers())
    for _, x, y in batches(6):
        accelerator.backward(mse(outer(x), y))
        optimizer.step(), optimizer.zero_grad()
    save(model, accelerator.process_index)
    accelerator.end_training()
else:
    import pytorch_lightning as pl

    class Module(Toy, pl.LightningModule):
        def on_train_end(self):
            save(self, self.global_rank)

    if __name__ == "__main__":
        trainer = pl.Trainer(
            **QUIET, accelerator="cpu", devices=2, strategy=strategy, max_epochs=1, use_distributed_sampler=False
        )
        trainer.fit(Module(), torch.utils.data.DataLoader(batches(6), batch_size=None))
