"""The task of anything that loops or branches."""

from collections.abc import Callable
from dataclasses import dataclass

from ..tensors import Tensor


@dataclass(frozen=True)
class Nested:
    """``lower(plan, **tensors)`` adds its tasks to a backend's plan, with jumps among them.

    So a graph's passes see it as one task, and move nothing into or out of a loop or a branch.
    """

    lower: Callable[..., None]
    names: tuple[str, ...]
    sources: tuple[Tensor, ...]
    dst: tuple[Tensor, ...]
