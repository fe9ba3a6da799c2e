"""What an Accelerate loop may do around its backward. The oracle is the same loop in float32 with nothing attached."""

import math

from support.devices import DEVICE
from support.harness import HALF_PRECISIONS, assert_same_update, mse, sgd, tolerance, weights
from support.hooked import Clamp
from support.huggingface import forget_accelerate
from support.loops import data, made

import pytest
import torch
from accelerate import Accelerator

from precision_plugin.huggingface import attach


def prepared(precision):
    forget_accelerate()
    accelerator, model = Accelerator(cpu=DEVICE == "cpu"), made()
    if precision is not None:
        attach(accelerator, precision)
    return accelerator, *accelerator.prepare(model, sgd(model.parameters()))


def assert_trains_alike(train, precision):
    assert_same_update(train(precision), train(None), weights(made()), tolerance(precision))


@pytest.mark.both
@pytest.mark.parametrize("precision", HALF_PRECISIONS)
@pytest.mark.parametrize("judge", ["loss", "norm"])
def test_discarding_a_bad_batch_does_not_skip_the_next(precision, judge):
    def train(precision):
        accelerator, model, optimizer = prepared(precision)
        for number, x, y in data(4):
            accelerator.backward(loss := mse(model(x), y) * (math.inf if number == 1 else 1))
            if (loss if judge == "loss" else accelerator.clip_grad_norm_(model.parameters(), 1.0)).isfinite():
                optimizer.step()
            optimizer.zero_grad()
        return weights(model)

    assert_trains_alike(train, precision)


def fail_in_a_backward(accelerator, model):
    _, x, y = data()[1]
    (loss := mse(model(x), y)).register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        accelerator.backward(loss)


ACTIONS = {
    "double": lambda _, model: model.double(),
    "tiny clip": lambda accelerator, model: accelerator.clip_grad_norm_(model.parameters(), 1e-10),
    "error": fail_in_a_backward,
}


@pytest.mark.parametrize("precision", ["16-mixed", "16-true"])
@pytest.mark.parametrize("action", ACTIONS)
def test_gradients_are_unscaled_after(action, precision):
    def gradients(precision):
        accelerator, model, _ = prepared(precision)
        _, x, y = data()[0]
        accelerator.backward(mse(model(x), y))
        ACTIONS[action](accelerator, model)
        return [p.grad.double() for p in model.parameters()]

    for actual, expected in zip(gradients(precision), gradients(None), strict=True):
        assert (actual - expected).norm() < 0.01 * expected.norm()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("place", ["loss", "loss in eval mode", "before the forward"])
def test_a_function_that_is_compiled_outside_the_model_meets_no_scale(place):
    def train(precision):
        torch.compiler.reset()
        accelerator, model, optimizer = prepared(precision)
        model.train(place != "loss in eval mode")
        loss_of = torch.compile(lambda output, y: mse(Clamp.apply(output), y), backend="aot_eager")
        for _, x, y in data(3):
            if place == "before the forward":
                loss = loss_of(model[0].bias, 1.0) + mse(model(x), y)
            else:
                loss = loss_of(model(x), y)
            accelerator.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
        return weights(model)

    assert_trains_alike(train, "16-mixed")
