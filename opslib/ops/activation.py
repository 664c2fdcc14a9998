"""Element-wise activation functions, alone or fused into another operator."""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, get_args

import numpy as np

from .._arguments import bound, choice, finite, number, optional, short
from .._operator import ELEMENTWISE, Infos, Operator, parameter
from .._tensor_info import FLOATS, REALS, OutputInfo, QuantizationInfo, TensorInfo, set_fields
from ._rules import require_type, result_like
from ._tracing import Traced, traced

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
    "hard_sigmoid",
]

INTEGERS = tuple(dtype for dtype in REALS if dtype.kind in "iu")
# What plain integers take, besides the clamps.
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
    if isinstance(value, Traced):
        return value
    if callable(value):
        return traced(value, fused_form)
    return "identity" if value is None else _known_function(value)


def _limit(value: Any) -> float:
    """As `bound`, but an integer that is no float32 stays exact, for integer tensors."""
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
