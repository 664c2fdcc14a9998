"""Parsers that turn arguments, as people type them, into one canonical form."""

import math
import numbers
import operator
import os
import re
import reprlib
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from opslib._errors import ConfigError, VaryingSizeError, listing

T = TypeVar("T")
Parser = Callable[[Any], T]

FLOAT32_MAX = float(np.finfo(np.float32).max)
# A range or a broadcast array can stand for more items than memory holds.
_MAX_ITEMS = 2**24


class ExpectedError(Exception):
    """Raised by a parser, with a description of what it takes."""


def refusal(owner: str, name: str, expected: str, got: object) -> ConfigError:
    shown = reprlib.repr(got) if isinstance(got, list | str | int) else repr(got)
    return ConfigError(f"{owner}: {name} must be {expected}, got {shown}")


def parse(owner: str, name: str, parser: Parser[T], value: object) -> T:
    try:
        return parser(value)
    except ExpectedError as error:
        raise refusal(owner, name, str(error), value) from None
    except VaryingSizeError as error:
        error.args = refusal(owner, name, "free of sizes that vary", value).args
        raise


def is_sequence(value: object) -> bool:
    if isinstance(value, np.ndarray):
        return value.ndim > 0
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)


def _unwrapped(value: Any) -> Any:
    return value[()] if isinstance(value, np.ndarray) and value.ndim == 0 else value


def integer(value: Any) -> int:
    if isinstance(value, bool):
        raise ExpectedError("an integer")
    try:
        result = operator.index(value)
    except VaryingSizeError:
        raise
    except TypeError:
        raise ExpectedError("an integer") from None
    if result.bit_length() > 63:
        raise ExpectedError("an integer of at most 63 bits")
    return result


def integer_in(low: int, high: int) -> Parser[int]:
    def parser(value: Any) -> int:
        if not low <= integer(value) <= high:
            raise ExpectedError(f"an integer from {low} to {high}")
        return integer(value)

    return parser


positive = integer_in(1, 2**31 - 1)
non_negative = integer_in(0, 2**31 - 1)


def number(value: Any) -> int | float:
    """Any real number, NaN included. Integers stay exact."""
    value = _unwrapped(value)
    if isinstance(value, numbers.Integral | np.bool_) and abs(int(value)) < 2**64:
        return int(value)
    if isinstance(value, float | np.floating):
        return float(value)
    raise ExpectedError("a number")


def bound(value: Any) -> float:
    """A number rounded to float32, which is what kernels compute with; it may be infinite."""
    with np.errstate(over="ignore"):
        result = float(np.float32(number(value)))
    if math.isnan(result):
        raise ExpectedError("a number other than NaN")
    return result


def finite(value: Any) -> float:
    if math.isinf(result := bound(value)):
        raise ExpectedError("a finite float32 number")
    return result


def positive_finite(value: Any) -> float:
    if not 0 < (result := bound(value)) < math.inf:
        raise ExpectedError("a positive finite float32 number")
    return result


def boolean(value: Any) -> bool:
    value = _unwrapped(value)
    if isinstance(value, int | np.integer | np.bool_) and value in (0, 1):
        return bool(value)
    raise ExpectedError("True or False")


def choice(options: Iterable[str]) -> Parser[str]:
    """One of ``options``, whatever its case and punctuation: "AVX-512" is "avx512"."""

    def letters(text: str) -> str:
        return re.sub(r"[\s_-]", "", text.lower())

    by_letters = {letters(option): option for option in options}

    def parser(value: Any) -> str:
        if isinstance(value, str) and letters(value) in by_letters:
            return by_letters[letters(value)]
        raise ExpectedError(f"one of {listing(by_letters.values(), most=len(by_letters))}")

    return parser


def file_path(value: Any) -> Path:
    """Expands a path as a shell does: ``~name`` is a home folder only if there is such a user."""
    if not isinstance(value, str | os.PathLike):
        raise ExpectedError("a path")
    return Path(os.path.expanduser(value))


def optional(parser: Parser[T]) -> Parser[T | None]:
    return lambda value: None if value is None else parser(value)


def several(parser: Parser[T], count: int | None = None) -> Parser[tuple[T, ...]]:
    """A sequence of items. A lone item stands for ``count`` equal ones, or for one."""

    def parse_all(value: Any) -> tuple[T, ...]:
        if (
            isinstance(value, range | np.ndarray)
            and is_sequence(value)
            and len(value[_MAX_ITEMS:][:1])
        ):
            raise ExpectedError(f"at most {_MAX_ITEMS} items long")
        try:
            items = tuple(map(parser, value if is_sequence(value) else [value] * (count or 1)))
        except ExpectedError as error:
            raise ExpectedError(f"{error}, or a sequence of {count or 'those'}") from None
        if count not in (None, len(items)):
            raise ExpectedError(f"one value, or a sequence of {count}")
        return items

    return parse_all


def short(value: object) -> str:
    """``repr``, but a float32 value prints as it was typed: 0.1, not 0.10000000149011612."""
    if isinstance(value, float) and abs(value) <= FLOAT32_MAX and float(np.float32(value)) == value:
        return str(np.float32(value))
    if isinstance(value, np.dtype):
        return repr(value.name)
    if isinstance(value, tuple):
        return f"({', '.join(map(short, value))}{',' if len(value) == 1 else ''})"
    return repr(value)
