"""The file of an export's constants: how it is written, and the generated code that checks it.

A preface of 64 bytes comes first: a signature, the format's version, the file's size, a digest of
the computation that the constants belong to, and the CRC-32 of all that follows the preface.
"""

import struct
import zlib
from collections.abc import Mapping
from functools import reduce
from typing import Any

import numpy as np

from opslib._core.arrays import CACHE_LINE, round_up
from opslib._core.pack import TensorView
from opslib._core.tensor_info import INT64, UINT32
from opslib._lowering.ir.tensors import Buffer
from .._codegen import Ptr, Scalar, Var, Vec, loop, system, when

_VERSION = 1
_PREFACE = struct.Struct("<8sqq32sq")
_CHECKSUM_WORD = 7


def joined(buffers: Mapping[Buffer, TensorView], digest: bytes) -> tuple[bytes, dict[Buffer, int]]:
    """The file's content, and the offset of each buffer in it."""
    parts: list[Any] = []
    offsets, size = {}, _PREFACE.size
    for buffer, view in buffers.items():
        offsets[buffer], size = size, size + round_up(buffer.nbytes, CACHE_LINE)
        parts += view.array, bytes(-buffer.nbytes % CACHE_LINE)
    checksum = reduce(lambda total, part: zlib.crc32(part, total), parts, 0)
    return b"".join(
        [_PREFACE.pack(b"opslib\0C", _VERSION, size, digest, checksum), *parts]
    ), offsets


def has_preface_of(content: bytes, constants: Scalar) -> Scalar:
    """The checksum is left out, since other weights for the same computation are welcome."""
    matches = Var(constants.ne(0))
    with when(matches.value):
        for n, word in enumerate(struct.unpack_from(f"<{_CHECKSUM_WORD}q", content)):
            matches.value &= Ptr.at(constants, INT64)[n].eq(word)
    return matches.value


def is_intact(content: bytes, constants: Scalar, size: Scalar) -> Scalar:
    """Whether the constants can take the place of ``content``, and are undamaged."""
    result = Var(size.eq(len(content)))
    with when(result.value):
        result.value = has_preface_of(content, constants)
    with when(result.value):
        words = Ptr.at(constants, INT64)
        checksum = _crc32(words + _PREFACE.size // 8, (len(content) - _PREFACE.size) // 8)
        result.value = checksum.eq(words[_CHECKSUM_WORD])
    return result.value


def _crc32(words: Ptr, count: int) -> Scalar:
    """zlib's checksum, eight bytes at a time, with a table for each byte of a word."""
    ones = 2**32 - 1
    rows = [
        [zlib.crc32(bytes([b, *[0] * (7 - n)]), ones) ^ ones for b in range(256)] for n in range(8)
    ]
    tables = Ptr.at(system.constant_bytes(np.array(rows, UINT32).tobytes()), UINT32)
    state = Var(ones)
    with loop(count) as index:
        word = words[index] ^ state.value
        entries = (tables[(word >> 8 * n & 0xFF) + 256 * n] for n in range(8))
        state.value = reduce(Vec.__xor__, entries).to(INT64)
    return state.value ^ ones
