"""The operators for activations, arithmetic, comparisons and conversions."""

import inspect
import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import DTypeLike

from opslib._core.arguments import (
    ExpectedError,
    boolean,
    bound,
    choice,
    finite,
    number,
    optional,
    short,
)
from opslib._core.operator import ELEMENTWISE, RESERVED, Infos, Operator, Slots, parameter
from opslib._core.tensor_info import (
    BOOL,
    FLOAT32,
    FLOATS,
    QUANTIZED,
    REALS,
    OutputInfo,
    QuantizationInfo,
    TensorInfo,
    element_type,
    set_fields,
)
from opslib._errors import listing
from ._checks import broadcast, names, require_type, result_like, stored_alike
from ._tracing import Traced, traced

__all__ = [
    "Activation",
    "Binary",
    "BitCast",
    "Cast",
    "Compare",
    "Dequantize",
    "Formula",
    "Not",
    "Quantize",
    "Select",
]

Function = Literal[
    "identity",
    "linear",
    "relu",
    "relu1",
    "relu6",
    "clamp",
    "leaky_relu",
    "softplus",
    "elu",
    "logistic",
    "tanh",
    "hard_swish",
    "swish",
    "gelu",
    "gelu_tanh",
    "abs",
    "square",
    "sqrt",
    "rsqrt",
    "reciprocal",
    "neg",
    "sign",
    "floor",
    "ceil",
    "round",
    "exp",
    "expm1",
    "log",
    "log1p",
    "erf",
    "sin",
    "cos",
    "tan",
    "asin",
    "acos",
    "atan",
    "sinh",
    "cosh",
    "asinh",
    "acosh",
    "atanh",
    "hard_sigmoid",
]

INTEGERS = tuple(dtype for dtype in REALS if dtype.kind in "iu")
# The activations that plain integers support, besides the clamps.
INTEGER_FUNCTIONS = ("abs", "square", "neg", "sign")

# The parameters that each function takes, with their defaults.
PARAMETERS: dict[object, dict[str, float]] = {
    "linear": {"alpha": 1.0, "beta": 0.0},
    "clamp": {"min": -math.inf, "max": math.inf},
    "leaky_relu": {"alpha": finite(0.01)},
    "elu": {"alpha": 1.0},
    "tanh": {"alpha": 1.0, "beta": 1.0},
    "swish": {"alpha": 1.0},
    "hard_sigmoid": {"alpha": finite(0.2), "beta": 0.5},
}

_CLAMPS: dict[object, tuple[float, float]] = {
    "identity": (-math.inf, math.inf),
    "relu": (0.0, math.inf),
    "relu1": (-1.0, 1.0),
    "relu6": (0.0, 6.0),
}


_known_function = choice(get_args(Function))


def _function(value: Any) -> str | Traced:
    if isinstance(value, Traced) and len(value.inputs) == 1:
        return value
    if callable(value):
        return traced(value, fused_form)
    return "identity" if value is None else _known_function(value)


def _limit(value: Any) -> float:
    """As `bound`, but an integer that float32 cannot hold stays exact, for integer tensors."""
    exact, rounded = number(value), bound(value)
    return exact if isinstance(exact, int) and exact != rounded else rounded


@dataclass(frozen=True, repr=False)
class Activation(Operator):
    """``function`` of each element. With no function it is disabled, and copies.

    Besides a name, it may be a Python function of one element, which is called once, here.
    """

    function: Function | Traced | Callable[[Any], Any] = parameter(_function, "identity")
    _: KW_ONLY
    alpha: float | None = parameter(optional(finite), None)
    beta: float | None = parameter(optional(finite), None)
    min: float | None = parameter(optional(_limit), None)
    max: float | None = parameter(optional(_limit), None)

    _slots = ELEMENTWISE

    def __post_init__(self) -> None:
        super().__post_init__()
        defaults = PARAMETERS.get(self.function, {})
        for name in ("alpha", "beta", "min", "max"):
            if (value := getattr(self, name)) is None:
                set_fields(self, **{name: defaults.get(name)})
            elif name not in defaults:
                takes = " and ".join(defaults) or "no parameter"
                expected = f"left out, as {self.function!r} takes {takes}"
                raise self._error(name, expected=expected, got=value)
        if self.min is not None and self.max is not None and self.min > self.max:
            raise self._error("min", expected=f"at most max, {short(self.max)}", got=self.min)

    def _infer(self, src: TensorInfo, dst: OutputInfo) -> Infos:
        keeps_integers = self.function in INTEGER_FUNCTIONS or clamp_range(self) is not None
        require_type(self, "src", src, plain=FLOATS + INTEGERS if keeps_integers else FLOATS)
        return {"dst": result_like(self, src, dst, src.shape, self._natural_quantization(src))}

    def _natural_quantization(self, src: TensorInfo) -> QuantizationInfo | None:
        from_zero = self.function in ("logistic", "hard_sigmoid")
        around_zero = self.function in ("tanh", "erf", "sin", "cos")
        if src.quantization is None or not (from_zero or around_zero):
            return src.quantization
        # These have a known range, so it takes all the codes. int16 stays symmetric.
        codes = np.iinfo(src.dtype)
        count = 2**codes.bits
        if from_zero and src.dtype != np.int16:
            return QuantizationInfo(1 / count, codes.min)
        peak = abs(self.alpha or 1) if self.function == "tanh" else 1
        return QuantizationInfo(peak * 2 / count, codes.min + count // 2)

    def __repr__(self) -> str:
        defaults = PARAMETERS.get(self.function, {})
        changed = [name for name in defaults if getattr(self, name) != defaults[name]]
        shown = "".join(f", {name}={short(getattr(self, name))}" for name in changed)
        return f"Activation({self.function!r}{shown})"


Fused = Activation | Function | Callable[[Any], Any] | None


def fused_form(value: Any) -> Activation | None:
    """The canonical ``activation`` parameter: an Activation, or None if nothing is fused."""
    activation = value if isinstance(value, Activation) else Activation(_function(value))  # type: ignore[arg-type]
    return None if activation.function == "identity" else activation


def settings_of(activation: Activation) -> dict[str, float]:
    return {name: getattr(activation, name) for name in PARAMETERS.get(activation.function, {})}


def clamp_range(fused: Fused) -> tuple[float, float] | None:
    """The bounds, if the activation does no more than clamp."""
    activation = fused_form(fused) or Activation()
    if activation.min is not None and activation.max is not None:
        return activation.min, activation.max
    return _CLAMPS.get(activation.function)


MAX_FORMULA_INPUTS = 8


def _formula(value: Any) -> Traced:
    if isinstance(value, Traced):
        return value
    try:
        given = inspect.signature(value).parameters.values()
    except (TypeError, ValueError):
        raise ExpectedError("a Python function") from None
    by_position = inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD
    names = tuple(x.name for x in given if x.kind in by_position and x.default is x.empty)
    if not 0 < len(names) <= MAX_FORMULA_INPUTS or {"dst", *RESERVED}.intersection(names):
        reserved = listing(("dst", *RESERVED))
        raise ExpectedError(f"a function of 1 to {MAX_FORMULA_INPUTS} elements, none of {reserved}")
    return traced(value, fused_form, names)


@dataclass(frozen=True, repr=False)
class Formula(Operator):
    """A Python ``function`` of one element from each input. Its parameters name the slots.

    It is called once, here. The inputs broadcast as in NumPy, and ``dst`` has the first one's type.
    """

    function: Traced | Callable[..., Any] = parameter(_formula)

    @property
    def _traced(self) -> Traced:
        assert isinstance(self.function, Traced)
        return self.function

    @property
    def _slots(self) -> Slots:
        inputs = self._traced.inputs
        return Slots(inputs, in_place=tuple((slot, "dst") for slot in inputs))

    def _infer(self, /, *, dst: OutputInfo, **inputs: TensorInfo) -> Infos:
        shape: tuple[int, ...] = ()
        for slot, info in inputs.items():
            require_type(self, slot, info)
            if (wider := broadcast(shape, info.shape)) is None:
                raise self._error(
                    slot, expected=f"of a shape that broadcasts with {shape}", got=info
                )
            shape = wider
        return {"dst": result_like(self, inputs[self._traced.inputs[0]], dst, shape, None)}


Kind = Literal[
    "add",
    "sub",
    "mul",
    "div",
    "min",
    "max",
    "squared_difference",
    "pow",
    "prelu",
    "mod",
    "fmod",
    "trunc_div",
    "and",
    "or",
    "xor",
    "shift_left",
    "shift_right",
]

# The kinds that are only for integers, and those that also accept bool.
INTEGER_KINDS = ("trunc_div", "and", "or", "xor", "shift_left", "shift_right")
BOOL_KINDS = ("and", "or", "xor", "min", "max")

PAIRWISE = Slots(inputs=("lhs", "rhs"), in_place=(("lhs", "dst"), ("rhs", "dst")))


@dataclass(frozen=True, repr=False)
class Binary(Operator):
    """``lhs`` and ``rhs`` combined element by element, broadcast as in NumPy.

    Sums, differences and products of plain integers wrap, unless they ``saturate``.
    """

    kind: Kind = parameter(choice(get_args(Kind)))
    _: KW_ONLY
    activation: Fused = parameter(fused_form, None)
    saturate: bool = parameter(boolean, False)

    _slots = PAIRWISE

    def _infer(self, lhs: TensorInfo, rhs: TensorInfo, dst: OutputInfo) -> Infos:
        floats, quantized = ((), ()) if self.kind in INTEGER_KINDS else (FLOATS, QUANTIZED)
        exact = (*INTEGERS, BOOL) if self.kind in BOOL_KINDS else INTEGERS
        require_type(self, "lhs", lhs, plain=floats + exact, quantized=quantized)
        shape = paired_shape(self, lhs, rhs)
        if self.saturate and not can_saturate(self.kind, lhs):
            expected = "left out, except to add, subtract or multiply integers of up to 32 bits"
            raise self._error("saturate", expected=expected, got=True)
        if lhs.dtype == BOOL and self.activation is not None:
            raise self._error("activation", expected="left out for bool", got=self.activation)
        if lhs.dtype in exact and not lhs.quantization and clamp_range(self.activation) is None:
            expected = f"a clamp for {lhs.dtype}"
            raise self._error("activation", expected=expected, got=self.activation)
        selects = self.kind in ("min", "max") and lhs.quantization == rhs.quantization
        return {"dst": result_like(self, lhs, dst, shape, lhs.quantization if selects else None)}


def can_saturate(kind: str, lhs: TensorInfo) -> bool:
    return kind in ("add", "sub", "mul") and lhs.dtype in INTEGERS and lhs.dtype.itemsize <= 4


def paired_shape(op: Operator, lhs: TensorInfo, rhs: TensorInfo) -> tuple[int, ...]:
    """The shape that both broadcast to. Both must be quantized, or have the same dtype."""
    if lhs.quantization:
        require_type(op, "rhs", rhs, plain=())
    else:
        require_type(op, "rhs", rhs, plain=(lhs.dtype,), quantized=())
    if (shape := broadcast(lhs.shape, rhs.shape)) is None:
        raise op._error("rhs", expected=f"of a shape that broadcasts with {lhs}", got=rhs)
    return shape


Relation = Literal["equal", "not_equal", "less", "less_equal", "greater", "greater_equal"]


@dataclass(frozen=True, repr=False)
class Compare(Operator):
    """Whether ``lhs`` stands in ``relation`` to ``rhs``, broadcast as in NumPy.

    Quantized elements compare by their real values. Only ``"not_equal"`` holds for NaN.
    """

    relation: Relation = parameter(choice(get_args(Relation)))

    _slots = PAIRWISE

    def _infer(self, lhs: TensorInfo, rhs: TensorInfo, dst: OutputInfo) -> Infos:
        require_type(self, "lhs", lhs, plain=(*FLOATS, *INTEGERS, BOOL))
        return {"dst": TensorInfo(paired_shape(self, lhs, rhs), BOOL)}


@dataclass(frozen=True, repr=False)
class Select(Operator):
    """``lhs`` where ``condition`` is true and ``rhs`` elsewhere, broadcast as in NumPy."""

    _slots = Slots(
        inputs=("condition", "lhs", "rhs"), in_place=(("condition", "dst"), *PAIRWISE.in_place)
    )

    def _infer(
        self, condition: TensorInfo, lhs: TensorInfo, rhs: TensorInfo, dst: OutputInfo
    ) -> Infos:
        require_type(self, "condition", condition, plain=(BOOL,), quantized=())
        require_type(self, "lhs", lhs, plain=REALS)
        if (shape := broadcast(condition.shape, paired_shape(self, lhs, rhs))) is None:
            expected = f"of a shape that broadcasts with {lhs} and {rhs}"
            raise self._error("condition", expected=expected, got=condition)
        natural = lhs.quantization if stored_alike(lhs, rhs) else None
        return {"dst": result_like(self, lhs, dst, shape, natural)}


@dataclass(frozen=True, repr=False)
class Quantize(Operator):
    """From floats, or from another quantization, to the quantization that ``dst`` is given."""

    _slots = ELEMENTWISE

    def _infer(self, src: TensorInfo, dst: OutputInfo) -> Infos:
        if src.quantization is None and src.dtype not in FLOATS:
            raise self._error("src", expected=f"{names(FLOATS)}, or quantized", got=src)
        dtype = src.dtype if dst.dtype is None else dst.dtype
        if dtype not in QUANTIZED or dst.quantization is None:
            expected = (
                f"{names(QUANTIZED)} with a quantization, "
                "as in dst=OutputInfo(dtype, QuantizationInfo(scale, zero_point))"
            )
            raise self._error("dst", expected=expected, got=dst)
        return {"dst": TensorInfo(src.shape, dtype, dst.quantization)}


@dataclass(frozen=True, repr=False)
class Dequantize(Operator):
    """The real values of a quantized tensor: float32, unless ``dst`` is given as another float."""

    _slots = ELEMENTWISE

    def _infer(self, src: TensorInfo, dst: OutputInfo) -> Infos:
        if src.quantization is None:
            raise self._error("src", expected="quantized (Cast converts plain tensors)", got=src)
        dtype = FLOAT32 if dst.dtype is None else dst.dtype
        if dtype not in FLOATS:
            raise self._error("dst", expected=names(FLOATS), got=dst)
        return {"dst": TensorInfo(src.shape, dtype)}


@dataclass(frozen=True, repr=False)
class Cast(Operator):
    """The stored values as ``dtype``, whatever their quantization.

    Into an integer type, fractions are dropped, excess saturates and NaN becomes 0.
    """

    dtype: DTypeLike = parameter(element_type)

    _slots = ELEMENTWISE

    def _infer(self, src: TensorInfo, dst: OutputInfo) -> Infos:
        for name, dtype in (("src", src.dtype), ("dtype", element_type(self.dtype))):
            if dtype not in REALS:
                raise self._error(name, expected="of a real type", got=dtype.name)
        return {"dst": TensorInfo(src.shape, self.dtype, dst.quantization)}


@dataclass(frozen=True, repr=False)
class BitCast(Operator):
    """The same bits as ``dtype``, which must be as wide. Neither side may be bool."""

    dtype: DTypeLike = parameter(element_type)

    _slots = ELEMENTWISE

    def _infer(self, src: TensorInfo, dst: OutputInfo) -> Infos:
        result = TensorInfo(src.shape, self.dtype, dst.quantization)
        if result.dtype.itemsize != src.dtype.itemsize or BOOL in (src.dtype, result.dtype):
            raise self._error(
                "src", expected=f"as wide as {result.dtype}, and neither bool", got=src
            )
        return {"dst": result}


@dataclass(frozen=True, repr=False)
class Not(Operator):
    """The opposite of a bool, or an integer with every bit inverted."""

    _slots = ELEMENTWISE

    def _infer(self, src: TensorInfo, dst: OutputInfo) -> Infos:
        require_type(self, "src", src, plain=(*INTEGERS, BOOL), quantized=())
        return {"dst": src}
