"""A part's graph as one kernel, in which as many of its symbols as possible are Dims."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch.fx import Graph, Node

from opslib._core.sizes import Dim, dims_in, evaluated
from opslib._core.tensor_info import UINT8, TensorInfo
from opslib.cpu._runtime.kernel import CpuKernel
from .._bound import BoundModel, bound
from .._ir.forms import permute
from .._ir.network import network_of
from .._ir.values import Value, constant, placeholder
from .._passes import optimize
from .._ranges import Choice, widest
from .nodes import converted, form_of
from .symbols import value_at
from .weights import Weights

# A Dim has room for this many times its first value, and for no less than this.
_HEADROOM, _LEAST_ROOM = 64, 4096


class Symbol(NamedTuple):
    """One of Dynamo's, with its position among a part's inputs and the range that guards allow."""

    name: Any
    position: int
    low: float
    high: float


class Binding(NamedTuple):
    # None if opslib cannot compile the part at these very sizes.
    model: BoundModel | None
    # What stands for each symbol: an int, a Dim or an expression of the other Dims.
    sizes: tuple[int, ...]
    # The order in memory of the axes of each tensor, be it an input or a result.
    orders: object
    # The slot of each input that is read, by its position.
    inputs: Mapping[int, str] = {}
    # Each empty tensor that tells a Dim's value, with its position among the symbols.
    tellers: Sequence[tuple[str, int]] = ()
    in_place: Collection[tuple[str, str]] = ()

    def takes(self, values: tuple[int, ...], orders: object) -> bool:
        known: dict[Any, int] = {self.sizes[n]: values[n] for _, n in self.tellers}
        return (
            orders == self.orders
            and all(dim.min <= value <= dim.max for dim, value in known.items())
            and all(evaluated(x, known) == n for x, n in zip(self.sizes, values, strict=True))
        )


class Binder:
    def __init__(self, graph: Graph, symbols: Sequence[Symbol], backend: Any) -> None:
        self._graph, self._symbols, self._backend = graph, symbols, backend
        # The names of the symbols that are known not to be able to vary.
        self._fixed: set[str] = set()

    @np.errstate(all="ignore")
    def bind(self, values: Sequence[int], orders: Any, weights: Weights) -> Binding:
        own = [self._dim_for(*pair) for pair in zip(self._symbols, values, strict=True)]
        varying = {x: value for x, value in zip(own, values, strict=True) if isinstance(x, Dim)}
        inputs = self._graph.find_nodes(op="placeholder")
        shapes = (form_of(x).shape for x in inputs if "size" not in x.meta)
        firsts = {str(shape[0]) for shape in shapes if len(shape) > 1}

        def attempt(choice: Choice) -> Binding:
            return self._bound(tuple(evaluated(x, dict(choice)) for x in own), orders, weights)

        return widest(attempt, varying, [x for x in varying if x.name in firsts], self._fixed)

    def _dim_for(self, symbol: Symbol, value: int) -> int:
        if not 0 < value < 2**31 // _HEADROOM:
            return value
        high = min(symbol.high, max(_HEADROOM * value, _LEAST_ROOM))
        low = min(max(symbol.low, 1), value)
        return Dim(str(symbol.name), min=int(low), max=int(max(high, value)))

    def _bound(self, sizes: tuple[int, ...], orders: Any, weights: Weights) -> Binding:
        known = {symbol.name: size for symbol, size in zip(self._symbols, sizes, strict=True)}
        (input_orders, output_orders), (*nodes, end) = orders, self._graph.nodes
        values: dict[Node, Any] = {}
        inputs: dict[Value, int] = {}
        for n, (node, order) in enumerate(zip(nodes, input_orders, strict=False)):
            if "size" in node.meta:
                values[node] = value_at(node.meta["size"], known)
                continue
            if n in weights.copies:
                stored = constant(weights.copies[n])
            else:
                info = form_of(node).info_at(known)
                permuted = TensorInfo([info.shape[axis] for axis in order], info.dtype)
                inputs[stored := placeholder(node.name, permuted)] = n
            values[node] = permute(stored, np.argsort(order).tolist())
        for node in nodes[len(input_orders) :]:
            values[node] = converted(node, values.__getitem__, known)
        results = zip(end.args[0], output_orders, strict=True)
        outputs = optimize([permute(values[node], order) for node, order in results])

        places: Mapping[Dim, int] = {dim: sizes.index(dim) for dim in dims_in(sizes)}
        tellers = [placeholder(dim.name, TensorInfo((dim, 0), UINT8)) for dim in places]
        names = [node.name for node in end.args[0]]
        network = network_of([*inputs, *tellers], outputs, names, kept=tellers)
        kernel = self._backend.configure(network.graph, **network.infos)
        if isinstance(kernel, CpuKernel):
            # Weights that are mapped from a safetensors file may start at any byte.
            kernel._read_unaligned()
        slots = zip(network.inputs, inputs.values(), strict=False)
        return Binding(
            bound(network, kernel, "torch.compile", weights.shared),
            sizes,
            orders,
            {n: slot for slot, n in slots if slot in kernel.infos},
            [*zip(network.inputs[len(inputs) :], places.values(), strict=True)],
            frozenset(kernel.in_place),
        )
