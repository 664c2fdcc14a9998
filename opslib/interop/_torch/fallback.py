"""Compiling that may fail without harm, since PyTorch can always run the operators instead."""

import threading
from collections.abc import Callable
from typing import TypeVar

from .report import Report

_T = TypeVar("_T")


def attempt(build: Callable[[], _T], report: Report) -> _T | None:
    """The result of ``build``, or None if it raises.

    It runs on a thread of its own. A signal handler therefore never finds a compiler's lock held
    by the code that it interrupted, and what it raises is not caught.
    """
    results: list[_T] = []

    def work() -> None:
        try:
            results.append(build())
        except Exception as error:
            report._leave("a part", f"opslib could not compile it: {error!r}")

    thread = threading.Thread(target=work, name="opslib-compile")
    try:
        thread.start()
    except RuntimeError:  # Python starts no thread while it shuts down.
        work()
    else:
        thread.join()
    return results[0] if results else None
