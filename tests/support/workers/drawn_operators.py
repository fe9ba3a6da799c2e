"""A part of benchmarks/operators.py: every long sample, and a seeded draw of torch's OpInfo database.

It runs in a process of its own, since importing that database changes the settings of torch and Hypothesis.
"""

import random
import warnings

from support.devices import DEVICE, SIMULATED  # isort: skip

from support import operators

import torch

# docs/benchmarks.md says why these are left. So are torch's private operators.
KNOWN = ("_", "native_", "torch.ops.", "nn.functional.elu", "nn.functional.celu", "nn.functional.selu", "linalg.pinv")
KNOWN += () if DEVICE == "cpu" or SIMULATED else ("masked.softmin", "linalg.multi_dot")
warnings.simplefilter("ignore")

# A GPU's own kernel sums the backward of indexing in float32.
inexact = ["long index"] if DEVICE == "cpu" or SIMULATED else []
wrong = [*inexact, "long index_add_", "lerp", "matrix_exp"]
found = operators.faults(
    [*wrong, "long matmul"], lambda: torch.autocast(DEVICE, torch.bfloat16), torch.bfloat16, DEVICE, 6
)
assert set(wrong) <= set(found) and "long matmul" not in found, found
assert found["lerp"].raises and not any(found[name].raises for name in inexact), found

names = [name for name in operators.names() if name.startswith("long ")]
names += random.Random(0).sample([name for name in operators.names() if not name.startswith((*KNOWN, "long "))], 80)
for precision, dtype in operators.PRECISIONS.items():
    with operators.plugin_forward(precision, DEVICE) as forward:
        assert not (found := operators.faults(names, forward, dtype, DEVICE, 4)), (precision, found)
