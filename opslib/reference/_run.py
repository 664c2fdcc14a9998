"""Finds an operator's reference and runs it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from opslib import ops
from opslib._core.arguments import refusal
from opslib._core.arrays import Array, as_array
from opslib._core.dims import dims_of, resolve_kernel, with_sizes
from opslib._core.operator import Infos, Operator, Request, name_of
from opslib._core.pack_checks import Signature
from opslib._core.sizes import evaluated
from opslib._core.tensor_info import TensorInfo, info_at, packed
from ._values import Value, reference_for


def run(op: Operator, inputs: Mapping[str, Any], /, **infos: Request) -> dict[str, Array]:
    """The outputs of ``op`` by slot. An input needs an info only if it is quantized."""
    if not isinstance(inputs, Mapping):
        raise refusal("run", "inputs", "a mapping from slot name to array", type(inputs))
    described = {slot: TensorInfo.of(tensor) for slot, tensor in inputs.items()}
    resolved = resolve_kernel(op, described | infos)
    arrays = {slot: np.array(as_array(tensor), order="C") for slot, tensor in inputs.items()}
    dense = {slot: packed(info) for slot, info in resolved.items()}
    wanted = {slot: info for slot, info in dense.items() if slot not in op._slots.outputs}
    signature = Signature(name_of(op), wanted, (), (), 0)
    signature.check(signature.merge([arrays]))
    if dims_of(dense):
        sizes = replace(signature, infos=dense).sizes(arrays)
        op = with_sizes(op, lambda size: evaluated(size, sizes))
        dense = {slot: info_at(info, sizes) for slot, info in dense.items()}
    return evaluate(op, dense, arrays)


def evaluate(op: Operator, infos: Infos, inputs: Mapping[str, Array]) -> dict[str, Array]:
    slots = op._slots.outputs
    arguments = {s: Value(inputs[s], info) if s in inputs else info for s, info in infos.items()}
    with np.errstate(all="ignore"):
        results = reference_for.of(op)(op, **arguments)
    arrays = results if isinstance(results, tuple) else (results,)
    return {slot: np.array(array, order="C") for slot, array in zip(slots, arrays, strict=True)}


@reference_for(ops.Graph)
def _graph(graph: ops.Graph, /, **slots: Value | TensorInfo) -> tuple[Array, ...]:
    infos = {slot: x.info if isinstance(x, Value) else x for slot, x in slots.items()}
    arrays = {slot: x.stored for slot, x in slots.items() if isinstance(x, Value)}
    for node, node_infos in graph._resolved(infos):
        inputs = {slot: arrays[name] for slot, name in node.names if name in arrays}
        results = evaluate(node.op, node_infos, inputs)
        arrays |= {name: results[slot] for slot, name in node.names if slot in results}
    return tuple(arrays[name] for _, name in graph.outputs)
