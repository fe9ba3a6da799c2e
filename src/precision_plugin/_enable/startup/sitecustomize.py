"""Enables the plugin as Python starts. `precision-plugin run` puts this folder first on PYTHONPATH.

Any Python that the command starts runs this file, even one that is old or does not have the plugin.
"""

import importlib
import os
import sys


def _run_the_hidden_file() -> None:
    """Python runs only the first `sitecustomize` that it finds, so the user's own is run from here."""
    sys.path[:] = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
    ours = sys.modules.pop(__name__)
    try:
        importlib.import_module(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)


def _enable() -> None:
    try:
        from precision_plugin._enable import environment, start
    except ImportError:
        return  # this is another program's Python; if it was meant to train, `run` reports that nothing did
    settings = environment.join()
    if settings:
        start(*settings)


try:
    _run_the_hidden_file()
finally:
    _enable()
