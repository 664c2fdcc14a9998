"""A kernel as files for a C toolchain: an object, a header and the prepared constants."""

import os
import re
import struct
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..._arguments import choice, file_path, integer_in, parse, refusal
from ..._arrays import CACHE_LINE, round_up
from ..._kernel import Kernel
from ..._lowering.lower import lower_kernel
from ..._lowering.plan import Buffer
from ..._lowering.prepared import Schedule, Schedules
from ..._operator import Infos, Operator, name_of
from ..._pack import TensorView
from ..._pack_checks import Signature
from ..._tensor_info import INT32, INT64
from .._kernel import on_cpu
from .._program import Executable, prepared_buffers
from .._scheduler import MAX_THREADS
from .._step import CpuPlan, Step
from ..codegen import Ptr, Scalar, Var, cache, compiler, system, when, where
from ..codegen.target import REQUEST_FOR_TILES, TARGETS, runnable_like
from ..codegen.values import scalar
from ..kernels import KERNELS
from . import entry_code
from .entry_code import Result
from .header import EXPORTED_FUNCTIONS, header

DEFAULT_THREADS = 4

# The constants start with a signature, this version, their size, and a digest of their layout.
CONSTANTS_VERSION = 1
_PREFACE = struct.Struct("<8sqq32s8x")


def export(
    kernel: Kernel,
    folder: str | os.PathLike[str],
    constants: Mapping[str, Any] | None = None,
    *,
    name: str = "kernel",
    target: str | None = None,
    threads: int = DEFAULT_THREADS,
) -> None:
    """Writes ``name`` as ``.o``, ``.h`` and ``.constants``, for any target; by default its own.

    ``constants`` are raw tensors by slot. A lent pool gets up to ``threads`` tasks at once.
    """
    plan = on_cpu("cpu.export", kernel)._executable.plan
    if not isinstance(folder, str | os.PathLike):
        raise refusal("cpu.export", "folder", "a path", folder)
    files = exported_files(
        *(kernel.op, dict(kernel.infos), {} if constants is None else constants),
        name=name,
        target=kernel.target if target is None else target,
        threads=threads,
        winograd=plan.winograd,
    )
    write_files(parse("export", "folder", file_path, folder), files)


def write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).write_bytes(content)


def exported_files(
    op: Operator,
    infos: Infos,
    constants: Mapping[str, Any],
    *,
    name: str,
    target: str,
    threads: int,
    winograd: bool = True,
) -> dict[str, bytes]:
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,99}", name):
        raise refusal("export", "name", "a C identifier that starts with a letter", name)
    plan = CpuPlan(
        KERNELS,
        target=TARGETS[parse("export", "target", choice(TARGETS), target)],
        threads=parse("export", "threads", integer_in(1, MAX_THREADS), threads),
        winograd=winograd,
    )
    lower_kernel(plan, op, infos)
    signature = Signature(name_of(op), infos, op._slots.outputs, (), 0)
    views = signature.constants(constants)
    schedules = Schedules(plan, name_of(op), plan.target.name)
    content, offsets = _constants_file(plan, schedules, views)
    schedule = schedules.after([frozenset(views)])
    slots = [slot for slot in infos if slot not in views]

    def emit() -> None:
        _emit_functions(name, plan, _emit_listing(plan, schedule, slots, offsets), content, offsets)

    sizes = {
        "UNITS": plan.units,
        "WORKSPACE_SIZE": schedule.workspace_size,
        "CONSTANTS_SIZE": len(content),
    }
    declarations = header(name, signature, slots, sizes, EXPORTED_FUNCTIONS.format(name=name))
    return {
        f"{name}.o": compiler.object_file(emit, plan.target, (f"{name}_init", f"{name}_run")),
        f"{name}.h": declarations.encode(),
        f"{name}.constants": content,
    }


def _constants_file(
    plan: CpuPlan, schedules: Schedules, constants: dict[str, TensorView]
) -> tuple[bytes, dict[Buffer, int]]:
    preparation = schedules.preparation(frozenset(constants))
    executable = Executable(plan, preparation.schedule.positions, runnable_like(plan.target))
    parts: list[Any] = []
    offsets, size = {}, _PREFACE.size
    for buffer, view in prepared_buffers(executable, preparation, constants).items():
        offsets[buffer], size = size, size + round_up(buffer.nbytes, CACHE_LINE)
        parts += view.array, bytes(-buffer.nbytes % CACHE_LINE)
    digest = bytes.fromhex(cache.key_for(preparation.layout))
    return b"".join([_PREFACE.pack(b"opslib\0C", CONSTANTS_VERSION, size, digest), *parts]), offsets


def _emit_listing(
    plan: CpuPlan, schedule: Schedule, slots: Sequence[str], offsets: dict[Buffer, int]
) -> Scalar:
    names: dict[str, str] = {}

    def addresses(position: int, step: Step) -> tuple[Scalar, Scalar]:
        if (description := step.routine.description) not in names:
            names[description] = f"step{position}"
            step.routine.emit(names[description])
        return system.address_of_function(names[description]), system.constant_bytes(step.params)

    return system.constant_words(entry_code.listing(plan, schedule, slots, offsets, addresses))


def _emit_functions(
    name: str, plan: CpuPlan, listing: Scalar, content: bytes, offsets: dict[Buffer, int]
) -> None:
    def fits(constants: Scalar, size: Scalar) -> Scalar:
        matches = Var(constants.ne(0) & size.eq(len(content)))
        with when(matches.value):
            for n, (word,) in enumerate(struct.iter_unpack("<q", content[: _PREFACE.size])):
                matches.value &= Ptr.at(constants, INT64)[n].eq(word)
        return matches.value | (not offsets)

    entry_code.emit_task()
    with system.function(f"{name}_init", 2, result=INT32) as (constants, size):
        result = where(fits(constants, size), Result.OK, Result.BAD_CONSTANTS)
        if plan.target.has_matrix_tiles:
            is_granted = system.call_c("syscall", *REQUEST_FOR_TILES).eq(0)
            result = where(is_granted, result, Result.NO_PERMISSION)
        system.return_word(result.to(INT32))
    with system.function(f"{name}_run", 6, result=INT32) as (constants, *arguments):
        outcome = Var(scalar(Result.BAD_CONSTANTS, INT32))
        with when(fits(constants, scalar(len(content)))):
            outcome.value = entry_code.run_listing(Ptr.at(listing, INT64), constants, arguments)
        system.return_word(outcome.value)
