"""An export's plan for each of its targets, and the constants that they have together."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from opslib._core.operator import Infos, Operator, Resolved, name_of
from opslib._core.pack import TensorView
from opslib._core.sizes import Dim
from opslib._lowering import lower_kernel
from opslib._lowering.ir.tensors import Buffer
from opslib._lowering.planning.constants import Origins
from opslib._lowering.planning.schedules import Schedules
from .._codegen import Target, cache
from .._codegen.target import runnable_like
from .._machine import typical_machine
from .._plan import MAX_SCALED_WINDOW, CpuPlan, Step
from .._runtime.program import Executable, prepared_buffers
from .._runtime.runner import encode
from . import constants_file, entry_code


class Variant(NamedTuple):
    plan: CpuPlan
    schedules: Schedules
    prepared: frozenset[str]
    # Where each constant buffer is in the file.
    offsets: Mapping[Buffer, int] = {}

    @staticmethod
    def of(
        op: Operator,
        infos: Resolved,
        prepared: frozenset[str],
        target: Target,
        *,
        threads: int,
        winograd: bool,
    ) -> "Variant":
        machine = typical_machine(target)
        plan = CpuPlan(
            target=target, machine=machine, threads=threads, winograd=winograd, is_exported=True
        )
        lower_kernel(plan, op, infos)
        return Variant(plan, Schedules(plan, name_of(op), target.name), prepared)

    def program(
        self,
        addresses: Callable[[int, Step], tuple[Any, Any]],
        slots: Sequence[str],
        dims: Sequence[Dim],
    ) -> list[Any]:
        numbers = {slot: number for number, slot in enumerate(slots)}
        schedule = self.schedules.after([self.prepared])
        return encode(
            self.plan, schedule, addresses, lambda b: numbers[str(b.slot)], dims, self.offsets
        )

    def workspace_size(self, slots: Sequence[str], dims: Sequence[Dim]) -> int:
        steps_need = self.schedules.after([self.prepared]).workspace_size
        return entry_code.workspace_size(self.program(lambda *_: (0, 0), slots, dims), steps_need)


def common_units(variants: Sequence[Variant]) -> int:
    """A window is scaled to the units that the chosen target has."""
    counts = {variant.plan.units for variant in variants}
    return min(counts) if len(counts) == 1 else min(*counts, MAX_SCALED_WINDOW)


def constants_of(
    variants: Sequence[Variant], views: Mapping[str, TensorView], infos: Infos
) -> tuple[bytes, list[Variant]]:
    """The file's content, and the variants with their offsets. Equal buffers are kept once."""
    stored: dict[Buffer, TensorView] = {}
    first: dict[object, Buffer] = {}
    homes, computation = [], list[object]([infos])
    for plan, schedules, prepared, _ in variants:
        schedule, layout, folding = preparation = schedules.preparation(prepared)
        executable = Executable(plan, schedule.positions, runnable_like(plan.target))
        origins, own = Origins(plan, folding.needed, {slot: slot for slot in prepared}), []
        for buffer, view in prepared_buffers(executable, preparation, views).items():
            # The same steps lay their data out alike on all targets of one vector width.
            key = origins[buffer], buffer.slot is None and plan.target.vector_bytes
            own.append(first.setdefault(key, buffer))
            stored.setdefault(own[-1], view)
        homes.append({buffer: own[n] for buffer, n in folding.places.items()})
        # The code has scales, zero points and activations in it, and the header has those of the
        # slots. So only constants from the very same steps, on the same slots, give right answers.
        computation += layout, schedules.digest(schedules.whole.positions)
    content, at = constants_file.joined(stored, bytes.fromhex(cache.key_for(repr(computation))))
    placed = zip(variants, homes, strict=True)
    return content, [x._replace(offsets={b: at[home[b]] for b in home}) for x, home in placed]
