"""Programs: some of a plan's steps, encoded as the scheduler reads them."""

import ctypes
from array import array
from collections.abc import Collection, Mapping, Sequence
from typing import TypeAlias

from opslib._core.arrays import address_of, aligned_zeros
from opslib._core.dims import Sizes
from opslib._core.pack import TensorView
from opslib._core.progress import watcher
from opslib._core.sizes import Dim
from opslib._core.tensor_info import UINT8
from opslib._errors import KernelError, OutOfRangeError
from opslib._lowering.ir.tensors import Buffer
from opslib._lowering.planning.schedules import Preparation, Schedule
from .._codegen import Target
from .._plan import CpuPlan, Step
from .loader import runtime
from .runner import STEP_BITS, encode
from .scheduler import SHARED, Call
from .tables import Header

Words: TypeAlias = "array[int]"


def address_in(words: Words) -> int:
    return words.buffer_info()[0]


def address_of_bytes(data: bytes) -> int:
    return ctypes.cast(ctypes.c_char_p(data), ctypes.c_void_p).value or 0


class Executable:
    """A plan with the code of some steps loaded. ``pool`` is an address, if not the process's."""

    def __init__(
        self, plan: CpuPlan, positions: Sequence[int], target: Target, pool: int = 0
    ) -> None:
        self.plan, self.pool = plan, pool or runtime().pool_address
        self._code = {n: plan.steps[n].routine.load(target) for n in watcher.get()(positions)}
        self.functions = {n: code.address("step") for n, code in self._code.items()}

    def addresses(self, position: int, step: Step) -> tuple[int, int]:
        return self.functions[position], address_of_bytes(step.params)


class Program:
    """Runs a schedule. The buffers that have no place in the workspace come with each call."""

    def __init__(
        self, executable: Executable, schedule: Schedule, dims: Sequence[Dim] = ()
    ) -> None:
        self._dims, self._pool = dims, executable.pool
        self._plan, self._positions = executable.plan, schedule.positions
        table: dict[Buffer, int] = {}
        words = encode(
            self._plan,
            schedule,
            executable.addresses,
            lambda b: table.setdefault(b, len(table)),
            dims,
        )
        self._table, self._words = tuple(table), array("q", words)

    def call(self, slots: Mapping[str, int], outside: Mapping[Buffer, int], sizes: Sizes) -> Words:
        """The scheduler's record of a run on these addresses. A filled program may follow it."""
        addresses = (
            outside[b] + b.lead if b in outside else slots[str(b.slot)] for b in self._table
        )
        record = array("q", [address_in(self._words), self._pool, *addresses])
        if self._dims:
            start, values = len(record), array("q", [sizes[dim] for dim in self._dims])
            record.frombytes(bytes(8 * self._words[Header.LENGTH]))
            record[Call.PROGRAM] = address_in(record) + 8 * start
            runtime().fill(address_in(self._words), address_in(values), record[Call.PROGRAM])
        return record

    def unfilled(self, record: Words) -> list[int]:
        """Such a record, with the program that has no sizes yet."""
        return [address_in(self._words), *record[Call.POOL : Call.TENSORS + len(self._table)]]

    def places(self, outside: Collection[Buffer]) -> dict[str, int]:
        """The word of such a record that has each raw slot's address."""
        table = enumerate(self._table, Call.TENSORS)
        return {str(buffer.slot): n for n, buffer in table if buffer not in outside}

    def run(self, record: Words, workspace: int, end: int = SHARED) -> None:
        if result := runtime().run(address_in(record), workspace, 0, end, ()):
            raise self.error(result)

    def error(self, result: int) -> BaseException:
        """The exception for a result of `run_program` that is not zero."""
        if result < 0:
            from .numba_errors import exception_at

            return exception_at(-result)
        status, number = divmod(result, 1 << STEP_BITS)
        if (position := self._positions[number - 1]) in self._plan.checks:
            return OutOfRangeError(self._plan.checks[position].message)
        name, _ = self._plan.own_kernels[position]
        return KernelError(f"{name}: its function returned {ctypes.c_int32(status).value}")


def prepared_buffers(
    executable: Executable, preparation: Preparation, constants: Mapping[str, TensorView]
) -> dict[Buffer, TensorView]:
    kept, schedule = preparation.folding.kept, preparation.schedule
    # Zeroed, so that the gaps in a layout show nothing of this process in an exported file.
    copies = {b: TensorView.on_host(aligned_zeros((b.nbytes,), UINT8)) for b in kept}
    for buffer, copy in copies.items():
        if buffer.slot is not None:
            ctypes.memmove(
                copy.address, constants[buffer.slot].address - buffer.lead, buffer.nbytes
            )
    program = Program(executable, schedule)
    record = program.call(
        {slot: tensor.address for slot, tensor in constants.items()},
        {buffer: copy.address for buffer, copy in copies.items()},
        {},
    )
    workspace = aligned_zeros((schedule.workspace_size,), UINT8)
    program.run(record, address_of(workspace))
    return copies
