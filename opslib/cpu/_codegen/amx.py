"""Intel's matrix tiles: eight registers, each of up to 16 rows of 64 bytes."""

from collections.abc import Iterator
from contextlib import contextmanager

from opslib._core.tensor_info import BFLOAT16, INT8, UINT8, DType
from opslib._errors import ConfigError
from .memory import Ptr, Strip
from .session import VOID, call, current_target
from .values import Vec, scalar

ROWS, WORDS = 16, 16

_PRODUCTS = {INT8: "tdpbssd", UINT8: "tdpbusd", BFLOAT16: "tdpbf16ps"}


def _number(tile: int) -> object:
    return scalar(tile, INT8).ir


@contextmanager
def configured(shapes: list[tuple[int, int]]) -> Iterator[None]:
    """Sets each tile's shape, as rows and 32-bit words, for the code inside the block."""
    if current_target().is_stand_in:
        raise ConfigError("export: for 'amx', a product of two constants needs a CPU with AMX")
    table = [1, *[0] * 63]
    for tile, (rows, words) in enumerate(shapes):
        table[16 + 2 * tile], table[48 + tile] = 4 * words, rows
    memory = Ptr.on_stack(UINT8, len(table))
    memory.store(Strip.whole(0, len(table)), Vec.of(table, UINT8))
    call("llvm.x86.ldtilecfg", VOID, memory.ir)
    yield
    call("llvm.x86.tilerelease", VOID)


def clear(tile: int) -> None:
    call("llvm.x86.tilezero", VOID, _number(tile))


def load(tile: int, start: Ptr, pitch: int, *, once: bool = False) -> None:
    """What is read only ``once`` does not push other lines out of the L1 cache."""
    stride = scalar(pitch * start.dtype.itemsize).ir
    call(f"llvm.x86.tileloadd{'t1' * once}64", VOID, _number(tile), start.ir, stride)


def store(tile: int, start: Ptr, pitch: int) -> None:
    stride = scalar(pitch * start.dtype.itemsize).ir
    call("llvm.x86.tilestored64", VOID, _number(tile), start.ir, stride)


def add_products(sums: int, cells: int, weights: int, cell_type: DType) -> None:
    """Weights are int8 or bfloat16, in rows of one word for each column of the sums."""
    call(f"llvm.x86.{_PRODUCTS[cell_type]}", VOID, *map(_number, (sums, cells, weights)))
