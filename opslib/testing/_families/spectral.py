"""The strategies and the tolerance of Fourier transforms."""

from hypothesis import strategies as st

from opslib import ops
from opslib._core.tensor_info import FLOATS, DType, TensorInfo
from .._case import Case, strategy_for, tolerance_for
from .._strategies import shapes, tensors
from .common import image_count
from .intervals import EPSILON, Interval, magnitude, real_magnitude, within

# These take one product, four steps, two levels of those, and Bluestein's algorithm.
_lengths = st.sampled_from([8, 5, 2, 20, 37, 64, 400, 1100, 67, 134])


@strategy_for(ops.Fft, FLOATS)
def fft(draw: st.DrawFn, dtype: DType) -> Case:
    shape = list(draw(shapes(0, 2, most=9)))
    shape.insert(axis := draw(st.integers(0, len(shape))), draw(_lengths))
    length = draw(st.one_of(st.none(), st.just(1), _lengths))
    op = ops.Fft(axis, length=length, inverse=draw(st.booleans()), onesided=draw(st.booleans()))
    return Case(
        op,
        {
            "src": draw(
                tensors(TensorInfo((*shape, draw(st.integers(1, 2))), dtype), extremes=False)
            )
        },
    )


@strategy_for(ops.Stft, FLOATS)
def stft(draw: st.DrawFn, dtype: DType) -> Case:
    op = ops.Stft(draw(_lengths), draw(st.integers(1, 30)), onesided=draw(st.booleans()))
    shape = image_count(draw), op.length + draw(st.integers(0, 40)), draw(st.integers(1, 2))
    slots = [("src", shape), ("window", (op.length,))][: draw(st.integers(1, 2))]
    return Case(
        op, {slot: draw(tensors(TensorInfo(x, dtype), extremes=False)) for slot, x in slots}
    )


@tolerance_for(ops.Fft, ops.Stft)
def spectral_tolerance(case: Case, slot: str) -> Interval:
    """Rounding follows the largest numbers on either side, since every input meets every output."""
    peak = max(
        x.max(initial=0)
        for x in (real_magnitude(case, "src"), magnitude(case.expected[slot].astype(float)))
    )
    return within(case, slot, 32 * EPSILON * peak)
