"""Tells whether memory has changed, in one pass over it on all threads, and with no copy of it.

Each quarter of a piece gets two sums of UMAC's hash NH. Their key is random and never leaves the
process, so whatever the change, both stay the same with a probability below 2**-60.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numba
import numpy as np
from numba.extending import intrinsic

from opslib import cpu, ops
from opslib._core.arrays import Array
from opslib._core.sizes import Dim
from opslib._core.tensor_info import INT64, UINT64, TensorInfo

# Memory serves the four quarters side by side faster than one after another.
_PIECE_BYTES, _SUMS = 2**16, 8
_PIECES = Dim("pieces", min=0, max=2**26)
# It serves a quarter and the up to 31 bytes left over. Second sums read it one word further on.
_KEY = np.random.default_rng().integers(2**64, size=_PIECE_BYTES // 32 + 32, dtype=UINT64)
_HALF, _LOW_HALF = np.uint64(32), np.uint64(2**32 - 1)


@intrinsic
def _pointer(typing_context: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(signature.return_type))

    return numba.types.voidptr(address), emit


@numba.njit
def _added(sums: Any, word: Any, key: Array, n: int) -> Any:
    first, second = word + key[n], word + key[n + 1]
    return (
        sums[0] + (first & _LOW_HALF) * (first >> _HALF),
        sums[1] + (second & _LOW_HALF) * (second >> _HALF),
    )


@numba.njit
def _hash(addresses: Array, sizes: Array, key: Array, dst: Array, begin: int, end: int) -> None:
    for piece in range(begin, end):
        start, count = _pointer(addresses[piece]), sizes[piece] // 32
        words = numba.carray(start, (4, count), np.uint64)
        a = b = c = d = np.uint64(0), np.uint64(0)
        for n in range(count):
            a, b = _added(a, words[0, n], key, n), _added(b, words[1, n], key, n)
            c, d = _added(c, words[2, n], key, n), _added(d, words[3, n], key, n)
        for n, byte in enumerate(numba.carray(start, sizes[piece], np.uint8)[32 * count :]):
            a = _added(a, byte, key, count + n)
        for n, total in enumerate(a + b + c + d):
            dst[piece, n] = total


@dataclass(frozen=True)
class _Hash(ops.CustomOperator):
    inputs = ("addresses", "sizes", "key")

    def infer(self, **inputs: TensorInfo) -> TensorInfo:
        return TensorInfo((_PIECES, _SUMS), UINT64)

    def on_cpu(self, **infos: TensorInfo) -> cpu.NumbaKernel:
        return cpu.NumbaKernel(_hash, units=_PIECES, cycles=_PIECES * (_PIECE_BYTES // 8))


@cache
def _hasher(threads: int) -> Any:
    table = TensorInfo((_PIECES,), INT64)
    infos = {"addresses": table, "sizes": table, "key": TensorInfo.of(_KEY)}
    return cpu.Backend(threads=threads).configure(_Hash(), **infos)


class Fingerprints:
    """Those of some dense arrays, as they are now."""

    def __init__(self, arrays: Sequence[Array], threads: int) -> None:
        self._hash, sizes = _hasher(threads), np.array([x.nbytes for x in arrays])
        starts = [np.arange(0, size, _PIECE_BYTES) for size in sizes]
        self._owners = np.repeat(np.arange(len(arrays)), [*map(len, starts)])
        self._starts = np.concatenate(starts)
        self._sizes = np.minimum(sizes[self._owners] - self._starts, _PIECE_BYTES)
        self._known = self._sums([x.ctypes.data for x in arrays])

    def _sums(self, addresses: Sequence[int]) -> Any:
        starts = np.array(addresses)[self._owners] + self._starts
        return self._hash(addresses=starts, sizes=self._sizes, key=_KEY)

    def changed_at(self, addresses: Sequence[int]) -> set[int]:
        """The positions of the arrays that differ from what is at their ``addresses``."""
        pieces = np.flatnonzero(self._sums(addresses) != self._known) // _SUMS
        return set(self._owners[pieces].tolist())
