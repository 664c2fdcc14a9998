"""The few weights that are prepared: those of convolutions, and of the batch norms after them.

Folding and transforming those takes longer than a run, so each call checks their fingerprints. A
tensor's version counter would miss writes through ``.data`` and through NumPy. All other weights
are read where they lie, in each run, and so cannot be stale.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any
from weakref import ref

from torch import get_num_threads
from torch.fx import Graph, Node
from torch.nn import Parameter

from opslib._core.arrays import Array
from .._weights import SharedBuffers
from .fingerprints import Fingerprints
from .memory import Layout
from .nodes import is_view, name_of

# A weight that changes on this many calls in a row is treated as an ordinary input from then on.
_MAX_CHANGES = 3


def worth_preparing(graph: Graph) -> set[Node]:
    found = set()
    for node in graph.nodes:
        if name_of(node) in ("convolution", "_native_batch_norm_legit_no_training"):
            for operand in (x for x in node.args[1:] if isinstance(x, Node)):
                while is_view(operand):
                    operand = operand.args[0]
                found.add(operand)
    return found


@dataclass
class Weights:
    """One module's weights as they were prepared, by position, with what was bound to them."""

    copies: dict[int, Array]
    layouts: dict[int, Layout]
    fingerprints: Fingerprints | None
    # Weak references that drop all this when a parameter's storage is freed.
    watchers: list[Any]
    shared: SharedBuffers = field(default_factory=SharedBuffers)
    # The latest comes first. The tuple is replaced whole, so readers need no lock.
    bindings: tuple[Any, ...] = ()

    def changed_in(self, inputs: Sequence[Any], layouts: Sequence[Any]) -> list[int]:
        if self.fingerprints is None:
            return []
        changed = [n for n, layout in self.layouts.items() if layouts[n] != layout]
        if not changed:
            dense = [layouts[n].densified(inputs[n]) for n in self.copies]
            found = self.fingerprints.changed_at([x.data_ptr() for x in dense])
            changed = [n for position, n in enumerate(self.copies) if position in found]
        return changed


class KnownWeights:
    """Keyed by the parameters' storages, since all the modules of one class share a graph."""

    def __init__(self, positions: Collection[int]) -> None:
        self._positions = positions
        self._known: dict[object, Weights] = {}
        self._changes_in_a_row: Counter[int] = Counter()

    def current(self, inputs: Sequence[Any], layouts: Sequence[Any]) -> Weights:
        parameters = [inputs[n] for n in self._positions if isinstance(inputs[n], Parameter)]
        key = tuple([(x.untyped_storage()._cdata, x.storage_offset()) for x in parameters])
        positions = set(self._positions)
        if (known := self._known.get(key)) is not None:
            changed = known.changed_in(inputs, layouts)
            self._changes_in_a_row = Counter({n: self._changes_in_a_row[n] + 1 for n in changed})
            if not changed:
                return known
            positions = set(known.copies)
        positions -= {n for n, count in self._changes_in_a_row.items() if count >= _MAX_CHANGES}
        dense = {n: layouts[n].densified(inputs[n]) for n in positions}
        copies = {n: layouts[n].array_at(x.data_ptr()).copy() for n, x in dense.items()}
        by_key = self._known
        watchers = [ref(x.untyped_storage(), lambda _: by_key.pop(key, None)) for x in parameters]
        prints = Fingerprints([*copies.values()], get_num_threads()) if copies else None
        by_key[key] = weights = Weights(copies, {n: layouts[n] for n in copies}, prints, watchers)
        return weights
