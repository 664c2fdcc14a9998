"""A configured kernel as a C function of this process."""

from array import array
from functools import cached_property
from typing import Any

from opslib._core.kernel import Kernel, Pack
from opslib._core.pack import Immutable, Prepared, TensorPack
from opslib._core.pack_checks import WORKSPACE
from opslib._core.tensor_info import INT32, INT64, set_fields
from opslib._errors import PackError, listing
from opslib._pickling import reduced
from .._codegen import Ptr, compiler
from .._codegen.system import function, return_word
from .._codegen.target import baseline_target
from .._runtime.kernel import on_cpu
from .._runtime.program import address_in
from .._runtime.runner import encode
from . import entry_code
from .header import header


def _emit() -> None:
    entry_code.emit_task()
    with function("run", 6, result=INT32) as (context, *arguments):
        # The context is the number of slots and a program, which has the constants' own addresses.
        words = Ptr.at(context, INT64)
        return_word(entry_code.run_entry(words + 1, 0, words[0], arguments))


class EntryPoint(Immutable):
    """An ``opslib_entry`` at ``address``, to be called with ``context`` and tensors for ``slots``.

    If the kernel has Dims, one more tensor holds their values. Both addresses are good
    for as long as this object lives.
    """

    kernel: Kernel
    address: int
    context: int
    slots: tuple[str, ...]
    workspace_size: int
    _prepared: TensorPack

    def __init__(self, kernel: Kernel, /, *prepared: Pack) -> None:
        kernel = on_cpu("cpu.EntryPoint", kernel)
        given = kernel._signature.merge(prepared)
        if raw := [slot for slot, entry in given.items() if not isinstance(entry, Prepared)]:
            raise PackError(
                f"cpu.EntryPoint: slot {listing(raw)} holds a raw tensor; "
                "prepare it, or pass it with each call"
            )
        entries: dict[str, Any] = kernel._converted(given)
        schedule, kept = kernel._schedules.for_run(kernel._signature.check_present(entries, {}))
        slots = tuple(slot for slot in kernel.infos if slot not in entries)
        constants = {b: entries[slot].snapshot.buffers[n].address for b, slot, n in kept}
        executable, numbers = kernel._executable, {slot: n for n, slot in enumerate(slots)}
        words = encode(
            executable.plan,
            schedule,
            executable.addresses,
            lambda b: numbers[str(b.slot)],
            kernel.dims,
            constants,
        )
        code, context = (
            compiler.load("entry", _emit, baseline_target()),
            array("q", [len(slots), *words]),
        )
        set_fields(
            self,
            kernel=kernel,
            address=code.address("run"),
            context=address_in(context),
            slots=slots,
            workspace_size=entry_code.workspace_size(words, schedule.workspace_size),
            _prepared=TensorPack(given),
            _kept_alive=(code, context),
        )

    @property
    def header(self) -> str:
        """C that declares ``opslib_entry``, and describes this kernel under the name ``kernel``."""
        sizes = {"UNITS": len(self.kernel.window), "WORKSPACE_SIZE": self.workspace_size}
        kernel = self.kernel
        return header(
            "kernel", kernel._signature, self.slots, sizes, kernel.target, kernel.in_place
        )

    def run(self, *tensors: Any) -> None:
        """Runs on tensors for the slots and then a workspace. numba can compile this call."""
        entry_code.check_count(
            self.kernel._signature.owner, self.slots, self.workspace_size, len(tensors)
        )
        given = dict(zip((*self.slots, WORKSPACE), tensors, strict=False))
        on_cpu("cpu.EntryPoint", self.kernel)._run_alone(
            (self._prepared, given), self.workspace_size
        )

    @cached_property
    def _numba_type_(self) -> object:
        """numba asks for this, so only its users pay for its import."""
        from .numba_support import EntryType

        return EntryType(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return reduced("opslib.cpu.EntryPoint", self.kernel, self._prepared)

    def __repr__(self) -> str:
        return f"<EntryPoint of {self.kernel.op} on {listing(self.slots)}>"
