"""The ways in which user code moves a layer's weight a little towards a target, as a weight average does."""

import torch
from torch.nn.utils import parameters_to_vector, vector_to_parameters

RATE = 1e-4  # so a move is far smaller than a half weight's last digit


def _through_data(layer, target):
    layer.weight.data.mul_(1 - RATE).add_(target, alpha=RATE)


@torch.no_grad()
def _in_place(layer, target):
    layer.weight.lerp_(target, RATE)


def _assigned(layer, target):
    layer.weight.data = layer.weight.data * (1 - RATE) + target * RATE


def _augmented(layer, target):
    layer.weight.data += RATE * (target - layer.weight.data)


def _through_the_state_dict(layer, target):
    value = layer.state_dict()["weight"]
    value.copy_((1 - RATE) * value + RATE * target)


def _loaded(layer, target):
    state = layer.state_dict()
    layer.load_state_dict({**state, "weight": torch.lerp(state["weight"].float(), target, RATE)})


@torch.no_grad()
def _by_foreach(layer, target):
    torch._foreach_lerp_([layer.weight, layer.bias], [target, layer.bias.float()], RATE)


@torch.no_grad()
def _row_by_row(layer, target):
    for row, wanted in zip(layer.weight.detach().view(-1).chunk(2), target.flatten().chunk(2), strict=True):
        row[:] = row + RATE * (wanted - row)


@torch.no_grad()
def _into_out(layer, target):
    torch.add(layer.weight * (1 - RATE), target, alpha=RATE, out=layer.weight)


def _swapped_out_and_back(layer, target):
    """As for a validation with averaged weights."""
    own, layer.weight.data = layer.weight.data, target.clone()
    layer.weight.data = own
    _through_data(layer, target)


@torch.no_grad()
def _from_a_clone(layer, target):
    average = layer.weight.clone()
    average.mul_(1 - RATE).add_(target, alpha=RATE)
    layer.weight.copy_(average)


@torch.no_grad()
def _as_a_vector(layer, target):
    vector = parameters_to_vector(layer.parameters())
    vector_to_parameters(vector * (1 - RATE) + RATE * torch.cat([target.flatten(), layer.bias]), layer.parameters())
    layer.bias.data = layer.bias.data.clone()  # Accelerate saves only one of the tensors that have one storage


def _by_numpy(layer, target):
    if not layer.weight.is_cpu:
        return _through_data(layer, target)
    values = layer.weight.detach().numpy()
    values += RATE * (target.numpy() - values)


WRITES = {
    write.__name__[1:]: write
    for write in (
        _through_data, _in_place, _assigned, _augmented, _through_the_state_dict, _loaded, _by_foreach, _row_by_row,
        _into_out, _swapped_out_and_back, _from_a_clone, _as_a_vector, _by_numpy,
    )
}  # fmt: skip
