"""How each parameter is stored during a run, and what user code sees of it. `weights.Weights` owns that state."""
