"""The places where a run reaches into torch's own machinery. Each such patch has a file of its own.

The file has `GUARANTEE`, which says what users get from the patch, and `check()`, which tries the patch on a tiny case.
If the patch replaces functions of torch, the file has `install()` too. `patching.py` runs the checks and shares the
patches among runs.
"""
