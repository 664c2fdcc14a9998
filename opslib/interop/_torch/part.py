"""A part of an ATen graph that runs as one opslib kernel."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.fx import GraphModule, Interpreter, Node, map_arg

from opslib._core.arrays import Array
from opslib._errors import OutOfRangeError
from .binding import Binder, Binding, Symbol
from .fallback import attempt
from .memory import Layout
from .nodes import form_of, name_of, only_restrides
from .report import Report
from .weights import KnownWeights, Weights

_MAX_BINDINGS, _MAX_LAYOUTS = 8, 256


class _Layouts(NamedTuple):
    # None for an input that is a size.
    inputs: list[Any]
    outputs: list[Layout]

    def describe(self, inputs: Sequence[Any]) -> bool:
        return all(x is None or x.describes(y) for x, y in zip(self.inputs, inputs, strict=True))

    @property
    def orders(self) -> object:
        return [[x and x.order for x in layouts] for layouts in self]


def _layouts_of(values: Sequence[Any]) -> list[Any]:
    return [Layout.of_tensor(x) if torch.is_tensor(x) else None for x in values]


class _TrialRun(Interpreter):  # type: ignore[misc]
    """PyTorch's own run of a part, which raises what eager mode raises and shows its strides.

    Fake tensors cannot serve for this: they skip some checks, and get some strides wrong.
    """

    converts = True

    def run_node(self, node: Node) -> Any:
        if name_of(node) == "as_strided":
            x, *_ = given = map_arg(node.args, self.env.__getitem__)
            self.converts &= only_restrides(given, x.shape, x.stride())
        return super().run_node(node)

    def layouts(self, inputs: Sequence[Any]) -> _Layouts | None:
        self.extra_traceback = False
        layouts = _Layouts(_layouts_of(inputs), _layouts_of(self.run(*inputs)))
        are_dense = all(x.is_dense and x.extent for x in layouts.outputs)
        return layouts if self.converts and are_dense else None


class Part(torch.nn.Module):  # type: ignore[misc]
    """Runs ``module`` as one kernel. ``weights`` are the positions of the inputs to prepare.

    ``caches`` maps the positions of results to those of the inputs that they may overwrite.
    PyTorch runs ``module`` itself on tensors that the kernel cannot take.
    """

    def __init__(
        self,
        module: GraphModule,
        symbols: Sequence[Symbol],
        weights: Collection[int],
        caches: Mapping[int, int],
        backend: Any,
        report: Report,
    ) -> None:
        super().__init__()
        self._module, self._symbols, self._report = module, symbols, report
        self._caches = caches
        self._binder, self._weights = Binder(module.graph, symbols, backend), KnownWeights(weights)
        inputs = module.graph.find_nodes(op="placeholder")
        self._forms = [
            [None if "size" in node.meta else form_of(node) for node in nodes]
            for nodes in (inputs, module.graph.output_node().args[0])
        ]
        # By the symbols' values. They are None where PyTorch runs the part.
        self._layouts: dict[tuple[int, ...], _Layouts | None] = {}
        # Whether a trial run has had the strides that tracing gave. Other sizes then need none.
        self._is_predictable = False
        # The latest view of each input, with its address and layout. A weight keeps its own.
        self._arrays: dict[int, tuple[int, Layout, Array]] = {}

    def forward(self, *inputs: Any) -> Any:
        values = tuple([inputs[symbol.position] for symbol in self._symbols])
        if (layouts := self._layouts_for(values, inputs)) is None:
            return self._module.forward(*inputs)
        binding = self._binding_for(
            values, layouts.orders, self._weights.current(inputs, layouts.inputs)
        )
        if (model := binding.model) is None:
            return self._module.forward(*inputs)
        pack = {slot: np.empty((values[n], 0), np.uint8) for slot, n in binding.tellers}
        alive, results, aligned = [], [], not model.kernel._signature.reads_unaligned
        for n, slot in binding.inputs.items():
            layout, known = layouts.inputs[n], self._arrays.get(n)
            alive.append(dense := layout.densified(inputs[n], aligned=aligned))
            address = dense.data_ptr()
            if known is None or known[0] != address or known[1] is not layout:
                self._arrays[n] = known = address, layout, layout.array_at(address)
            pack[slot] = known[2]
        for n, (slot, layout) in enumerate(zip(model.outputs, layouts.outputs, strict=True)):
            old = self._caches.get(n, -1)
            may_overwrite = (binding.inputs.get(old), slot) in binding.in_place
            if may_overwrite and layouts.inputs[old] == layout and layout.is_aligned(inputs[old]):
                # PyTorch's copy of a tensor into itself then costs nothing.
                y, pack[slot] = inputs[old], pack[binding.inputs[old]]
            else:
                y = torch.empty_strided(
                    layout.shape, layout.strides, dtype=layout.dtype, device="cpu"
                )
                pack[slot] = layout.array_at(y.data_ptr())
            results.append(y)
        try:
            model.kernel.run_op(model.prepared, pack)
        except OutOfRangeError:
            return self._module.forward(*inputs)
        return results

    def _layouts_for(self, values: tuple[int, ...], inputs: Sequence[Any]) -> _Layouts | None:
        if (layouts := self._layouts.get(values, ...)) is not ...:
            return layouts if layouts and layouts.describe(inputs) else None
        known = {symbol.name: value for symbol, value in zip(self._symbols, values, strict=True)}
        traced = _Layouts._make([x and x.layout_at(known) for x in side] for side in self._forms)
        if self._is_predictable and traced.describe(inputs):
            layouts = traced if all(x.is_dense and x.extent for x in traced.outputs) else None
        elif _Layouts(_layouts_of(inputs), []).describe(inputs):
            layouts = _TrialRun(self._module).layouts(inputs)
            self._is_predictable = layouts == traced
            if layouts is None and not self._layouts:
                self._report._leave("a part", "PyTorch gives its results gaps or overlaps")
        else:
            return None
        if len(self._layouts) >= _MAX_LAYOUTS:
            self._layouts.clear()
        self._layouts[values] = layouts
        return layouts

    def _binding_for(self, values: tuple[int, ...], orders: object, weights: Weights) -> Binding:
        found = next((x for x in weights.bindings if x.takes(values, orders)), None)
        found = found or attempt(lambda: self._binder.bind(values, orders, weights), self._report)
        found = found or Binding(None, values, orders)
        others = (x for x in weights.bindings if x is not found)
        weights.bindings = (found, *others)[:_MAX_BINDINGS]
        return found
