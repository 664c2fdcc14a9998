"""What a compiled function leaves to PyTorch, and why."""

import logging
import re
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from torch.fx import Node

log = logging.getLogger("opslib.interop.torch")


class Left(NamedTuple):
    """``what`` is an operator's name, "a part" or "a graph". ``source`` is a file and a line."""

    what: str
    reason: str
    source: str = ""


@dataclass
class Report:
    """The ``graphs`` that Dynamo has made, the ``parts`` of them that opslib runs, and the rest."""

    graphs: int = 0
    parts: int = 0
    left: list[Left] = field(default_factory=list)

    def _leave(self, what: str, reason: object, source: str = "") -> None:
        log.info("PyTorch runs %s: %s", what, reason)
        self.left.append(Left(what, str(reason), source))

    def _leave_node(self, node: Node, reason: str) -> None:
        places = re.findall(r'File "(.*?)", line (\d+)', node.meta.get("stack_trace") or "")
        self._leave(str(node.target), reason, ":".join(places[-1]) if places else "")

    def __str__(self) -> str:
        lines = [f"{self.graphs} graphs, with {self.parts} parts for opslib"]
        for (what, reason, source), count in Counter(self.left).items():
            lines.append(f"PyTorch runs {count} x {what}: {reason}" + f" ({source})" * bool(source))
        return "\n".join(lines)
