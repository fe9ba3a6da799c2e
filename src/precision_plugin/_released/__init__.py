"""Stubs for the private modules that the pickles of earlier releases name.

The package and `_core` search this folder too, so `_released/_tools/audit.py` is `precision_plugin._tools.audit`.
When you move a class or a function that a user's pickle may name, leave a stub here under its old path.
"""
