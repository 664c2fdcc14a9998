"""A kernel as files for a C toolchain: an object, a header and the prepared constants."""

import os
import re
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from opslib._core.arguments import choice, file_path, integer_in, parse, refusal
from opslib._core.arrays import as_array
from opslib._core.kernel import Kernel
from opslib._core.operator import Operator, Resolved, name_of, resolve
from opslib._core.pack_checks import Signature
from opslib._core.tensor_info import INT32, INT64
from opslib._lowering import lower_kernel
from opslib._lowering.ir.tensors import Buffer
from opslib._lowering.planning.schedules import Schedules
from opslib.ops.graph import next_of
from .._codegen import Ptr, Scalar, Var, cache, compiler, system, when, where
from .._codegen.cpu_check import emit_cpu_check
from .._codegen.target import REQUEST_FOR_TILES, TARGETS, runnable_like
from .._codegen.values import scalar
from .._machine import typical_machine
from .._plan import CpuPlan, Step
from .._runtime.kernel import on_cpu
from .._runtime.program import Executable, prepared_buffers
from .._runtime.runner import encode
from .._runtime.scheduler import MAX_THREADS
from . import constants_file, entry_code
from .entry_code import Result
from .header import EXPORTED_FUNCTIONS, header, states

DEFAULT_THREADS = 4


def export(
    kernel: Kernel,
    folder: str | os.PathLike[str],
    constants: Mapping[str, Any] | None = None,
    *,
    name: str = "kernel",
    target: str | None = None,
    threads: int = DEFAULT_THREADS,
    state: Mapping[str, Any] | None = None,
) -> None:
    """Writes ``name`` as ``.o``, ``.h`` and ``.constants``, for any target; by default its own.

    ``constants`` are raw tensors by slot. A lent pool gets up to ``threads`` tasks at once.
    ``state`` is a model's `new_state`, which the header then lists with its first values.
    """
    plan = on_cpu("cpu.export", kernel)._executable.plan
    if not isinstance(folder, str | os.PathLike):
        raise refusal("cpu.export", "folder", "a path", folder)
    files = exported_files(
        *(kernel.op, resolve(kernel.op, kernel.infos), {} if constants is None else constants),
        name=name,
        target=kernel.target if target is None else target,
        threads=threads,
        winograd=plan.winograd,
        state={} if state is None else state,
    )
    write_files(parse("export", "folder", file_path, folder), files)


def write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).write_bytes(content)


def exported_files(
    op: Operator,
    infos: Resolved,
    constants: Mapping[str, Any],
    *,
    name: str,
    target: str,
    threads: int,
    winograd: bool = True,
    state: Mapping[str, Any] = {},
) -> dict[str, bytes]:
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,99}", name):
        raise refusal("export", "name", "a C identifier that starts with a letter", name)
    chosen = TARGETS[parse("export", "target", choice(TARGETS), target)]
    plan = CpuPlan(
        target=chosen,
        machine=typical_machine(chosen),
        threads=parse("export", "threads", integer_in(1, MAX_THREADS), threads),
        winograd=winograd,
    )
    lower_kernel(plan, op, infos)
    signature = Signature(name_of(op), infos, op._slots.outputs, (), 0)
    views = signature.constants(constants)
    schedules = Schedules(plan, name_of(op), plan.target.name)
    preparation = schedules.preparation(frozenset(views))
    executable = Executable(plan, preparation.schedule.positions, runnable_like(plan.target))
    # The code has scales, zero points and activations in it, and the header has those of the slots.
    # So only constants from the very same steps, on the same slots, give the answers they should.
    computation = preparation.layout, schedules.digest(schedules.whole.positions), infos
    content, offsets = constants_file.joined(
        prepared_buffers(executable, preparation, views),
        bytes.fromhex(cache.key_for(repr(computation))),
    )
    folding = preparation.folding
    offsets = {buffer: offsets[folding.kept[n]] for buffer, n in folding.places.items()}
    schedule = schedules.after([frozenset(views)])
    slots = [slot for slot in infos if slot not in views]

    numbers = {slot: number for number, slot in enumerate(slots)}

    def program(addresses: Callable[[int, Step], tuple[Any, Any]]) -> list[Any]:
        return encode(
            plan, schedule, addresses, lambda b: numbers[str(b.slot)], signature.dims, offsets
        )

    def emit() -> None:
        words = system.constant_words(program(partial(_emit_step, {})))
        _emit_functions(name, plan, words, len(slots), content, offsets)

    sizes = {
        "UNITS": plan.units,
        "WORKSPACE_SIZE": entry_code.workspace_size(
            program(lambda *_: (0, 0)), schedule.workspace_size
        ),
        "CONSTANTS_SIZE": len(content),
    }
    if not isinstance(state, Mapping) or not {*state, *map(next_of, state)}.issubset(slots):
        raise refusal("export", "state", "what new_state gives for this kernel's model", state)
    firsts = {slot: as_array(x) for slot, x in state.items()}
    for slot, x in firsts.items():
        if (x.shape, x.dtype) != (infos[next_of(slot)].shape, infos[next_of(slot)].dtype):
            raise refusal("export", f"the state {slot!r}", repr(infos[next_of(slot)]), x)
    functions = states(name, slots, firsts) + EXPORTED_FUNCTIONS.format(name=name)
    declarations = header(name, signature, slots, sizes, plan.target.name, functions)
    return {
        f"{name}.o": compiler.object_file(emit, plan.target, (f"{name}_init", f"{name}_run")),
        f"{name}.h": declarations.encode(),
        f"{name}.constants": content,
    }


def _emit_step(names: dict[str, str], position: int, step: Step) -> tuple[Scalar, Scalar]:
    """Gives the addresses of the step's code and params. ``names`` has the code so far."""
    if (description := step.routine.description) not in names:
        names[description] = f"step{position}"
        step.routine.emit(names[description])
    return system.address_of_function(names[description]), system.constant_bytes(step.params)


def _emit_functions(
    name: str,
    plan: CpuPlan,
    program: Scalar,
    slots: int,
    content: bytes,
    offsets: dict[Buffer, int],
) -> None:
    def are_not_needed(constants: Scalar) -> Scalar:
        return constants.eq(0) & (not offsets)

    entry_code.emit_task()
    emit_cpu_check(plan.target, compiler.triple_of(plan.target))
    with system.function(f"{name}_init", 2, result=INT32) as (constants, size):
        system.keep_to_baseline()
        fits = constants_file.is_intact(content, constants, size) | are_not_needed(constants)
        result = where(fits, Result.OK, Result.BAD_CONSTANTS)
        if plan.target.has_matrix_tiles:
            is_granted = system.call_c("syscall", *REQUEST_FOR_TILES).eq(0)
            result = where(is_granted, result, Result.NO_PERMISSION)
        is_supported = system.call_c("cpu_is_supported").ne(0)
        system.return_word(where(is_supported, result, Result.UNSUPPORTED_CPU).to(INT32))
    with system.function(f"{name}_run", 6, result=INT32) as (constants, *arguments):
        outcome = Var(scalar(Result.BAD_CONSTANTS, INT32))
        with when(constants_file.has_preface_of(content, constants) | are_not_needed(constants)):
            outcome.value = entry_code.run_entry(
                Ptr.at(program, INT64), constants, slots, arguments
            )
        system.return_word(outcome.value)
