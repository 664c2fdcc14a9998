"""The reference of an operator that a user wrote: its own, or else that of its expansion."""

import numpy as np

from opslib import ops
from opslib._core.arrays import Array
from opslib._core.operator import name_of
from opslib._core.tensor_info import TensorInfo
from opslib._errors import ConfigError
from ._run import evaluate
from ._values import Value, reference_for


@reference_for(ops.CustomOperator)
def custom(op: ops.CustomOperator, /, **slots: Value | TensorInfo) -> tuple[Array, ...]:
    infos = {slot: x.info if isinstance(x, Value) else x for slot, x in slots.items()}
    arrays = {slot: x.stored for slot, x in slots.items() if isinstance(x, Value)}
    if op._defines("reference"):
        # It gets copies, since it may well work in place.
        given = {slot: arrays[slot].copy() if slot in arrays else None for slot in op._slots.inputs}
        results = op._by_output("reference", op.reference(**given))
    elif graph := op._expansion(infos):
        used = {slot: infos[slot] for slot in graph._slots.inputs + graph._slots.outputs}
        results = evaluate(graph, used, arrays)
    else:
        raise ConfigError(f"{name_of(op)}: it defines neither reference nor expand")
    for slot, result in results.items():
        if np.shape(result) != infos[slot].shape:
            name, expected = f"the reference's {slot}", f"of shape {infos[slot].shape}"
            raise op._error(name, expected=expected, got=np.shape(result))
    return tuple(np.asarray(results[slot]).astype(infos[slot].dtype) for slot in op._slots.outputs)
