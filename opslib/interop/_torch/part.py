"""A part of an ATen graph that runs as one opslib kernel."""

import ctypes
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple
from weakref import ref

import numpy as np
import torch
from torch.fx import GraphModule, Interpreter, Node
from torch.nn import Parameter

from opslib._core.arrays import Array, address_of
from opslib._core.tensor_info import FLOAT32, TensorInfo
from opslib._errors import ModelError
from .._bound import BoundModel, bound
from .._ir.forms import permute
from .._ir.network import network_of
from .._ir.values import Value, constant, placeholder
from .._passes import optimize
from .fallback import attempt
from .memory import Layout
from .nodes import converted, name_of, only_restrides

_memcmp = ctypes.CDLL(None).memcmp
_memcmp.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t

# A weight that changes on this many calls in a row is treated as an ordinary input from then on.
_MAX_CHANGES = 3


class _Layouts(NamedTuple):
    inputs: list[Layout]
    outputs: list[Layout]


class _Binding(NamedTuple):
    # None if opslib cannot compile the part with these weights.
    model: BoundModel | None
    # The weights as they were prepared, by position.
    copies: dict[int, Array]
    # Weak references that drop the binding when a parameter's storage is freed.
    watchers: list[Any]


def _is_unchanged(tensor: Any, layout: Layout, copy: Array) -> bool:
    # A tensor's version counter misses writes through `.data` and through NumPy.
    dense = layout.densified(tensor)
    return not _memcmp(dense.data_ptr(), address_of(copy), copy.nbytes)


class _TrialRun(Interpreter):  # type: ignore[misc]
    """PyTorch's own run of a part, which raises what eager mode raises and shows its strides.

    Fake tensors cannot serve for this: they skip some checks, and get some strides wrong.
    """

    converts = True

    def run_node(self, node: Node) -> Any:
        if name_of(node) == "as_strided":
            self.converts &= only_restrides(node, self.env[node.args[0]])
        return super().run_node(node)

    def layouts(self, tensors: Sequence[Any]) -> _Layouts | None:
        self.extra_traceback = False
        results = self.run(*tensors)
        layouts = _Layouts([*map(Layout.of, tensors)], [*map(Layout.of, results)])
        are_dense = all(x.is_dense for x in layouts.outputs)
        return layouts if self.converts and are_dense else None


class Part(torch.nn.Module):  # type: ignore[misc]
    """Runs ``module`` as one kernel. ``weights`` are the positions of the inputs to prepare.

    PyTorch runs ``module`` itself on tensors that the kernel cannot take.
    """

    def __init__(self, module: GraphModule, weights: Collection[int], backend: Any) -> None:
        super().__init__()
        self._module, self._weights, self._backend = module, weights, backend
        self._had_trial_run = False
        self._layouts: _Layouts | None = None
        # Keyed by the parameters' storages, since all the modules of one class share a graph.
        self._bindings: dict[object, _Binding] = {}
        self._changes_in_a_row: Counter[int] = Counter()

    def forward(self, *tensors: Any) -> Any:
        if not self._had_trial_run and all(Layout.of(x).describes(x) for x in tensors):
            self._layouts = _TrialRun(self._module).layouts(tensors)
            self._had_trial_run = True
        layouts = self._layouts
        if layouts is None or not all(map(Layout.describes, layouts.inputs, tensors)):
            return self._module.forward(*tensors)
        model, copies, _ = self._binding_for(tensors, layouts)
        if model is None:
            return self._module.forward(*tensors)
        varying = (n for n in range(len(tensors)) if n not in copies)
        pack = {
            slot: layouts.inputs[n].array_of(tensors[n])
            for slot, n in zip(model.inputs, varying, strict=True)
            if slot in model.kernel.infos
        }
        results = []
        for slot, layout in zip(model.outputs, layouts.outputs, strict=True):
            y = torch.empty_strided(layout.shape, layout.strides, dtype=torch.float32, device="cpu")
            pack[slot] = layout.array_of(y)
            results.append(y)
        model.kernel.run_op(model.prepared, pack)
        return results

    def _binding_for(self, tensors: Sequence[Any], layouts: _Layouts) -> _Binding:
        parameters = [tensors[n] for n in self._weights if isinstance(tensors[n], Parameter)]
        key = tuple([(x.untyped_storage()._cdata, x.storage_offset()) for x in parameters])
        inputs = layouts.inputs
        if (known := self._bindings.get(key)) is not None:
            changed = [
                n for n, x in known.copies.items() if not _is_unchanged(tensors[n], inputs[n], x)
            ]
            self._changes_in_a_row = Counter({n: self._changes_in_a_row[n] + 1 for n in changed})
            if not changed:
                return known
        changing = {n for n, count in self._changes_in_a_row.items() if count >= _MAX_CHANGES}
        changing |= set() if known is None else set(self._weights) - known.copies.keys()
        copies = {n: inputs[n].array_of(tensors[n]).copy() for n in set(self._weights) - changing}
        bindings = self._bindings
        watchers = [ref(x.untyped_storage(), lambda _: bindings.pop(key, None)) for x in parameters]
        model = attempt(lambda: self._bind(layouts, copies))
        bindings[key] = binding = _Binding(model, copies, watchers)
        return binding

    @np.errstate(all="ignore")
    def _bind(self, layouts: _Layouts, weights: dict[int, Array]) -> BoundModel:
        *nodes, end = self._module.graph.nodes
        values: dict[Node, Value] = {}
        inputs = []
        for n, (node, layout) in enumerate(zip(nodes, layouts.inputs, strict=False)):
            if n in weights:
                stored = constant(weights[n])
            else:
                info = TensorInfo(layout.permuted_shape, FLOAT32)
                inputs.append(stored := placeholder(node.name, info))
            values[node] = permute(stored, np.argsort(layout.order).tolist())
        for node in nodes[len(layouts.inputs) :]:
            values[node] = converted(node, values.__getitem__)
        pairs = [(values[node], x) for node, x in zip(end.args[0], layouts.outputs, strict=True)]
        if any(value.shape != layout.shape for value, layout in pairs):
            raise ModelError("a result's shape is not the one that PyTorch gives it")
        outputs = optimize([permute(value, layout.order) for value, layout in pairs])
        network = network_of(inputs, outputs, [node.name for node in end.args[0]])
        kernel = self._backend.configure(network.graph, **network.infos)
        return bound(network, kernel, "torch.compile")
