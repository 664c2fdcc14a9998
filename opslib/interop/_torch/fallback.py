"""Compiling that may fail without harm, since PyTorch can always run the operators instead."""

import logging
import threading
from collections.abc import Callable
from typing import TypeVar

_T = TypeVar("_T")

log = logging.getLogger("opslib.interop.torch")


def attempt(build: Callable[[], _T]) -> _T | None:
    """The result of ``build``, or None if it raises.

    It runs on a thread of its own. A signal handler therefore never finds fake tensors switched on
    or a compiler's lock held by the code that it interrupted, and what it raises is not caught.
    """
    results: list[_T] = []

    def work() -> None:
        try:
            results.append(build())
        except Exception:
            log.info("PyTorch runs what opslib could not compile", exc_info=True)

    thread = threading.Thread(target=work, name="opslib-compile")
    try:
        thread.start()
    except RuntimeError:  # Python starts no thread while it shuts down.
        work()
    else:
        thread.join()
    return results[0] if results else None
