"""A part of an ATen graph that runs as one opslib kernel."""

import ctypes
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple
from weakref import ref

import numpy as np
import torch
from torch.fx import GraphModule, Node
from torch.nn import Parameter

from ..._arrays import Array, address_of
from ..._tensor_info import FLOAT32, TensorInfo
from .._forms import permute
from .._model import BoundModel, bound
from .._network import network_of
from .._passes import optimize
from .._values import Value, constant, placeholder
from .nodes import converted, example_of

_memcmp = ctypes.CDLL(None).memcmp
_memcmp.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t

# A weight that has changed on this many calls in a row is state, and is no longer prepared.
_CHANGES_OF_STATE = 3


class _Binding(NamedTuple):
    model: BoundModel
    # The weights as they were prepared, by position.
    copies: dict[int, Array]
    # These drop the binding when a parameter's memory goes.
    watchers: list[Any]


def _memory_order(x: Any) -> list[int]:
    """The axes by falling stride. Permuted so, a channels-last tensor is C-contiguous."""
    axes = list(range(x.ndim))
    return axes if x.is_contiguous() else sorted(axes, key=lambda axis: -x.stride(axis))


def _in_memory_order(x: Any, order: Sequence[int]) -> Array:
    return np.asarray(x.detach().resolve_neg().permute(order).contiguous().numpy())


def _holds(tensor: Any, order: Sequence[int], copy: Array) -> bool:
    # A tensor's version counter misses writes through `.data` and through NumPy.
    dense = tensor if tensor.is_contiguous() else tensor.permute(order).contiguous()
    return not _memcmp(dense.data_ptr(), address_of(copy), copy.nbytes)


class Part(torch.nn.Module):  # type: ignore[misc]
    """``weights`` are the positions of the inputs that are worth preparing."""

    def __init__(self, module: GraphModule, weights: Collection[int], backend: Any) -> None:
        super().__init__()
        self._nodes, self._weights, self._backend = list(module.graph.nodes), weights, backend
        self._inputs = [node for node in self._nodes if node.op == "placeholder"]
        self._orders = [_memory_order(example_of(node)) for node in self._inputs]
        self._results = self._nodes[-1].args[0]
        self._outputs = [self._results] if isinstance(self._results, Node) else self._results
        self._layouts = [
            (x.shape, x.stride(), _memory_order(x)) for x in map(example_of, self._outputs)
        ]
        # By the addresses of the parameters, since all the modules of one class share a graph.
        self._bindings: dict[tuple[int, ...], _Binding] = {}
        self._changes_in_a_row: Counter[int] = Counter()

    def _binding_for(self, tensors: Sequence[Any]) -> _Binding:
        parameters = [tensors[n] for n in self._weights if isinstance(tensors[n], Parameter)]
        key = tuple(x.data_ptr() for x in parameters)
        if (known := self._bindings.get(key)) is not None:
            changed = [
                n for n, x in known.copies.items() if not _holds(tensors[n], self._orders[n], x)
            ]
            self._changes_in_a_row = Counter({n: self._changes_in_a_row[n] + 1 for n in changed})
            if not changed:
                return known
        restless = {n for n, count in self._changes_in_a_row.items() if count >= _CHANGES_OF_STATE}
        restless |= set() if known is None else set(self._weights) - known.copies.keys()
        bindings = self._bindings
        watchers = [ref(x.untyped_storage(), lambda _: bindings.pop(key, None)) for x in parameters]
        bindings[key] = binding = _Binding(
            *self._bind(tensors, set(self._weights) - restless), watchers
        )
        return binding

    def forward(self, *tensors: Any) -> Any:
        model, copies, _ = self._binding_for(tensors)
        varying = (n for n in range(len(tensors)) if n not in copies)
        pack = {
            slot: _in_memory_order(tensors[n], self._orders[n])
            for slot, n in zip(model.inputs, varying, strict=True)
            if slot in model.kernel.infos
        }
        results = []
        for slot, (shape, strides, order) in zip(model.outputs, self._layouts, strict=True):
            results.append(torch.empty_strided(shape, strides, dtype=torch.float32, device="cpu"))
            pack[slot] = results[-1].permute(order).numpy()
        model.kernel.run_op(model.prepared, pack)
        return results[0] if isinstance(self._results, Node) else tuple(results)

    def _bind(
        self, tensors: Sequence[Any], weights: Collection[int]
    ) -> tuple[BoundModel, dict[int, Array]]:
        values: dict[Node, Value] = {}
        copies, inputs = {}, []
        for n, (node, order) in enumerate(zip(self._inputs, self._orders, strict=True)):
            array = _in_memory_order(tensors[n], order)
            if n in weights:
                copies[n] = array.copy()
                stored = constant(copies[n])
            else:
                inputs.append(stored := placeholder(node.name, TensorInfo(array.shape, FLOAT32)))
            values[node] = permute(stored, np.argsort(order).tolist())
        for node in self._nodes:
            if node.op == "call_function":
                values[node] = converted(node, values.__getitem__)
        pairs = zip(self._outputs, self._layouts, strict=True)
        outputs = optimize([permute(values[node], order) for node, (*_, order) in pairs])
        network = network_of(inputs, outputs, [node.name for node in self._outputs])
        kernel = self._backend.configure(network.graph, **network.infos)
        return bound(network, kernel, "torch.compile"), copies
