"""Reads the manual."""

import re


def snippets(page, language="python"):
    """Whole programs are marked `python`, and fragments `py`."""
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S)
