"""The importers' intermediate representation: tensors that know their info and their producer."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import count
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from opslib import ops
from opslib._core.arrays import Array
from opslib._core.dims import sizes_in
from opslib._core.operator import Infos, Operator, resolve
from opslib._core.sizes import MAX_SIZE, varies
from opslib._core.tensor_info import INT64, DType, OutputInfo, QuantizationInfo, TensorInfo
from opslib._errors import ModelError, VaryingSizeError, as_out_of_memory, listing
from . import symbolic
from .evaluation import evaluate


@dataclass(eq=False)
class Node:
    """An operator applied to values. With no operator, it is an input or a stored constant."""

    op: Operator | None
    inputs: dict[str, "Value"]
    infos: Infos
    is_constant: bool
    name: str = ""
    results: Mapping[str, Array] = field(default_factory=dict)
    # The elements of a result that is made of sizes that vary, as an array of objects.
    sizes: Array | None = None
    # Why they are not known, if a narrower range of the Dims would settle that.
    doubt: VaryingSizeError | None = None
    # A node that is made later has a higher number.
    serial: int = field(default_factory=count().__next__)

    @property
    def outputs(self) -> list["Value"]:
        return [Value(self, slot) for slot in self.infos if slot not in self.inputs]


class NotConstantError(ModelError):
    def __init__(self, value: "Value") -> None:
        sources = (node for node in in_order([value]) if node.op is None)
        self.inputs = [node.name for node in sources if not node.is_constant]
        super().__init__(
            "an operand that decides a shape or a setting depends on the inputs' data; "
            f"fix {listing(self.inputs)} with bind's values="
        )


class PerValueError(NotConstantError):
    """The operand changes from run to run, so binding must wait for one."""


@dataclass(frozen=True)
class Value:
    node: Node
    slot: str = "dst"

    @property
    def info(self) -> TensorInfo:
        return self.node.infos[self.slot]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.info.shape

    @property
    def ndim(self) -> int:
        return self.info.ndim

    @property
    def dtype(self) -> DType:
        return self.info.dtype

    @property
    def is_constant(self) -> bool:
        return self.node.is_constant

    @property
    def data(self) -> Array:
        """A constant's elements. They are computed lazily, so passes can see their origin."""
        if not self.is_constant:
            return _asked(self, None)
        results: dict[Node, Mapping[str, Array]] = {}
        for node in in_order([self], into=lambda node: not node.results):
            if node.op is not None and not node.results:
                inputs = {slot: results[x.node][x.slot] for slot, x in node.inputs.items()}
                with as_out_of_memory("a constant of the model"):
                    results[node] = evaluate(node.op, node.infos, inputs)
                # Small results, such as shapes, are cached. Weights are too large to keep twice.
                if all(array.size <= 4096 for array in results[node].values()):
                    node.results = results[node]
            results.setdefault(node, node.results)
        return results[self.node][self.slot]

    @property
    def numbers(self) -> Array:
        """As `data`, but some elements may be sizes that vary."""
        if self.node.sizes is not None:
            return self.node.sizes
        return (
            self.data
            if self.is_constant
            else _asked(self, MAX_SIZE if self.dtype.kind in "iu" else None)
        )

    def size(self, most: int) -> int:
        """A count that the data decides, and that is known not to exceed ``most``."""
        return (self.data if self.is_constant else _asked(self, most)).item()  # type: ignore[no-any-return]

    def made_by(self, family: Any, **parameters: object) -> dict[str, "Value"]:
        """Returns the producer's inputs if it has this class and these parameters, else {}."""
        op = self.node.op
        matches = isinstance(op, family) and all(getattr(op, k) == v for k, v in parameters.items())
        return self.node.inputs if matches else {}

    def combined(self, kind: Any, other: "Operand") -> "Value":
        return apply(ops.Binary(kind), lhs=self, rhs=like(other, self))

    def __add__(self, other: "Operand") -> "Value":
        return self.combined("add", other)

    def __sub__(self, other: "Operand") -> "Value":
        return self.combined("sub", other)

    def __mul__(self, other: "Operand") -> "Value":
        return self.combined("mul", other)

    def __truediv__(self, other: "Operand") -> "Value":
        return self.combined("div", other)


Operand = Value | Array | float


# A setting is worked out from the inputs by way of tensors that are no larger than this.
_SETTING_ELEMENTS = 64


class Oracle(Protocol):
    """Tells a converter what a value holds in the run that a model is being bound for."""

    settings: Collection[str]

    def answer(self, value: Value, most: int | None) -> Array:
        """With ``most``, whole numbers up to that may be given as Dims."""


_oracle: ContextVar[Oracle | None] = ContextVar("oracle", default=None)


@contextmanager
def asking(oracle: Oracle | None) -> Iterator[None]:
    token = _oracle.set(oracle)
    try:
        yield
    finally:
        _oracle.reset(token)


def _asked(value: Value, most: int | None) -> Array:
    if not isinstance(error := why_not_constant(value), NotConstantError):
        if most in (None, MAX_SIZE):
            raise error
        error = PerValueError(value)
    nodes = in_order([value], lambda node: not node.is_constant and node.sizes is None)
    is_setting = most in (None, MAX_SIZE) and not any(map(_handles_data, nodes))
    if (oracle := _oracle.get()) is None:
        raise error if is_setting else PerValueError(value)
    if is_setting and set(error.inputs).issubset(oracle.settings):
        raise error
    return oracle.answer(value, most)


def _handles_data(node: Node) -> bool:
    """Settings are small, and are not counted or summed up."""
    sizes = [x.size for x in node.infos.values()]
    is_summary = isinstance(node.op, ops.Reduce) and not node.is_constant and node.sizes is None
    return any(varies(n) or n > (1 if is_summary else _SETTING_ELEMENTS) for n in sizes)


def why_not_constant(value: Value) -> Exception:
    if (error := NotConstantError(value)).inputs:
        return error
    nodes = in_order([value])
    doubts = (node.doubt for node in nodes if node.doubt)
    return next(doubts, None) or VaryingSizeError(sizes_in(tuple(node.op for node in nodes))[0])


def placeholder(name: str, info: TensorInfo) -> Value:
    return Value(Node(None, {}, {"dst": info}, is_constant=False, name=name))


def constant(
    data: ArrayLike, dtype: DTypeLike | None = None, quantization: QuantizationInfo | None = None
) -> Value:
    """If ``data`` holds sizes that vary, the value is one that a run computes."""
    if varies(data):
        return _of_sizes(np.array(data, object), np.dtype(dtype))
    array = np.asarray(data, dtype)
    info = TensorInfo(array.shape, array.dtype, quantization)
    return Value(Node(None, {}, {"dst": info}, is_constant=True, results={"dst": array}))


def _of_sizes(numbers: Array, dtype: DType) -> Value:
    if not varies([*numbers.flat]):
        return constant(numbers.astype(dtype))
    parts = [
        _node(ops.Range(x, x + 1), {}).outputs[0] if varies(x) else constant([x], INT64)
        for x in numbers.flat
    ]
    node = _node(ops.Concat(count=len(parts)), {f"src{n}": x for n, x in enumerate(parts)})
    for op in ops.Reshape(numbers.shape), ops.Cast(dtype):
        node = _node(op, {"src": node.outputs[0]})
    node.sizes = numbers if symbolic.holds(dtype, numbers) else None
    return node.outputs[0]


def like(operand: Operand, model: Value) -> Value:
    """Turns a number or an array into a constant with the dtype of ``model``."""
    return operand if isinstance(operand, Value) else constant(operand, model.dtype)


def _node(op: Operator, slots: Mapping[str, Value | OutputInfo | None]) -> Node:
    inputs = {slot: x for slot, x in slots.items() if isinstance(x, Value)}
    infos = resolve(op, {slot: x.info if isinstance(x, Value) else x for slot, x in slots.items()})
    return Node(op, inputs, infos, all(x.is_constant for x in inputs.values()) and not sizes_in(op))


def apply_all(op: Operator, /, **slots: Value | OutputInfo | None) -> list[Value]:
    node = _node(op, slots)
    given = node.inputs.items()
    is_known = not node.is_constant and all(
        x.is_constant or x.node.sizes is not None for _, x in given
    )
    if is_known and symbolic.can_compute(op, node.infos):
        try:
            results = symbolic.computed(op, node.infos, {slot: x.numbers for slot, x in given})
        except VaryingSizeError as error:
            node.doubt = error
        else:
            outputs = zip(results, node.outputs, strict=True)
            if all(symbolic.holds(x.dtype, numbers) for numbers, x in outputs):
                return [_of_sizes(n, x.dtype) for n, x in zip(results, node.outputs, strict=True)]
    return node.outputs


def apply(op: Operator, src: Value | None = None, /, **slots: Value | OutputInfo | None) -> Value:
    (result,) = apply_all(op, **(slots if src is None else {"src": src, **slots}))
    return result


def assign_name(value: Value, name: str) -> None:
    """Names the node that computes ``value``, and the unnamed nodes that lead up to it."""
    for node in in_order([value], into=lambda node: not node.name and not node.is_constant):
        node.name = node.name or name


def request_for(info: TensorInfo) -> OutputInfo:
    return OutputInfo(info.dtype, info.quantization)


def in_order(
    values: Iterable[Value], into: Callable[[Node], bool] = lambda node: True
) -> list[Node]:
    """Sorts the values' nodes topologically. It follows a node's inputs only if ``into(node)``."""
    done: dict[Node, None] = {}
    stack = [(value.node, False) for value in reversed(list(values))]
    while stack:
        node, is_ready = stack.pop()
        if is_ready or not into(node):
            done[node] = None
        elif node not in done:
            stack += [(node, True), *((x.node, False) for x in reversed(node.inputs.values()))]
    return list(done)
