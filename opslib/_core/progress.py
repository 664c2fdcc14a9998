"""Lets a caller watch the steps of a kernel being compiled."""

from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from typing import Any

# Wraps the steps that a backend is about to go through, as tqdm does.
watcher: ContextVar[Callable[[Sequence[Any]], Iterable[Any]]] = ContextVar("watcher", default=iter)
