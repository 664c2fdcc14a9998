"""The types in which a product's input and weights are multiplied.

    floats                       float32 multiply-adds
    8 bits, with AMX             byte products in matrix tiles
    8 bits, with VNNI or sdot    four byte products a lane
    other 8 bits                 both less their zero points as int16, two products a lane

Byte products leave the zero points in. The input's is corrected for in the packed weights, and the
weights' own by a term for each pixel. Where that term would cost too much, int16 is used instead.
"""

from typing import Any, NamedTuple

import numpy as np

from opslib._core.tensor_info import BYTES, FLOAT32, FLOATS, INT8, INT16, INT32, UINT8, DType
from opslib._lowering.ir.formulas.tracing import Formula, setting, trace
from opslib._lowering.ir.tasks.products import Product
from opslib.cpu._codegen import Target

# Up to this many pixels, fetching weights takes the time, so they stay bytes until in registers.
_FEW_PIXELS = 2
# Summing one pixel's inputs costs about as much as this many vector multiply-adds.
_LEAST_STEPS_SAVED = 16
# The fewest pixels for which AMX beats vectors: in one row, or in an input that must be flattened.
_LEAST_RUN, _LEAST_FLATTENED_RUN = 4, 8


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
    in_matrix_tiles: bool = False

    @property
    def word(self) -> int:
        """The number of input elements in a word."""
        return 4 // self.convert_src.dtype.itemsize

    def is_fused(self, target: Target) -> bool:
        """Whether one instruction multiplies and adds."""
        if self.word == 2:
            return target.is_x86 and target.has_byte_dot
        return self.word == 4 or target.has_fma


def choose_arithmetic(task: Product, target: Target) -> Arithmetic:
    src, weights = task.src.dtype, task.weights.dtype
    if src not in BYTES:
        return centred_arithmetic(task)

    weights_zero = task.weights_zero_point - _shift(weights, INT8)
    if weights_zero and not repays_pixel_terms(task, target):
        return centred_arithmetic(task)
    if target.has_byte_dot:
        # The source keeps a zero point, whose share of each sum is packed with the weights.
        if target.has_matrix_tiles and fills_matrix_tiles(task):
            sides = _as_byte(src, src), _as_byte(weights, INT8)
            return Arithmetic(
                "AMX int8", *sides, INT32, src.type(task.src_zero_point), weights_zero, True
            )
        wanted = UINT8 if target.is_x86 else INT8
        padding = wanted.type(task.src_zero_point - _shift(src, wanted))
        sides = _as_byte(src, wanted), _as_byte(weights, INT8)
        return Arithmetic("int8", *sides, INT32, padding, weights_zero)

    centred = centred_arithmetic(task)
    if task.rows.outputs * task.columns.outputs <= _FEW_PIXELS:
        return centred._replace(convert_weights=_as_byte(weights, INT8), weights_zero=weights_zero)
    return centred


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


def repays_pixel_terms(task: Product, target: Target) -> bool:
    """Whether bytes save more steps over int16 than it takes to sum each pixel's inputs."""
    saved = task.weights.info.size / task.weights.shape[0] / target.vector_bytes
    return task.groups == 1 and saved >= _LEAST_STEPS_SAVED


def fills_matrix_tiles(task: Product) -> bool:
    """Whether a tile would be full enough to beat the vector unit."""
    wide = task.columns.outputs
    has_a_run = wide >= _LEAST_RUN or task.rows.outputs * wide >= _LEAST_FLATTENED_RUN
    return has_a_run and task.src.shape[-1] > 0 and task.weights.info.size >= 128


def _shift(given: DType, wanted: DType) -> int:
    return np.iinfo(given).min - np.iinfo(wanted).min


def _as_byte(given: DType, wanted: DType) -> Formula:
    """Converts between int8 and uint8 by flipping the top bit, which subtracts `_shift`."""
    return trace(
        lambda x: x if given == wanted else (x.bits_as(UINT8) ^ 0x80).bits_as(wanted), given
    )
