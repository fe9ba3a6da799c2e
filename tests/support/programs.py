"""Draws programs of backward, clip, step and zero_grad, and runs them."""

from support.harness import Wide, mse, overflow

import torch
from hypothesis import strategies as st
from torch import nn

LAYERS, IDS = 4, [0, 1, "critic"]


subsets = st.lists(st.integers(0, LAYERS - 1), min_size=1, max_size=3, unique=True)


which = st.integers(0, 2)


backward = st.tuples(st.just("backward"), subsets, st.sampled_from(IDS), st.sampled_from([False, False, False, True]))


step = st.tuples(st.just("step"), which, st.booleans())


operations = st.one_of(
    backward,
    backward,
    step,
    step,
    st.tuples(st.just("clip"), which, st.sampled_from(["norm", "value", "torch value"])),
    st.tuples(st.just("zero"), which, st.booleans()),
)


def interpreter(host, owners, program):
    """In float32, `dirty` tracks the layers that an overflow would have reached."""
    dirty, halvings, left_out = set(), dict.fromkeys(IDS, 0), []

    def training_step(self, batch, index):
        ours, verdicts, stepped = self.trainer.scaler is not None, {}, set()
        for name, *arguments in program[index]:
            if name == "backward":
                path, loss_id, overflows = arguments
                x = batch[1]
                for layer in path:
                    x = self.net[layer](x).tanh()
                self.manual_backward(
                    overflow(mse(x, 0.5), overflows and ours), **({"loss_id": loss_id} if ours else {})
                )
                verdicts[loss_id] = verdicts.get(loss_id, False) or overflows
                dirty.update(path if overflows else ())
                continue
            number, option = arguments
            optimizer = self.optimizers(use_pl_optimizer=name != "step" or option)[number]
            params, reached = optimizer.param_groups[0]["params"], dirty & set(owners[number])
            if name == "step" and reached and number in stepped:  # stepping again, it need not wait for the batch
                for loss_id in [i for i, overflowed in verdicts.items() if overflowed]:
                    halvings[loss_id] += verdicts.pop(loss_id)
            stepped.update([number] if name == "step" else [])
            if name == "zero":
                optimizer.zero_grad(set_to_none=option)
                dirty.difference_update(owners[number])
            elif name == "step" and (ours or not reached):
                optimizer.step()
            elif name == "step":
                left_out.append(number)
            elif (ours or not reached) and any(p.grad is not None for p in params):
                if option == "torch value":
                    nn.utils.clip_grad_value_(params, 0.05)
                else:
                    self.clip_gradients(optimizer, 0.05, option)
        for loss_id, overflowed in verdicts.items():
            halvings[loss_id] += 1 if overflowed else -1

    def configure_optimizers(self):
        groups = [[p for layer in owned for p in self.net[layer].parameters()] for owned in owners]
        return [torch.optim.SGD(params, lr=0.5, momentum=0.5, dampening=0.1) for params in groups]

    net = lambda: nn.ModuleList(Wide(8, 8) for _ in range(LAYERS))  # noqa: E731
    module = host.module(net, manual=True, training_step=training_step, configure_optimizers=configure_optimizers)
    return module, halvings, left_out
