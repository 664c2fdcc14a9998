"""The types in which a product's input and weights are multiplied.

    floats                       float32 multiply-adds
    bfloat16                     as it is, by AMX, AVX-512's dot product or Arm's mmla
    8 bits, with Arm's mmla      two pixels by two filters, eight byte products each
    8 bits, with AMX             byte products in matrix tiles
    8 bits, with VNNI or sdot    four byte products a lane; on any x86 for weights of reduced range
    other 8 bits                 as int16, two products a lane; a matrix is widened in registers

Byte products leave the zero points in. The input's is corrected for in the packed weights, and the
weights' own by a term for each pixel. Where that term would cost too much, int16 is used instead.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from opslib._core.arrays import Array
from opslib._core.sizes import varies
from opslib._core.tensor_info import (
    BFLOAT16,
    BYTES,
    FLOAT32,
    FLOATS,
    INT8,
    INT16,
    INT32,
    UINT8,
    DType,
)
from opslib._lowering.ir.formulas.tracing import Formula, setting, trace
from opslib._lowering.ir.tasks.products import Product
from opslib.cpu._codegen import Target, amx

# Smaller weights stay in a cache even as int16.
_LEAST_NARROW_BYTES = 2**14
# Summing one pixel's inputs costs about as much as this many vector multiply-adds.
_LEAST_STEPS_SAVED = 16
# A matrix tile of fewer words than this is no quicker than vectors.
_LEAST_BFLOAT_GRAIN = 4


class Arithmetic(NamedTuple):
    """How input and weights are converted, so that a 32-bit *word* is one operand of `dot`."""

    name: str
    convert_src: Formula
    convert_weights: Formula
    total: DType
    # A real zero of the source, once converted.
    padding: np.number[Any]
    # What is left of the weights' zero point, once they are converted.
    weights_zero: int = 0
    # Whether the weights are packed for AMX, though too few pixels may still take vectors.
    in_matrix_tiles: bool = False
    # Whether Arm's mmla multiplies two words at a time.
    in_pairs: bool = False

    @property
    def word(self) -> int:
        """The number of input elements in a word."""
        return 4 // self.convert_src.dtype.itemsize

    def is_fused(self, target: Target) -> bool:
        """Whether one instruction multiplies and adds."""
        if self.word == 1:
            return target.has_fma
        return self.in_pairs or (target.has_byte_dot and (self.word == 4 or target.is_x86))


def multiplies_bfloats(task: Product, target: Target) -> bool:
    """Other depths would need padding, and a cell beyond the window could be infinite."""
    channels = task.src.shape[-1] // task.groups
    is_whole = not varies(channels) and channels > 0 and channels % (2 if target.is_x86 else 4) == 0
    return target.has_bfloat_dot and task.src.dtype == task.weights.dtype == BFLOAT16 and is_whole


def whole_grain(words: int) -> int:
    """The deepest step of a matrix tile that divides so many words, and so needs no padding."""
    return next(n for n in range(amx.WORDS, 0, -1) if words % n == 0)


def choose_arithmetic(task: Product, target: Target) -> Arithmetic:
    src, weights = task.src.dtype, task.weights.dtype
    if multiplies_bfloats(task, target):
        same = trace(lambda x: x, src)
        is_deep = whole_grain(task.src.shape[-1] // task.groups // 2) >= _LEAST_BFLOAT_GRAIN
        return Arithmetic(
            *(src.name, same, same, FLOAT32, src.type(0)),
            in_matrix_tiles=target.has_matrix_tiles and _fills_matrix_tiles(task) and is_deep,
            in_pairs=not target.is_x86,
        )
    if src not in BYTES:
        return centred_arithmetic(task)

    weights_zero = task.weights_zero_point - _shift(weights, INT8)
    if weights_zero and not repays_pixel_terms(task, target):
        return centred_arithmetic(task)
    if target.has_byte_dot or (task.has_reduced_range and target.is_x86):
        arithmetic = Arithmetic(
            "int8",
            _as_byte(src, src),
            _as_byte(weights, INT8),
            INT32,
            src.type(task.src_zero_point),
            weights_zero,
            target.has_matrix_tiles and _fills_matrix_tiles(task),
            in_pairs=target.has_mmla and task.src.shape[-1] > 0,
        )
        return arithmetic if arithmetic.in_matrix_tiles else in_vectors(arithmetic, task, target)
    centred = centred_arithmetic(task)
    # A matrix may meet a single row, and then fetching the weights takes the time.
    if task.is_matrix and task.weights.info.nbytes >= _LEAST_NARROW_BYTES:
        return centred._replace(convert_weights=_as_byte(weights, INT8), weights_zero=weights_zero)
    return centred


def in_vectors(arithmetic: Arithmetic, task: Product, target: Target) -> Arithmetic:
    """AMX takes an input of either signedness, but the vector instructions only one."""
    if arithmetic.word != 4:
        return arithmetic
    src, wanted = task.src.dtype, UINT8 if target.is_x86 else INT8
    padding = wanted.type(task.src_zero_point - _shift(src, wanted))
    return arithmetic._replace(convert_src=_as_byte(src, wanted), padding=padding)


def centred_arithmetic(task: Product) -> Arithmetic:
    """Converts input and weights to a type in which neither has a zero point."""
    src, weights = task.src.dtype, task.weights.dtype
    if src not in BYTES:
        total = FLOAT32 if src in FLOATS else src
        widen = trace(lambda x: x.to(total), src)
        return Arithmetic(total.name, widen, widen, total, total.type(0))
    # A byte less its zero point needs nine bits. Pairs of such products are summed in 32 bits.
    convert_src = trace(lambda x: x.to(INT16) - setting(task.src_zero_point, INT16), src)
    convert = trace(lambda x: x.to(INT16) - setting(task.weights_zero_point, INT16), weights)
    return Arithmetic("int16", convert_src, convert, INT32, np.int16(0))


def raw_weights(converted: Array, task: Product) -> Array:
    """Undoes any `Arithmetic.convert_weights`."""
    dtype = task.weights.dtype
    if dtype not in BYTES:
        return converted.astype(dtype)
    shift = task.weights_zero_point if converted.dtype == INT16 else _shift(dtype, INT8)
    return np.add(converted, shift, dtype=INT16).astype(dtype)


def repays_pixel_terms(task: Product, target: Target) -> bool:
    """Whether bytes save more steps over int16 than it takes to sum each pixel's inputs."""
    saved = math.prod(task.weights.shape[1:]) / target.vector_bytes
    return task.groups == 1 and saved >= _LEAST_STEPS_SAVED


def _fills_matrix_tiles(task: Product) -> bool:
    """Whether a tile of weights would be full enough to beat the vector unit."""
    return task.src.shape[-1] > 0 and math.prod(task.weights.shape[1:]) >= 128


def _shift(given: DType, wanted: DType) -> int:
    return np.iinfo(given).min - np.iinfo(wanted).min


def _as_byte(given: DType, wanted: DType) -> Formula:
    """Converts between int8 and uint8 by flipping the top bit, which subtracts `_shift`."""
    return trace(
        lambda x: x if given == wanted else (x.bits_as(UINT8) ^ 0x80).bits_as(wanted), given
    )
