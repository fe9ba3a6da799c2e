"""One rank writes a sharded checkpoint for two, or resumes theirs in another precision."""

import sys

from ranks import adamw, assert_same_update, batches, host, shard, whole


def fit(plugin, path=None, **methods):
    strategy = host.pl.strategies.ModelParallelStrategy(1, 1, save_distributed_checkpoint=True)
    module = host.module(optimizer=adamw, configure_model=shard, **methods)
    return host.fit(
        plugin, module, 3, path, strategy=strategy, use_distributed_sampler=False, max_epochs=2 if path else 1
    )


if sys.argv[1] == "write":
    fit("16-mixed", overflows=[1], on_train_end=lambda self: self.trainer.save_checkpoint("one-sharded.ckpt"))
else:
    run = fit(dict(precision="bf16-mixed", loss_scale="dynamic"), "sharded.ckpt")
    oracle = host.fit(None, host.module(optimizer=adamw), batches(3, [1]) + batches(3))
    assert_same_update(whole(run.module.state_dict()), oracle.weights, oracle.start, 0.05)
    assert (run.plugin.get_scale(), run.plugin.skipped_steps) == (512, 1)
