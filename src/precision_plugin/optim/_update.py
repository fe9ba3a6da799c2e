"""Version 0.2 pickled its optimizers with this class."""

from typing import NamedTuple


class Storage(NamedTuple):
    state_bits: int
    stochastic: bool
    masters: bool
