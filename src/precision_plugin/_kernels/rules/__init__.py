"""The update rules. Each has one `Rule` in this package, and one formula for the kernels in csrc/rules/."""

from precision_plugin._kernels.rules.adagrad import ADAGRAD
from precision_plugin._kernels.rules.adam import ADAM
from precision_plugin._kernels.rules.lamb import LAMB
from precision_plugin._kernels.rules.lion import LION
from precision_plugin._kernels.rules.novograd import NOVOGRAD
from precision_plugin._kernels.rules.rule import SEED, Group, Operands, Options, Rule, State, with_random_bits
from precision_plugin._kernels.rules.sgd import SGD

RULES = (ADAM, SGD, LAMB, LION, ADAGRAD, NOVOGRAD)

__all__ = [
    "ADAGRAD", "ADAM", "LAMB", "LION", "NOVOGRAD", "RULES", "SEED", "SGD", "Group", "Operands", "Options", "Rule",
    "State", "with_random_bits",
]  # fmt: skip
