"""An optimizer's step: skipped, run on the kernels, or left to the optimizer's own code. `owner.Steps` owns it."""
