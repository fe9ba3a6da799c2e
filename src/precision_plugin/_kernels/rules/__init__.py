"""The update rules. Each is one entry here, and one formula in csrc/rules/."""

from precision_plugin._kernels.rules.adam import ADAM
from precision_plugin._kernels.rules.lamb import LAMB
from precision_plugin._kernels.rules.rule import Operands, Options, Rule
from precision_plugin._kernels.rules.sgd import SGD

RULES = (ADAM, SGD, LAMB)

__all__ = ["ADAM", "LAMB", "RULES", "SGD", "Operands", "Options", "Rule"]
