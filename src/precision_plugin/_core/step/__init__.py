"""The step of an optimizer: skipped, run on the kernels, or left to its own code. Start with `steps.py`."""
