"""What every run needs: the engine, the backward, the step, overflows, buffers, ranks and the saved state.

The core imports no add-on. It meets them through the base classes in `add_ons.py`, `Backwards` and `BackwardState`.
"""

from pathlib import Path

__path__.append(str(Path(__file__).parents[1] / "_released" / "_core"))  # for the pickles of versions 0.1 and 0.2
