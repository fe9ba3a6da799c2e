"""Runs a script on the tests' device, which may be the simulated one: python tests/on_device.py SCRIPT [ARGUMENTS]."""

import runpy
import sys
from pathlib import Path

from support import devices  # noqa: F401

if __name__ == "__main__":
    del sys.argv[0]
    sys.path.insert(0, str(Path(sys.argv[0]).parent))
    runpy.run_path(sys.argv[0], run_name="__main__")
