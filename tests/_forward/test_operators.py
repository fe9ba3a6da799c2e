"""A part of benchmarks/operators.py: every long sample, and a seeded draw of torch's OpInfo database."""

import random

from support import operators
from support.devices import DEVICE

import pytest
import torch

from precision_plugin._forward import rules
from precision_plugin._shims.autograd import overloads

pytestmark = [pytest.mark.both, pytest.mark.filterwarnings("ignore"), pytest.mark.xdist_group("operators")]
LONG = [name for name in operators.names() if name.startswith("long ")]
# docs/benchmarks.md says why these are left. So are torch's private operators.
KNOWN = ("_", "native_", "torch.ops.", "nn.functional.elu", "nn.functional.celu", "nn.functional.selu", "linalg.pinv")
DRAWN = random.Random(0).sample([name for name in operators.names() if not name.startswith((*KNOWN, "long "))], 80)


@pytest.mark.parametrize("precision", operators.PRECISIONS)
@pytest.mark.parametrize("names", [LONG, DRAWN], ids=["long", "drawn"])
def test_none_raises_or_is_off(precision, names):
    with operators.plugin_forward(precision, DEVICE) as forward:
        assert operators.faults(names, forward, operators.PRECISIONS[precision], DEVICE, 4) == {}


def test_the_oracle_finds_what_torchs_autocast_gets_wrong():
    names = ["long index", "long index_add_", "long matmul", "lerp", "matrix_exp"]
    found = operators.faults(names, lambda: torch.autocast(DEVICE, torch.bfloat16), torch.bfloat16, DEVICE, 6)
    assert {"long index", "long index_add_", "lerp", "matrix_exp"} <= set(found) and "long matmul" not in found
    assert found["lerp"].raises and not found["long index"].raises


def test_each_name_in_the_table_is_an_operator_with_one_rule():
    names = [name for name, _ in rules.by_name()]
    assert len(names) == len(set(names))
    assert [name for name in names if not (overloads(name) or name.endswith("_") or "::" in name)] == []
