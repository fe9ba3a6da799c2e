"""How each parameter is stored during a run, and what user code sees of it. `owner.Weights` owns that."""
