"""How each parameter is stored during a run, and what user code sees of it. `weights.Weights` owns that state."""

from precision_plugin._half_weights import handlers  # noqa: F401  # this import fills the table of handlers
