"""Ordinary training programs, each written once and for no particular host or precision.

`ORDINARY` are those that the plugin has been tuned to. `HELD_OUT` show whether its speed carries over to others, so
they are of use only as long as nobody tunes to them. `HEAVY` are for the settings that save activation memory.
"""

from workloads import dense, gans, graphs, heavy, held_out, language, recommenders, reinforcement, sequences, vision
from workloads.program import Program, Workload, workloads_in

__all__ = ["ALL", "HEAVY", "HELD_OUT", "ORDINARY", "Program", "Workload"]

ORDINARY = workloads_in(graphs, sequences, dense, language, vision, gans, recommenders, reinforcement)
HELD_OUT = workloads_in(held_out)
HEAVY = workloads_in(heavy)
ALL = ORDINARY | HELD_OUT | HEAVY
