"""Recurrent layers.

Weights stack their directions, then their gates, then each gate's units, as rows.
"""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, get_args

import numpy as np

from opslib._core.arguments import boolean, choice, integer_in, optional, positive_finite, several
from opslib._core.operator import Infos, Operator, Slots, parameter
from opslib._core.tensor_info import (
    BYTES,
    INT8,
    INT16,
    INT32,
    INT64,
    UINT8,
    OutputInfo,
    QuantizationInfo,
    TensorInfo,
    scales,
    zero_points,
)
from ._checks import require_rank, require_type
from ._product_types import require_exact_sums
from .elementwise import Fused, fused_form

__all__ = ["BasicQuantizedLstm", "Gru", "Lstm", "QuantizedLstm", "Rnn"]

Direction = Literal["forward", "reverse", "both"]
Coupling = Literal["input", "forget"]
Range = Literal["row", "symmetric_row", "tensor"]
GATES = "input", "forget", "cell", "output"
# This is added to the variance in an LSTM's layer norm.
NORM_EPSILON = 1e-8


class Sizes(NamedTuple):
    length: int
    batch: int
    directions: int
    units: int
    # The width of the hidden state, which differs from the units only with a projection.
    width: int


@dataclass(frozen=True, repr=False, kw_only=True)
class Recurrent(Operator):
    """``src`` is (length, batch, in), or (batch, length, in) unless ``time_major``.

    ``dst`` has the hidden state after each step, with the directions side by side. States are
    (directions, batch, width), and start at zero if they are left out. Beyond a sequence's entry in
    ``lengths``, its state stays as it is and ``dst`` is zero.
    """

    direction: Direction = parameter(choice(get_args(Direction)), "forward")
    time_major: bool = parameter(boolean, True)

    if TYPE_CHECKING:

        @property
        def _gates(self) -> Sequence[str]: ...

    def _sizes(self, infos: Mapping[str, Any]) -> Sizes:
        src, recurrent = infos["src"], infos["recurrent"]
        require_rank(self, "src", src, 3, "a sequence of batches or a batch of sequences")
        require_rank(self, "recurrent", recurrent, 2, "(directions * gates * units, width)")
        directions = 1 + (self.direction == "both")
        units, rest = divmod(recurrent.shape[0], count := directions * len(self._gates))
        if rest or not units or not recurrent.shape[1] or not src.shape[2]:
            expected = f"{count} times the units high, and with no size of 0 here or in src's last"
            raise self._error("recurrent", expected=expected, got=recurrent)
        length, batch = src.shape[:2] if self.time_major else src.shape[1::-1]
        return Sizes(length, batch, directions, units, recurrent.shape[1])

    def _shapes(
        self, given: Mapping[str, Any], *, has_projection: bool
    ) -> dict[str, tuple[int, ...]]:
        """The shapes of all the slots that any recurrent layer has."""
        _, batch, directions, units, width = self._sizes(given)
        src, rows = given["src"], directions * len(self._gates) * units
        return {
            "weights": (rows, src.shape[2]),
            "recurrent": (rows, width if has_projection else units),
            **dict.fromkeys(("bias", "recurrent_bias", "norm"), (rows,)),
            "peepholes": (rows - directions * units,),
            "projection": (directions * width, units),
            "projection_bias": (directions * width,),
            **dict.fromkeys(("hidden", "last_hidden"), (directions, batch, width)),
            **dict.fromkeys(("cell", "last_cell"), (directions, batch, units)),
            "lengths": (batch,),
            "dst": (*src.shape[:2], directions * width),
        }

    def _checked_shapes(self, given: Mapping[str, Any]) -> dict[str, tuple[int, ...]]:
        shapes = self._shapes(given, has_projection="projection" in given)
        for slot in self._slots.inputs[1:]:
            if slot in given and given[slot].shape != shapes[slot]:
                raise self._error(slot, expected=f"of shape {shapes[slot]}", got=given[slot])
        if "projection_bias" in given and "projection" not in given:
            expected = "left out without a projection"
            raise self._error("projection_bias", expected=expected, got=given["projection_bias"])
        if "lengths" in given:
            require_type(self, "lengths", given["lengths"], plain=(INT32, INT64), quantized=())
        return shapes


MATRICES = "weights", "recurrent", "projection"


def _slots(*own: str, has_cell: bool = False) -> Slots:
    states = ("hidden", "cell")[: 1 + has_cell]
    optional = "bias", *states, "lengths", *own
    lasts = tuple(f"last_{state}" for state in states)
    pairs = tuple(zip(states, lasts, strict=True))
    return Slots(("src", "weights", "recurrent", *optional), ("dst", *lasts), optional, pairs)


@dataclass(frozen=True, repr=False, kw_only=True)
class RealRecurrent(Recurrent):
    """A layer of floats. ``clip`` bounds the arguments of the gates' activations.

    A matrix may be 8-bit. Its input is then quantized in each step, by the range of ``quantize``.
    """

    clip: float | None = parameter(optional(positive_finite), None)
    quantize: Range = parameter(choice(get_args(Range)), "row")

    def _infer(self, /, **given: Any) -> Infos:
        shapes, src = self._checked_shapes(given), given["src"]
        require_type(self, "src", src, quantized=())
        for slot in (slot for slot in self._slots.inputs if slot in given and slot != "lengths"):
            info, codes = given[slot], BYTES if slot in MATRICES else ()
            if info.quantization is None or info.dtype not in codes:
                require_type(self, slot, info, plain=(src.dtype,), quantized=codes)
            else:
                require_exact_sums(self, TensorInfo((), UINT8), info, info.shape[1])
        return {slot: TensorInfo(shapes[slot], src.dtype) for slot in self._slots.outputs}


@dataclass(frozen=True, repr=False)
class Rnn(RealRecurrent):
    """``hidden = activation(weights @ x + recurrent @ hidden + bias)``."""

    activation: Fused = parameter(fused_form, "tanh")

    _slots = _slots()
    _gates = ("hidden",)


@dataclass(frozen=True, repr=False)
class Gru(RealRecurrent):
    """A gated recurrent unit, with its gates in the order reset, update, candidate.

    ``recurrent_bias`` is added to the recurrent product. With ``linear_before_reset`` the reset
    gate scales the candidate's share of that sum, and otherwise the state that goes into it.
    """

    _: KW_ONLY
    linear_before_reset: bool = parameter(boolean, True)
    activations: Sequence[Fused] = parameter(several(fused_form, 2), ("logistic", "tanh"))

    _slots = _slots("recurrent_bias")
    _gates = "reset", "update", "candidate"


_LSTM_SLOTS = _slots("peepholes", "norm", "projection", "projection_bias", has_cell=True)


@dataclass(frozen=True, repr=False)
class Lstm(RealRecurrent):
    """A long short-term memory, with its gates in the order input, forget, cell, output.

    The gate that ``coupled`` names has no weights, and is one minus the other. ``activations`` are
    those of the three sigmoid gates, of the cell gate, and of the cell on its way out.
    """

    _: KW_ONLY
    coupled: Coupling | None = parameter(optional(choice(get_args(Coupling))), None)
    activations: Sequence[Fused] = parameter(several(fused_form, 3), ("logistic", "tanh", "tanh"))
    cell_clip: float | None = parameter(optional(positive_finite), None)
    projection_clip: float | None = parameter(optional(positive_finite), None)

    _slots = _LSTM_SLOTS

    @property
    def _gates(self) -> Sequence[str]:
        return [gate for gate in GATES if gate != self.coupled]


def _require_codes(op: Operator, slot: str, info: TensorInfo, dtype: Any, zero: int | None) -> None:
    """Requires a quantization of that type, along the rows if it is per channel."""
    quantization = info.quantization
    if info.dtype != dtype or quantization is None or quantization.axis not in (None, 0):
        raise op._error(slot, expected=f"{dtype}, quantized per tensor or per row", got=info)
    if zero is not None and (zero_points(info) != zero).any():
        raise op._error(slot, expected=f"of the zero point {zero}", got=info)


def _with_states(op: Recurrent, given: Mapping[str, Any], cell: QuantizationInfo | None) -> Infos:
    """The outputs of an integer layer, which take their quantizations from the states."""
    shapes, dtype = op._checked_shapes(given), given["src"].dtype

    def quantization_of(*slots: str) -> QuantizationInfo | None:
        return next(
            (given[x].quantization for x in slots if x in given and given[x].quantization), None
        )

    hidden = quantization_of("hidden", "dst", "last_hidden") or given["src"].quantization
    outputs = {
        "dst": TensorInfo(shapes["dst"], dtype, hidden),
        "last_hidden": TensorInfo(shapes["hidden"], dtype, hidden),
        "last_cell": TensorInfo(
            shapes["cell"], INT16, quantization_of("cell", "last_cell") or cell
        ),
    }
    for slot in ("hidden", "cell"):
        require_type(op, slot, last := outputs[f"last_{slot}"], plain=())
        if given.get(slot, last) != last:
            raise op._error(slot, expected=repr(last), got=given[slot])
    for slot in ("bias", "projection_bias"):
        if slot in given and given[slot].dtype != INT32:
            raise op._error(slot, expected="int32", got=given[slot])
    return outputs


# A gate's sums have this scale when they meet its activation.
GATE_SCALE = 2.0**-12
_Q11 = QuantizationInfo(2.0**-11)


@dataclass(frozen=True, repr=False)
class QuantizedLstm(Recurrent):
    """An `Lstm` in integers, as ACL's QLSTMLayer and TFLite's 8x8-to-16 LSTM compute it.

    ``src`` and the hidden state are int8, the matrices symmetric int8, and the cell, ``norm`` and
    ``peepholes`` symmetric int16. ``gate_scales`` are those of the sums that go into ``norm``.
    ``hidden_scale`` and ``hidden_zero_point`` are of the values that go into ``projection``.
    """

    _: KW_ONLY
    coupled: Coupling | None = parameter(optional(choice(get_args(Coupling))), None)
    cell_clip: float | None = parameter(optional(positive_finite), None)
    projection_clip: float | None = parameter(optional(positive_finite), None)
    gate_scales: Sequence[float] = parameter(several(positive_finite, 4), GATE_SCALE)
    hidden_scale: float | None = parameter(optional(positive_finite), None)
    hidden_zero_point: int | None = parameter(optional(integer_in(-128, 127)), None)

    _slots = _LSTM_SLOTS

    @property
    def _gates(self) -> Sequence[str]:
        return [gate for gate in GATES if gate != self.coupled]

    def _infer(self, /, **given: Any) -> Infos:
        require_type(self, "src", given["src"], plain=(), quantized=(INT8,))
        outputs = _with_states(self, given, _Q11)
        for slot in (slot for slot in (*MATRICES, "peepholes", "norm") if slot in given):
            _require_codes(self, slot, given[slot], INT8 if slot in MATRICES else INT16, 0)
            if slot in MATRICES:
                # Half of int32 is left for the bias.
                require_exact_sums(
                    self, TensorInfo((), UINT8), given[slot], 2 * given[slot].shape[1]
                )
        cell = outputs["last_cell"]
        if zero_points(cell) or round(float(np.log2(scales(cell))), 3) not in range(-15, -8):
            expected = "symmetric, at a power of two from 2**-15 to 2**-9"
            raise self._error("cell", expected=expected, got=cell)
        if "norm" in given and self._sizes(given).units > 2**20:
            raise self._error("norm", expected="for at most 2**20 units", got=given["norm"])
        return outputs


BASIC_CODES = QuantizationInfo(1 / 128, 128)


@dataclass(frozen=True, repr=False)
class BasicQuantizedLstm(Recurrent):
    """An `Lstm` in integers, as ACL's LSTMLayerQuantized computes it.

    ``src`` and the hidden state are uint8 at the scale 1/128 and the zero point 128. The two
    matrices are uint8 with one quantization, and the cell is int16 at the scale 2**-11.
    """

    _slots = _slots(has_cell=True)
    _gates = GATES

    def _infer(self, /, **given: Any) -> Infos:
        outputs, weights = _with_states(self, given, _Q11), given["weights"]
        require_type(self, "weights", weights, plain=(), quantized=(UINT8,))
        for slot, info, wanted in (
            ("src", given["src"], OutputInfo(UINT8, BASIC_CODES)),
            ("hidden", outputs["last_hidden"], OutputInfo(UINT8, BASIC_CODES)),
            ("cell", outputs["last_cell"], OutputInfo(INT16, _Q11)),
            ("recurrent", given["recurrent"], OutputInfo(UINT8, weights.quantization)),
        ):
            if OutputInfo(info.dtype, info.quantization) != wanted:
                raise self._error(
                    slot, expected=f"{wanted.dtype} with {wanted.quantization}", got=info
                )
        depth = weights.shape[1] + given["recurrent"].shape[1]
        require_exact_sums(self, given["src"], weights, 2 * depth)
        return outputs
