"""Pickles of optimizers from version 0.2 name this class, so it must stay importable from here."""

from typing import NamedTuple


class Storage(NamedTuple):
    state_bits: int
    stochastic: bool
    masters: bool
