"""Arguments and results keep their identity through our casts, and what a module writes into one arrives."""

import collections
import dataclasses
import types

from support import loops
from support.harness import assert_same_update, mlp, mse, sgd, weights

import pytest
import torch
from torch import nn

from precision_plugin import amp

KEPT = dict(precision="bf16-mixed", keep_float32=["net.5"])


@dataclasses.dataclass
class Fields:
    h: torch.Tensor


class Plain:
    def __init__(self, h):
        self.h = h


class Named(dict):
    def __init__(self, name, h):
        super().__init__(h=h)


class Pair(tuple):
    def __new__(cls, first, second):
        return super().__new__(cls, (first, second))


# Each makes a container of one tensor, and finds the mutable mapping or sequence that holds it, and its key.
CONTAINERS = {
    "dict": (lambda h: dict(h=h), lambda c: (c, "h")),
    "list": (lambda h: [h], lambda c: (c, 0)),
    "deque": (lambda h: collections.deque([h]), lambda c: (c, 0)),
    "own dict": (lambda h: Named("name", h), lambda c: (c, "h")),
    "user dict": (lambda h: collections.UserDict(h=h), lambda c: (c, "h")),
    "dataclass": (Fields, lambda c: (vars(c), "h")),
    "namespace": (lambda h: types.SimpleNamespace(h=h), lambda c: (vars(c), "h")),
    "object": (Plain, lambda c: (vars(c), "h")),
    "nested": (lambda h: Pair(h, [dict(h=h)]), lambda c: (c[1][0], "h")),
}


def with_module(base, forward, *sizes):
    return lambda: mlp().append(type("Own", (base,), dict(forward=forward))(*sizes))


@pytest.mark.parametrize("name", CONTAINERS)
def test_a_float32_module_writes_into_its_container(host, name):
    make, find = CONTAINERS[name]

    def forward(self, state):
        holder, key = find(state)
        holder[key] = holder[key] + nn.Linear.forward(self, holder[key])
        return state

    def loss(self, batch):
        state = make(self.net[:3](batch[1]))
        assert self.net[5](state=state) is state or name == "nested"
        holder, key = find(state)
        return mse(self.net[3:5](holder[key]), batch[2])

    host.compare(KEPT, 2, net=with_module(nn.Linear, forward, 16, 16), loss=loss)


@pytest.mark.parametrize(
    ("base", "sizes", "read"),
    [
        (nn.Linear, (16, 4), lambda result: result),
        (nn.RMSNorm, (16,), lambda result: result[:, :4]),
        (nn.LSTM, (16, 16), lambda result: result[0][:, :4]),
    ],
    ids=["thin", "norm", "recurrent"],
)
@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed"])
def test_so_does_a_layer_whose_inputs_we_cast_unasked(host, precision, base, sizes, read):
    def forward(self, state):
        state["output"] = read(base.forward(self, state["h"]))

    def loss(self, batch):
        hidden = self.net[:3](batch[1])
        hidden = hidden.float() if base is nn.LSTM else hidden
        self.net[5](state := dict(h=hidden))
        assert state["h"] is hidden
        return mse(state["output"], batch[2])

    host.compare(precision, 2, net=with_module(base, forward, *sizes), loss=loss)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("backend", [None, "eager", "aot_eager"])
def test_a_write_into_a_tensor_arrives_in_training_and_in_evaluation(host, backend):
    if backend and torch.__version__ < "2.13":
        pytest.skip("this Dynamo cannot trace keep_float32")

    def forward(self, target, source, state):
        assert target is state["same"]
        target[:, :8] += nn.Linear.forward(self, source)[:, :8]
        state["sum"] = source + 1

    def model(self, x):
        source = self.net[:3](x).tanh()  # which saves its result, and so refuses a needless write
        self.net[5](target := source * 2, source, state := dict(same=target))
        return self.net[3:5](target + state["sum"])

    def fit(plugin, model):
        net = with_module(nn.Linear, forward, 16, 16)
        run = host.fit(plugin, host.module(net, forward=model, predict_step=lambda self, x, _: self(x)), 2)
        return run, run.trainer.predict(run.module, torch.utils.data.DataLoader([torch.ones(2, 8)], batch_size=None))

    torch.compiler.reset()
    run, found = fit(KEPT, torch.compile(model, backend=backend, fullgraph=True) if backend else model)
    oracle, expected = fit(None, model)
    run.assert_like(oracle)
    torch.testing.assert_close(found, expected, rtol=0, atol=0.01)


class Cached(nn.Module):
    """It writes into the batch, and returns a list that it also keeps."""

    def __init__(self):
        super().__init__()
        self.net, self.cache = mlp(), []

    def forward(self, batch):
        self.cache[:] = [hidden := self.net[:3](batch["x"])]
        batch["output"] = self.net[3:](hidden)
        return Pair(hidden, self.cache), hidden


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_the_arguments_and_results_of_a_model_under_amp(level):
    def train(level):
        model = loops.made(Cached)
        model, optimizer = loops.initialize(level, model, sgd(model.parameters()))
        for _, x, y in loops.data(2):
            pair, hidden = model(batch := dict(x=x))
            assert batch["x"] is x and type(pair) is Pair and pair[1] is model.cache
            assert pair[0] is hidden is model.cache[0] and hidden.dtype is torch.float32
            loops.backward(level, mse(batch["output"], y), optimizer)
            optimizer.step()
        return weights(model)

    assert_same_update(train(level), train(None), weights(loops.made(Cached)), 0.02)


def test_the_arguments_of_a_decorated_function():
    @amp.float_function
    def accumulate(total, terms):
        total += terms.pop()

    loops.initialize("O1", model := loops.made(), sgd(model.parameters()))
    total, terms = torch.ones(2, dtype=torch.float16), [torch.ones(2, dtype=torch.float16)]
    accumulate(total, terms)
    assert total.tolist() == [2, 2] and terms == []


def test_a_container_may_point_back_to_its_parent(host):
    def forward(self, node):
        node.h = nn.Linear.forward(self, node.h)

    def loss(self, batch):
        root = types.SimpleNamespace(h=self.net[:3](batch[1]))
        root.children = [types.SimpleNamespace(parent=root)]
        self.net[5](root)
        return mse(self.net[3:5](root.h), batch[2])

    host.compare(KEPT, 2, net=with_module(nn.Linear, forward, 16, 16), loss=loss)
