"""Parses arguments in the spellings that people and YAML files use, and explains what is wrong with invalid ones."""

import difflib
import functools
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast, get_args

from torch import Tensor

_F = TypeVar("_F", bound=Callable[..., Any])
Betas = tuple[float | Tensor, float | Tensor]


def _number(value: Any) -> float:
    """Return the value as a float, or NaN if it is a bool or not a number. NaN then fails every range check."""
    try:
        return math.nan if isinstance(value, bool) else float(value.detach() if isinstance(value, Tensor) else value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return math.nan


def parse_scale(name: str, value: object, also: str = "") -> float:
    if not 2.0**-100 <= (scale := _number(value)) <= 2.0**100:
        raise ValueError(
            f"{name}={value!r} is no valid scale. Pass {also}a positive, finite number "
            "(between 2**-100 and 2**100), such as 1024.0."
        )
    return scale


def parse_positive(name: str, value: object) -> float:
    if not 0 < (number := _number(value)) < math.inf:
        raise ValueError(f"{name}={value!r} is invalid. Pass a finite number above 0.")
    return number


def parse_not_negative(name: str, value: Any) -> Any:
    """Check that the value is 0 or more. A string becomes a float, and a number or a tensor is left as it is."""
    if not (number := _number(value)) >= 0:
        raise ValueError(f"{name}={value!r} is invalid. Pass a single number that is 0 or more.")
    return number if isinstance(value, str) else value


def parse_count(name: str, value: object) -> int:
    if not ((count := _number(value)) >= 1 and count.is_integer()):
        raise ValueError(f"{name}={value!r} is invalid. Pass a whole number that is 1 or more.")
    return int(count)


def parse_flag(name: str, value: object) -> bool:
    flag = {"true": True, "false": False, "1": True, "0": False}.get(str(value).strip().lower())
    if flag is None:
        raise ValueError(f"{name}={value!r} is invalid. Pass True or False.")
    return flag


def parse_bits(name: str, value: object, full: int) -> int:
    if (bits := _number(value)) not in (8, full):
        raise ValueError(f"{name}={value!r} is invalid. Pass 8 or {full}.")
    return int(bits)


def parse_state_bits(value: object) -> int:
    return parse_bits("state_bits", value, 32)


def _parse_betas(name: str, value: Any) -> tuple[Any, ...]:
    if isinstance(value, bool):
        raise TypeError("The third argument is betas, as in torch. Pass apex's bias_correction by keyword.")
    betas = value.strip("()[] ").split(",") if isinstance(value, str) else value
    if not isinstance(betas, Sequence) or len(betas) != 2 or not all(0 <= _number(beta) < 1 for beta in betas):
        raise ValueError(f"{name}={value!r} is invalid. Pass two numbers that are at least 0 and below 1.")
    return tuple(parse_not_negative(name, beta) for beta in betas)


_PARSERS: dict[object, Callable[[str, Any], Any]] = {
    **dict.fromkeys([bool, bool | None], parse_flag),
    **dict.fromkeys([float, float | None, float | Tensor], parse_not_negative),
    Betas: _parse_betas,
}


def refuse_unknown(owner: str, given: Sequence[str], function: Callable[..., Any]) -> None:
    known = inspect.signature(function).parameters
    for name in given:
        if name not in known and all(one.kind is not one.VAR_KEYWORD for one in known.values()):
            close = difflib.get_close_matches(name, known, n=1)
            advice = f"You probably mean {close[0]}" if close else f"It takes {', '.join(list(known)[1:])}"
            raise TypeError(f"{owner} has no argument {name}. {advice}.")


def named_errors(init: _F) -> _F:
    """Decorate a constructor, so that an unknown keyword's error names the user's class and the likely keyword."""

    @functools.wraps(init)
    def wrapper(self: object, *args: Any, **kwargs: Any) -> None:
        refuse_unknown(type(self).__name__, list(kwargs), init)
        init(self, *args, **kwargs)

    return cast(_F, wrapper)


def parsed(init: _F) -> _F:
    """Decorate a constructor, so that its flags, numbers and betas are first parsed according to their annotations."""
    signature = inspect.signature(init)

    @functools.wraps(init)
    def wrapper(self: object, *args: Any, **kwargs: Any) -> None:
        bound = signature.bind(self, *args, **kwargs)
        for name, value in bound.arguments.items():
            annotation = signature.parameters[name].annotation
            if annotation in _PARSERS and not (value is None and type(None) in get_args(annotation)):
                bound.arguments[name] = _PARSERS[annotation](name, value)
        init(*bound.args, **bound.kwargs)

    return named_errors(cast(_F, wrapper))
