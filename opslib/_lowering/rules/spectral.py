"""Fourier transforms, as products with small matrices.

A length of ``a * b`` takes Bailey's four steps: transforms of length a, twiddle factors, transforms
of length b, and a transposition. A large prime takes Bluestein's algorithm. A complex float32 is
held in one uint64, so that copies and maps treat it as one element.
"""

from typing import Any

import numpy as np

from opslib import ops
from opslib._core.arrays import Array
from opslib._core.tensor_info import FLOAT32, UINT32, UINT64, TensorInfo
from ..ir.formulas.tracing import Expr
from ..ir.plan import Plan
from ..ir.strides import as_lines
from ..ir.tasks.movement import Copy
from ..ir.tensors import Tensor, temporary
from .dispatch import applied, rule_for
from .elementwise import as_float32, mapped, tabulated, written_as_float32
from .movement import permuted

# A length up to the first of these is one product, and so is a prime up to the second.
_MAX_RADIX, _MAX_PRIME = 32, 61


def _parts(number: Expr) -> tuple[Expr, Expr]:
    return number.to(UINT32).bits_as(FLOAT32), (number >> 32).to(UINT32).bits_as(FLOAT32)


def _product(first: Expr, second: Expr) -> Expr:
    (a, b), (c, d) = _parts(first), _parts(second)
    real, imaginary = (x.bits_as(UINT32).to(UINT64) for x in (a * c - b * d, a * d + b * c))
    return real | imaginary << 32


def _times(plan: Plan[Any], numbers: Tensor, factors: Array) -> Tensor:
    return mapped(plan, _product, numbers, factors.astype(np.complex64).view(UINT64))


def _roots(rows: int, columns: int, turn: int) -> Array:
    roots = np.exp(-2j * np.pi * (np.outer(range(rows), range(columns)) % abs(turn)) / turn)
    # This makes the zeros exact, so that the last bin of a real signal stays real.
    return np.asarray(roots.round(15))


def _fitted(plan: Plan[Any], rows: Tensor, length: int) -> Tensor:
    """The rows cut, or padded with zeros."""
    if (excess := length - rows.shape[1]) == 0:
        return rows
    op = ops.Pad([(0, 0), (0, excess)]) if excess > 0 else ops.Slice(np.s_[:, :length])
    return applied(plan, op, src=rows)  # type: ignore[no-any-return]


def _transformed(plan: Plan[Any], rows: Tensor, sign: int, scale: float = 1) -> Tensor:
    """The transform of each row, times ``scale``. ``sign`` is -1 for the inverse."""
    count, length = rows.shape
    factors = (n for n in range(2, _MAX_PRIME + 1) if length % n == 0)
    radix = max(factors, key=lambda n: (n <= _MAX_RADIX, -abs(n * n - length)), default=0)
    if length <= _MAX_RADIX or radix == length:
        roots = _roots(length, length, sign * length) * scale
        matrix = np.stack([roots, 1j * roots], 1).astype(np.complex64).view(FLOAT32)
        pairs, weights = (
            rows.viewed((count, 2 * length), FLOAT32),
            tabulated(plan, matrix.reshape(2 * length, -1)),
        )
        return applied(plan, ops.MatMul(), lhs=pairs, rhs=weights).viewed(rows.shape, UINT64)  # type: ignore[no-any-return]
    if not radix:
        return _by_convolution(plan, rows, sign, scale)
    rest = length // radix
    columns = permuted(plan, rows.viewed((count, radix, rest)), (0, 2, 1))
    first = _transformed(plan, columns.viewed((count * rest, radix)), sign, scale)
    turned = _times(plan, first.viewed(columns.shape), _roots(rest, radix, sign * length))
    second = _transformed(
        plan, permuted(plan, turned, (0, 2, 1)).viewed((count * radix, rest)), sign
    )
    return permuted(plan, second.viewed((count, radix, rest)), (0, 2, 1)).viewed(rows.shape)


def _by_convolution(plan: Plan[Any], rows: Tensor, sign: int, scale: float) -> Tensor:
    length = rows.shape[1]
    size = 1 << (2 * length - 2).bit_length()
    chirp = np.exp(-1j * sign * np.pi * (np.arange(length) ** 2 % (2 * length)) / length)
    kernel = np.concatenate([chirp, np.zeros(size - 2 * length + 1), chirp[:0:-1]]).conj()
    spectrum = _transformed(plan, _fitted(plan, _times(plan, rows, chirp), size), 1)
    sums = _transformed(plan, _times(plan, spectrum, np.fft.fft(kernel) / size), -1)
    return _times(plan, _fitted(plan, sums, length), chirp * scale)


@rule_for(ops.Fft)
def lower_fft(plan: Plan[Any], op: ops.Fft, src: Tensor, dst: Tensor) -> None:
    (outer, size, inner), length = (
        as_lines(src.shape[:-1], op.axis % src.info.ndim),
        op._length(src.info),
    )
    if not size:
        applied(plan, ops.Fill(dst.shape, dtype=dst.dtype), dst=dst)
        return
    x = as_float32(plan, src)
    if src.shape[-1] == 1:
        x = mapped(plan, lambda x: x.bits_as(UINT32).to(UINT64), x)
    rows = permuted(plan, x.viewed((outer, size, inner), UINT64), (0, 2, 1)).viewed(
        (outer * inner, size)
    )
    if op.inverse and op.onesided:
        # A bin that stands for its mirror image too counts twice in the real part.
        bins = np.arange(length // 2 + 1)
        rows = _times(plan, _fitted(plan, rows, bins.size), np.where(2 * bins % length, 2, 1))
    rows = _transformed(
        plan, _fitted(plan, rows, length), *((-1, 1 / length) if op.inverse else (1, 1))
    )
    word, spacing = (UINT64, 1) if dst.shape[-1] == 2 else (UINT32, 2)
    with written_as_float32(plan, dst) as reals:
        target = reals.viewed((outer, dst.shape[op.axis], inner), word)
        plan.add(
            Copy(rows.start(word), target, (inner * length * spacing, spacing, length * spacing))
        )


@rule_for(ops.Stft)
def lower_stft(
    plan: Plan[Any], op: ops.Stft, src: Tensor, dst: Tensor, window: Tensor | None = None
) -> None:
    _, samples, parts = src.shape
    frames = temporary(TensorInfo((*dst.shape[:2], op.length, parts), FLOAT32))
    plan.add(Copy(as_float32(plan, src), frames, (samples * parts, op.hop * parts, parts, 1)))
    if window:
        frames = mapped(
            plan, lambda x, gain: x * gain.to(FLOAT32), frames, window.viewed((op.length, 1))
        )
    with written_as_float32(plan, dst) as reals:
        lower_fft(plan, ops.Fft(onesided=op.onesided), frames, reals)
