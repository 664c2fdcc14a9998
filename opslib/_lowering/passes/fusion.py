"""Element-wise tasks, fused into the task that feeds them.

Formulas are composed whole, with the rounding in between, so fusion changes no byte of a result.
That is how a bias, a residual sum or an activation joins a product, whatever its types.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from opslib._core.arrays import Array
from opslib._core.tensor_info import HALVES
from ..ir.formulas.tracing import Expr, Formula, cost, trace
from ..ir.strides import without_leading_ones
from ..ir.tasks.blocks import BlockProduct
from ..ir.tasks.elementwise import Map
from ..ir.tasks.normalization import Standardization
from ..ir.tasks.products import Epilogue, Product
from ..ir.tensors import Tensor
from .task_list import Entry, TaskList

# Beyond these, a fused loop runs out of registers.
_MAX_OPERANDS = 8
_MAX_COST = 120

Operand = Tensor | Array


def fuse_maps(tasks: TaskList) -> None:
    for entry in list(tasks.entries.values()):
        while isinstance(entry.task, Map) and any(
            _fuse(tasks, producer, entry) for producer in _producers(tasks, entry)
        ):
            pass


def _producers(tasks: TaskList, consumer: Entry) -> list[Entry]:
    """The tasks that feed only ``consumer``. Maps come first, since any other ends the fusing."""
    producers = {
        writer
        for tensor in consumer.reads
        if tasks.readers[tensor.buffer] == {consumer}
        for writer in tasks.writers[tensor.buffer]
        if type(writer.task) in _INTO
        and len(writer.writes) == 1
        and tasks.is_private(writer.task.dst)
        and writer.is_packing == consumer.is_packing
    }
    return sorted(producers, key=lambda entry: (not isinstance(entry.task, Map), -entry.position))


def _fuse(tasks: TaskList, producer: Entry, consumer: Entry) -> bool:
    between, after = producer.task.dst, consumer.task
    fed = [x for x in consumer.reads if x.buffer is between.buffer]
    if any((x.info.size, x.dtype) != (after.dst.info.size, between.dtype) for x in fed):
        return False
    if any(x.strides for x in (*producer.reads, *consumer.reads, after.dst)):
        return False
    if between.info.size != after.dst.info.size or _reads_too_late(tasks, producer, consumer):
        return False
    if (fused := _INTO[type(producer.task)](producer.task, after)) is None:
        return False
    tasks.remove(producer)
    tasks.change(consumer, fused)
    consumer.layer = producer.layer
    return True


def _reads_too_late(tasks: TaskList, producer: Entry, consumer: Entry) -> bool:
    """Whether an output that is run in place could replace an input before the fused task reads it.

    A map reads each element just before it writes it. Another task may visit an element twice.
    """
    is_map = isinstance(producer.task, Map)
    return any(
        writer.position < consumer.position or (writer is consumer and not is_map)
        for tensor in producer.reads + consumer.reads
        for output in tasks.overwriters[tensor.buffer]
        for writer in tasks.writers[output]
    )


def _size(operand: Operand) -> int:
    return math.prod(operand.shape)


def _reshaped(operands: Sequence[Operand], task: Map, shape: Sequence[int]) -> list[Operand] | None:
    """The operands of ``task``, as they would be if its output had that shape."""

    def viewed(operand: Operand, own: Sequence[int]) -> Operand:
        return operand.viewed(own) if isinstance(operand, Tensor) else operand.reshape(own)

    results = []
    for operand in operands:
        own = without_leading_ones(operand.shape)
        if _size(operand) == task.dst.info.size:
            own = tuple(shape)
        elif own and tuple(shape[-len(own) :]) != task.dst.shape[-len(own) :]:
            return None
        results.append(viewed(operand, own))
    return results


def _into_map(first: Map, second: Map) -> Map | None:
    others = _others(second, first.dst)
    for shape in (second.dst.shape, first.dst.shape):
        earlier, later = _reshaped(first.sources, first, shape), _reshaped(others, second, shape)
        if earlier is not None and later is not None:
            composed = _composed(first.formula, earlier, first.dst, second, later)
            return composed and Map(*composed, second.dst.viewed(shape))
    return None


def _into_product(first: Product | BlockProduct, second: Map) -> Product | BlockProduct | None:
    shape = first.dst.shape
    later = _reshaped(_others(second, first.dst), second, shape)
    # A table look-up needs whole vectors of bytes, but a product's tile holds 32-bit sums.
    if later is None or any(step.primitive == "look_up" for step in second.formula.code):
        return None
    if any(x.shape not in ((), shape[-1:], shape) for x in later):
        return None
    formula, earlier = first.epilogue
    if (composed := _composed(formula, earlier, first.dst, second, later)) is None:
        return None
    return replace(first, epilogue=Epilogue(*composed), dst=second.dst.viewed(shape))


def _into_norm(first: Standardization, second: Map) -> Standardization | None:
    """Takes a map that ends in 16-bit floats, as where a model normalizes in float32 and rounds."""
    if second.dst.dtype not in HALVES or _others(second, first.dst):
        return None
    composed = _composed(first.finish, (), first.dst, second, [])
    return composed and replace(first, finish=composed[0], dst=second.dst.viewed(first.dst.shape))


_INTO: dict[type, Callable[[Any, Map], object]] = {
    Map: _into_map,
    Product: _into_product,
    BlockProduct: _into_product,
    Standardization: _into_norm,
}


def _is_view_of(operand: Operand, tensor: Tensor) -> bool:
    return isinstance(operand, Tensor) and operand.buffer is tensor.buffer


def _others(task: Map, between: Tensor) -> list[Operand]:
    return [source for source in task.sources if not _is_view_of(source, between)]


def _composed(
    first: Formula, earlier: Sequence[Operand], between: Tensor, second: Map, later: list[Operand]
) -> tuple[Formula, tuple[Operand, ...]] | None:
    """The formula ``second(first(...))`` and its operands, or None if it would be too large.

    Inputs of ``first`` that are not operands, such as a product's sum, stay its leading inputs.
    """

    def key(operand: Operand) -> object:
        return operand if isinstance(operand, Tensor) else id(operand)

    operands = {key(operand): operand for operand in (*earlier, *later)}
    if len(operands) > _MAX_OPERANDS or cost(first.code + second.formula.code) > _MAX_COST:
        return None
    leading = len(first.inputs) - len(earlier)

    def both(*inputs: Expr) -> Expr:
        values = dict(zip(operands, inputs[leading:], strict=True))
        result = _inlined(first, [*inputs[:leading], *(values[key(x)] for x in earlier)])
        others = (values[key(x)] for x in later)
        arguments = [result if _is_view_of(x, between) else next(others) for x in second.sources]
        return _inlined(second.formula, arguments)

    dtypes = *first.inputs[:leading], *(operand.dtype for operand in operands.values())
    return trace(both, *dtypes), tuple(operands.values())


def _inlined(formula: Formula, inputs: Sequence[Expr]) -> Expr:
    values: list[Expr] = []
    for primitive, dtype, positions, payload in formula.code:
        if primitive == "input":
            values.append(inputs[payload])
        else:
            payload = formula.settings[payload] if primitive == "setting" else payload
            values.append(Expr(primitive, dtype, tuple(values[n] for n in positions), payload))
    return values[-1]
