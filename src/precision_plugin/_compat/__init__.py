"""Each place where a run reaches into torch's own machinery, one to a file.

A file has `GUARANTEE`, which says what users get from it, and `check()`, which tries it on a tiny case. If it replaces
functions of torch, it has `install()` too. `patching.py` runs the checks and shares the patches among runs.
"""
