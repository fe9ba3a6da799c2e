"""Checks the arguments of `enable` before any Trainer is built, and reads them from the command line."""

import inspect
import re
from collections.abc import Sequence
from typing import Any, get_args

from precision_plugin._arguments import refuse_unknown
from precision_plugin._engine import new_engine
from precision_plugin._hosts.lightning.base import PluginBase
from precision_plugin._policy import make_policy

_WORDS = {
    **dict.fromkeys(["true", "yes", "on"], True),
    **dict.fromkeys(["false", "no", "off"], False),
    **dict.fromkeys(["none", "null"]),
}


def check(precision: object, arguments: dict[str, Any]) -> None:
    refuse_unknown("The plugin", list(arguments), PluginBase.__init__)
    new_engine(make_policy(precision, **arguments, awaits_host=True, chosen="32-true"))


def _value(text: str) -> Any:
    """Read a word or a power of two. The plugin's own checks read other numbers from their text."""
    power = re.fullmatch(r"2(?:\*\*|\^)(-?\d{1,3})", text)
    return 2.0 ** int(power[1]) if power else _WORDS.get(text.lower(), text)


def from_command_line(precision: str | None, settings: Sequence[str]) -> tuple[str | None, dict[str, Any]]:
    """Return the checked precision and arguments that `--precision` and each `--set NAME=VALUE` stand for."""
    parameters = inspect.signature(PluginBase).parameters
    arguments: dict[str, Any] = {}
    for setting in settings:
        name, has_value, text = (part.strip(" '\"") for part in setting.partition("="))
        name = name.replace("-", "_")
        refuse_unknown("The plugin", [name], PluginBase.__init__)
        kinds = get_args(parameters[name].annotation) or [parameters[name].annotation]
        if not text and (has_value or bool not in kinds):
            raise ValueError(f"--set {setting} has no value. Write --set {name}=VALUE, without spaces.")
        if Sequence[str] in kinds and _value(text) is not None:
            # The brackets of a list go, and those of a pattern such as blocks.[01] stay.
            items = text[1:-1] if text[0] + text[-1] in ("[]", "()") else text
            arguments[name] = [*(arguments.get(name) or ()), *re.findall(r"[^\s,'\"]+", items)]
        else:
            arguments[name] = _value(text) if has_value else True
    if "precision" in arguments and precision is not None:
        raise ValueError("The precision is named twice. Keep --precision, and drop --set precision=.")
    precision = arguments.pop("precision", precision)
    check(precision, arguments)
    return precision, arguments
