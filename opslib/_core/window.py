"""Windows: the ranges of independent work that a kernel can be asked to run."""

from dataclasses import dataclass
from itertools import pairwise

from opslib._pickling import Pickled
from .arguments import integer_in, parse
from .tensor_info import set_fields

_LARGEST = 2**63 - 1


@dataclass(frozen=True)
class Window(Pickled):
    """The units from ``start`` up to ``stop``. Each unit writes its own part of the outputs."""

    start: int
    stop: int

    def __post_init__(self) -> None:
        start = parse("Window", "start", integer_in(0, _LARGEST), self.start)
        stop = parse("Window", "stop", integer_in(start, _LARGEST), self.stop)
        set_fields(self, start=start, stop=stop)

    def __len__(self) -> int:
        return self.stop - self.start

    def split(self, n: int) -> tuple["Window", ...]:
        """At most ``n`` non-empty parts of nearly equal size, which together are this window."""
        parts = min(parse("Window.split", "n", integer_in(1, _LARGEST), n), len(self))
        edges = [self.start + len(self) * part // max(parts, 1) for part in range(parts + 1)]
        return tuple(Window(start, stop) for start, stop in pairwise(edges))
