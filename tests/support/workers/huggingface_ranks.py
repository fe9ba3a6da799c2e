"""An attached Trainer and Accelerator under DDP on two CPU ranks."""

import os
import socket

from support import huggingface as hf
from support.harness import assert_identical, assert_same_update, batches, mse, sgd, tolerance, weights, wide_mlp

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator
from accelerate.utils import DistributedDataParallelKwargs

from precision_plugin.huggingface import attach

BF16 = torch.bfloat16


def assert_ranks_agree(value):
    values = [None, None]
    dist.all_gather_object(values, value)
    assert_identical(*values)


def arguments(**changes):
    return hf.arguments(ddp_backend="gloo", gradient_accumulation_steps=2, max_steps=4, **changes)


def trains_as_float32_does_and_again(rank):
    oracle = hf.run(hf.llama(), None, arguments()).train().train()
    for precision in ("16-true", "bf16-true", "16-mixed", "auto"):
        ours = hf.run(hf.llama(BF16), precision, arguments()).train().train()
        ours.assert_like(oracle, 0.05)
        assert ours.logged("grad_norm") == pytest.approx(oracle.logged("grad_norm"), rel=0.05)
        assert_ranks_agree(ours.weights)


def one_rank_overflows_and_the_run_resumes(rank):
    for plugin in ("16-true", hf.SMALLEST):
        settings = dict(optim="adamw_torch", learning_rate=1e-3, save_strategy="steps", save_steps=2)
        whole = hf.run(hf.llama(BF16), plugin, arguments(**settings), overflows=[1] * rank).train()
        assert whole.attached.skipped_steps == 1
        assert_ranks_agree((whole.weights, whole.attached.get_scale(), whole.logged("learning_rate")))
        dist.barrier()
        resumed = hf.run(hf.llama(BF16), plugin, arguments(**settings | dict(save_strategy="no")))
        assert_identical(resumed.train(resume_from_checkpoint="run/checkpoint-2").weights, whole.weights)


def a_loop_whose_gradients_are_views_of_buckets(rank):
    def trained(precision):
        hf.forget_accelerate()
        handlers = [DistributedDataParallelKwargs(gradient_as_bucket_view=True)]
        accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2, kwargs_handlers=handlers)
        if precision:
            attach(accelerator, precision)
            with pytest.raises(ValueError, match="Pass the model itself"):
                accelerator.prepare(torch.nn.parallel.DistributedDataParallel(wide_mlp()))
        torch.manual_seed(rank)  # the first rank's weights win
        model = wide_mlp()
        model, optimizer = accelerator.prepare(model, sgd(model.parameters()))
        start = weights(model)
        for _, x, y in batches(16)[rank::2]:
            with accelerator.accumulate(model):
                accelerator.backward(mse(model(x), y))
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 0.1)
                optimizer.step(), optimizer.zero_grad()
        return weights(model), start

    for precision in ("16-true", "bf16-true", "16-mixed"):
        assert_same_update(ours := trained(precision)[0], *trained(None), tolerance(precision))
        assert_ranks_agree(ours)


def main(rank, port):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2", MASTER_PORT=str(port))
    trains_as_float32_does_and_again(rank)
    one_rank_overflows_and_the_run_resumes(rank)
    a_loop_whose_gradients_are_views_of_buckets(rank)
    dist.destroy_process_group()
    print("all scenarios passed")


if __name__ == "__main__":
    with socket.create_server(("127.0.0.1", 0)) as server:
        free_port = server.getsockname()[1]
    torch.multiprocessing.spawn(main, (free_port,), nprocs=2)
