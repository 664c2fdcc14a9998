"""What the two reduction kernels share."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from opslib._core.arrays import ceil_div
from opslib._core.sizes import largest
from opslib._core.tensor_info import FLOAT64, INT32, TensorInfo
from opslib._lowering.ir.formulas.tracing import Instruction, trace
from opslib._lowering.ir.strides import LoopAxis, count
from opslib._lowering.ir.tasks.reductions import Reduction
from opslib._lowering.ir.tensors import temporary
from opslib.cpu._codegen import Index, Scalar, Vec, current_target, minimum, multiply_add
from ..common.coordinates import open_ended
from ..common.folds import COMBINE

# A reduction with fewer units than this is cut into parts, whose results are reduced in turn.
# The cut ignores the thread count, so that the result does too.
ENOUGH_UNITS = 16
_ELEMENTS_PER_PART = 2**15
SMALL_ELEMENTS = 2 * _ELEMENTS_PER_PART


class Folding(NamedTuple):
    """Rows of ``width`` elements, laid out along axes that are kept and axes that are folded."""

    kept: tuple[LoopAxis, ...]
    folded: tuple[LoopAxis, ...]
    width: int
    fold: str
    # For argmax and argmin, the element that beats no other.
    worst: float
    parts: int = 1
    # Set if the sizes vary, and this is for those runs that are too small to cut into parts.
    is_small: bool = False

    def cut(self, task: Reduction, units: int) -> tuple["Folding", Reduction]:
        """Cuts the reduction into enough parts. The task returned stores each part's result."""
        if self.is_small or (parts := _parts_worth(task, units)) <= 1:
            return self._replace(kept=open_ended(self.kept)), task
        partials = temporary(TensorInfo((parts, task.dst.info.size), task.load.dtype))
        as_is = trace(lambda result: result, partials.dtype)
        return self._replace(parts=parts), replace(task, dst=partials, finish=as_is)

    def part_and_rest(self, unit: Scalar) -> tuple[Index, Scalar]:
        outputs = count(self.kept)
        return (0, unit) if self.parts == 1 else (unit // outputs, unit % outputs)

    def share(self, total: Any, part: Index, grain: int = 1) -> tuple[Index, Index]:
        """Where a part begins and ends. Each begins at a multiple of ``grain``."""
        begin, end = (ceil_div(total, grain) * n // self.parts * grain for n in (part, part + 1))
        return begin, minimum(end, total) if total % grain != 0 else end

    def combining(self, one: Scalar) -> Callable[[Vec, Vec], Vec]:
        if self.fold == "sum" and one.dtype == FLOAT64 and current_target().has_fma:
            # On AMD, widening occupies the adders, so add by an FMA with a run-time factor of 1.
            return lambda term, total: multiply_add(term, one, total)
        return COMBINE[self.fold]


def _parts_worth(task: Reduction, units: int) -> int:
    if (units := largest(units)) >= ENOUGH_UNITS:
        return 1
    parts = min(largest(task.src.info.size) // _ELEMENTS_PER_PART, 4 * ENOUGH_UNITS) // units
    # Of an odd number of pieces, two threads would get unequal shares.
    return parts - (parts * units) % 2


def only_widens(code: Sequence[Instruction]) -> bool:
    return [instruction.primitive for instruction in code] == ["input", "convert"]


def sums_plain_bytes(task: Reduction) -> bool:
    is_byte = task.src.dtype.itemsize == 1 and task.load.dtype == INT32
    return task.fold == "sum" and is_byte and only_widens(task.load.code)


def cycles_of(task: Reduction, lanes: int, units: int) -> float:
    return task.src.info.size / lanes * 1.5 + 10 * units
