"""Every use of a private name of torch or of a host, so that their new releases need checking in only one place."""

import functools
import pkgutil
from typing import Any

TESTED = "torch 2.11 to 2.16, with Lightning 2.6"


@functools.cache
def private(name: str) -> Any:
    """Look up `module:attribute` when it is first needed."""
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        raise ImportError(
            f"precision-plugin needs {name.replace(':', '.')}, which the installed version no longer has. "
            f"Upgrade precision-plugin, or use {TESTED}."
        ) from error
