"""One node of an ONNX graph, as a converter sees it.

A call records which attributes and inputs its converter reads. The reader refuses the node if any
other is given, so a converter that overlooks one cannot give a wrong answer.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from opslib._errors import ModelError
from opslib.ops._checks import broadcast
from .._ir.forms import axis_in, cast, widened
from .._ir.values import Value
from .._source import Operands, supported


@dataclass
class Call(Operands):
    opset: int
    attributes: dict[str, Any]
    # The schema's default for each attribute, or None if it has none.
    defaults: dict[str, Any]
    # For each output of the node, whether it is asked for.
    outputs: list[bool]
    # Whether a gather's negative index counts from the end. If not, it is an error.
    allows_negative: bool = True
    # Whether the first input was stored in 4 bits, and has been widened to bytes.
    has_nibbles: bool = False
    # For each output, the shape that the model declares, if it is one of the model's own outputs.
    declared: Sequence[tuple[int | str, ...] | None] = ()
    # This converts a graph that is an attribute, given its inputs.
    run: Callable[[Any, Sequence[Value]], list[Value]] = field(kw_only=True)
    # This gives a seed that no other call in the run gets.
    draw: Callable[[], Value] = field(kw_only=True)

    def ranked(self, position: int, least: int, most: int | None = None) -> Value:
        x = self[position]
        if x.ndim < least or (most is not None and x.ndim > most):
            ranks = " or more" if most is None else f" to {most}" * (most > least)
            raise ModelError(f"input {position} must be of rank {least}{ranks}, got {x.shape}")
        return x

    def get(self, name: str, default: Any = None) -> Any:
        """Returns an attribute, else the schema's default for it, else ``default``."""
        self.read.add(name)
        value = self.attributes.get(name, self.defaults.get(name))
        return default if value is None else value

    def choice(self, name: str, options: Sequence[Any]) -> Any:
        """Returns an attribute that must be one of ``options``. The first is the default."""
        supported(name, value := self.get(name, options[0]), options)
        return value

    def flag(self, name: str) -> bool:
        return bool(self.choice(name, (0, 1)))

    def ignore(self, *keys: str | int) -> None:
        """Accepts attributes and inputs that cannot change this node's results."""
        self.read.update(keys)

    def setting(self, position: int, name: str = "", default: Any = None) -> Any:
        """Returns a constant input as a list, or the attribute ``name`` of older opsets."""
        if self.optional(position) is None:
            return self.get(name, default)
        return self.ranked(position, 0, 1).numbers.ravel().tolist()

    def number(self, position: int, name: str = "", default: Any = None) -> Any:
        if (value := self.optional(position)) is None:
            return self.get(name, default)
        if value.info.size != 1:
            raise ModelError(f"input {position} must be one number, got the shape {value.shape}")
        return value.numbers.item()

    def require_all_read(self) -> None:
        for name, value in self.attributes.items():
            if name not in self.read and value != self.defaults[name]:
                raise ModelError(f"the attribute {name}={value!r:.60} is not supported here")
        for position, x in enumerate(self.inputs):
            if position not in self.read and x is not None and x.info.size:
                raise ModelError(f"input {position} is not supported here")


# A converter returns None to have the node replaced by the function that ONNX defines it by.
Converter = Callable[[Call], Value | Sequence[Value | None] | None]


def in_float32(convert: Callable[[Call], Value], call: Call) -> Value:
    """Runs a converter in float32, so that float16 is rounded once and not at every step."""
    wide = replace(call, inputs=[x and widened(x) for x in call.inputs])
    return cast(convert(wide), call[0].dtype)


def counted(name: str, values: Sequence[Any], count: int) -> Sequence[Any]:
    if len(values) != count:
        raise ModelError(f"{name} must have {count} elements, got {len(values)}")
    return values


def require_broadcast(x: Value, shape: tuple[int, ...]) -> None:
    if broadcast(x.shape, shape) != shape:
        raise ModelError(f"an input of the shape {x.shape} does not broadcast to {shape}")


def distinct_axes(axes: Sequence[int], rank: int) -> list[int]:
    found = [axis_in(axis, rank) for axis in axes]
    if len(set(found)) < len(found):
        raise ModelError(f"the axes {list(axes)} repeat")
    return found
