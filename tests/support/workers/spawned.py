"""After a spawned fit, the parent holds the workers' scale and unrounded weights."""

from support.harness import Host, Toy, assert_identical, batches, weights

import pytorch_lightning as pl
import torch


class Spawned(Toy, pl.LightningModule):
    def on_train_end(self):
        torch.save(weights(self), f"rank{self.global_rank}.pt")

    def loss(self, batch):
        return super().loss(batch if self.global_rank else (None, *batch[1:]))

    def test_step(self, batch, index):
        self.log("scale", self.trainer.scaler.get_scale(), batch_size=1, sync_dist=True)


if __name__ == "__main__":
    host = Host()
    run = host.fit("16-true", Spawned(overflows=[1]), strategy="ddp_spawn", devices=2, use_distributed_sampler=False)
    loader = torch.utils.data.DataLoader(batches(1), batch_size=None)
    assert run.trainer.test(run.module, loader, verbose=False) == [{"scale": 512}]
    assert (run.plugin.get_scale(), run.plugin.skipped_steps) == (512, 1)
    assert_identical([run.weights] * 2, [torch.load(f"rank{rank}.pt") for rank in range(2)])
    run.assert_like(host.fit(None, data=batches(6, without=[1])))
    host.fit(run.plugin, Spawned(), 1, strategy="ddp_spawn", devices=2, use_distributed_sampler=False)
    assert (run.plugin.get_scale(), run.plugin.skipped_steps) == (1024, 0)  # a new model starts with new state
