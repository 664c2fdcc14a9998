"""A user's function of single elements, recorded as the steps that it takes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn, TypeVar

import numpy as np

from opslib._core.arguments import ExpectedError, number
from opslib._errors import ConfigError, listing
from opslib._pickling import reduced

T = TypeVar("T")

MAX_STEPS = 256

# An operation and the positions of its operands. The operation is an activation, a name from the
# tables below, or the text of a constant. The first steps are the elements themselves.
Step = tuple[Any, tuple[int, ...]]

_ACTIVATIONS = {
    **{name: name for name in ("exp", "expm1", "log", "log1p", "sqrt", "square", "reciprocal")},
    **{name: name for name in ("tanh", "sin", "cos", "floor", "ceil", "sign")},
    **{name: name for name in ("tan", "sinh", "cosh")},
    **{f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    "absolute": "abs",
    "fabs": "abs",
    "negative": "neg",
    "positive": "identity",
    "rint": "round",
}
ARITHMETIC = ("add", "subtract", "multiply", "divide", "power", "maximum", "minimum")
RELATIONS = ("less", "less_equal", "greater", "greater_equal", "equal", "not_equal")
_LOGIC = {
    **{f"{kind}_{name}": name for kind in ("bitwise", "logical") for name in ("and", "or", "xor")},
    "invert": "not",
    "logical_not": "not",
}


@dataclass(frozen=True, repr=False)
class Traced:
    """A recorded function. It keeps only the steps, and equals any other with the same steps."""

    steps: tuple[Step, ...]
    name: str = field(compare=False)
    # What the elements are called.
    inputs: tuple[str, ...] = ("src",)

    def evaluate(
        self,
        elements: Sequence[T],
        operations: Mapping[str, Callable[..., T]],
        activate: Callable[[T, Any], T],
        constant: Callable[[float], T],
    ) -> T:
        values = list(elements)
        for what, positions in self.steps[len(values) :]:
            operands = [values[position] for position in positions]
            if not positions:
                values.append(constant(float(what)))
            elif isinstance(what, str):
                values.append(operations[what](*operands))
            else:
                values.append(activate(operands[0], what))
        return values[-1]

    def __reduce__(self) -> tuple[Any, ...]:
        return reduced("traced function", self.steps, self.name, self.inputs)

    def __repr__(self) -> str:
        return f"<{self.name.strip('<>')}>"


class _Recording:
    def __init__(self, activation: Callable[[Any], Any], inputs: int) -> None:
        self.activation = activation
        self.positions: dict[Step, int] = {("x" + "'" * n, ()): n for n in range(inputs)}

    def add(self, what: Any, *operands: "Element", is_condition: bool = False) -> "Element":
        step = what, tuple(operand._position for operand in operands)
        position = self.positions.setdefault(step, len(self.positions))
        if position >= MAX_STEPS:
            raise ExpectedError(f"a function of at most {MAX_STEPS} steps")
        return Element(self, position, is_condition)

    def real(self, value: Any) -> "Element":
        if not isinstance(value, Element):
            try:
                return self.add(repr(float(np.float32(number(value)))))
            except ExpectedError as error:
                raise ExpectedError(f"a function whose every constant is {error}") from None
        if value._recording is not self:
            raise ExpectedError("a function that keeps no element from an earlier call")
        return (
            self.add("where", value, self.real(1), self.real(0)) if value._is_condition else value
        )

    def condition(self, value: Any) -> "Element":
        if isinstance(value, Element) and value._is_condition and value._recording is self:
            return value
        return self.add("not_equal", self.real(value), self.real(0), is_condition=True)


class Element(np.lib.mixins.NDArrayOperatorsMixin):
    """The stand-in that a user's function is called with. Each operation on it records a step."""

    __slots__ = ("_is_condition", "_position", "_recording")

    def __init__(self, recording: _Recording, position: int, is_condition: bool = False) -> None:
        self._recording, self._position, self._is_condition = recording, position, is_condition

    def apply(self, activation: Any) -> "Element":
        """Any activation of this element: a name, an `Activation` or another function."""
        recording = self._recording
        op, x = recording.activation(activation), recording.real(self)
        x = Element(recording, x._position)
        if op is None:
            return x
        if not isinstance(op.function, Traced):
            return recording.add(op, x)
        values = [x]
        for what, positions in op.function.steps[1:]:
            values.append(recording.add(what, *(values[position] for position in positions)))
        return values[-1]

    def __array_ufunc__(
        self, ufunc: np.ufunc, method: str, *inputs: Any, out: Any = None, **options: Any
    ) -> Any:
        if method != "__call__" or options:
            _refuse(f"{ufunc.__name__} with {listing(options) or method}")
        return _stored_in(out and out[0], self._result_of(ufunc.__name__, inputs))

    def _result_of(self, name: str, inputs: tuple[Any, ...]) -> Any:
        recording = self._recording
        if name in _ACTIVATIONS:
            return inputs[0].apply(_ACTIVATIONS[name])
        if name == "power" and not isinstance(inputs[1], Element) and inputs[1] in (2, 3, 4):
            return inputs[0] * (inputs[0] if inputs[1] == 2 else inputs[0] ** (inputs[1] - 1))
        if name == "add" and all(getattr(x, "_is_condition", False) for x in inputs):
            name = "logical_or"  # As in NumPy.
        if name in _LOGIC:
            return recording.add(_LOGIC[name], *map(recording.condition, inputs), is_condition=True)
        if name not in ARITHMETIC + RELATIONS:
            _refuse(name)
        return recording.add(name, *map(recording.real, inputs), is_condition=name in RELATIONS)

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        recording = self._recording
        if function is np.where and len(args) == 3:
            choices = map(recording.real, args[1:])
            return recording.add("where", recording.condition(args[0]), *choices)
        if function is np.clip:
            return _clip(*args, **{name.removeprefix("a_"): x for name, x in options.items()})
        if function is np.round and len(args) == 1 and not options:
            return self.apply("round")
        if function in (np.zeros_like, np.ones_like):
            return np.float32(function is np.ones_like)
        _refuse(function.__name__)
        return None

    def clip(self, min: Any = None, max: Any = None) -> Any:
        return _clip(self, min, max)

    def astype(self, dtype: Any) -> "Element":
        if np.dtype(dtype) not in (np.float32, np.float64):
            _refuse(f"astype({np.dtype(dtype)})")
        return self.apply(None)

    def __bool__(self) -> NoReturn:
        raise ExpectedError("a function without if, min or max; use np.where or np.maximum")

    def __float__(self) -> NoReturn:
        raise ExpectedError("a function without float() or math; use NumPy's functions")

    def __array__(self, *args: Any, **options: Any) -> NoReturn:
        raise ExpectedError("a function that makes no array or NumPy scalar of its element")


def _stored_in(out: Any, result: Element) -> Element:
    """Implements ``out=`` and ``+=``, which change an element in place as they would an array."""
    if out is None:
        return result
    if not isinstance(out, Element):
        _refuse("an array as out")
    out._position, out._is_condition = result._position, result._is_condition
    return out


def _clip(x: Any, min: Any = None, max: Any = None, out: Any = None) -> Any:
    x = +x if min is None else np.maximum(x, min)
    return _stored_in(out, x if max is None else np.minimum(x, max))


def _refuse(name: str) -> NoReturn:
    known = ", ".join(sorted({*_ACTIVATIONS, *ARITHMETIC, "where", "clip"}))
    raise ExpectedError(f"a function without {name}; of NumPy's it can use {known}")


def traced(
    function: Callable[..., Any],
    activation: Callable[[Any], Any],
    inputs: tuple[str, ...] = ("src",),
) -> Traced:
    """Records ``function``. ``activation`` parses the arguments of `Element.apply`."""
    recording, count = _Recording(activation, len(inputs)), len(inputs)
    try:
        with np.errstate(over="ignore"):
            result = function(*(Element(recording, n) for n in range(count)))
    except ConfigError:
        raise
    except (TypeError, AttributeError, ValueError) as error:
        elements = "one element" if count == 1 else f"{count} elements"
        raise ExpectedError(f"a function of {elements}, but it raised {error!r}") from None
    if not isinstance(result, Element):
        raise ExpectedError("a function that returns something computed from its argument")
    result = recording.real(result)
    if result._position < count - 1:
        # The last step is the result, and all the elements must come before it.
        result = recording.add("multiply", result, recording.real(1))
    steps = tuple(recording.positions)[: result._position + 1]
    return Traced(steps, getattr(function, "__name__", "function"), inputs)
