"""A kernel as files for a C toolchain: an object or a library, a header and its constants."""

import os
import re
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from opslib._core.arguments import (
    boolean,
    choice,
    file_path,
    integer_in,
    optional,
    parse,
    refusal,
    several,
)
from opslib._core.arrays import Array, as_array
from opslib._core.kernel import Kernel
from opslib._core.operator import Infos, Operator, Resolved, name_of, resolve
from opslib._core.pack_checks import Signature
from opslib.ops.graph import next_of
from .._codegen import Target
from .._codegen.target import TARGETS
from .._runtime.kernel import on_cpu
from .._runtime.scheduler import MAX_THREADS
from . import libraries
from .header import exported_functions, header, states
from .objects import object_file
from .variants import Variant, common_units, constants_of

DEFAULT_THREADS = 4


def export(
    kernel: Kernel,
    folder: str | os.PathLike[str],
    constants: Mapping[str, Any] | None = None,
    *,
    name: str = "kernel",
    target: str | Sequence[str] | None = None,
    threads: int = DEFAULT_THREADS,
    state: Mapping[str, Any] | None = None,
    library: str | None = None,
    link_constants: bool = False,
) -> None:
    """Writes ``name`` as ``.o``, ``.h``, ``.constants`` and a CMake file, for any targets.

    By default the target is the kernel's own. Of several, ``init`` chooses the best that can run.
    ``constants`` are raw tensors by slot. A lent pool gets up to ``threads`` tasks at once.
    ``state`` is a model's `new_state`, which the header then lists with its first values.
    A ``library``, "static" or "shared", takes the object's place, and ``link_constants`` puts the
    constants into either.
    """
    plan = on_cpu("cpu.export", kernel)._executable.plan
    if not isinstance(folder, str | os.PathLike):
        raise refusal("cpu.export", "folder", "a path", folder)
    folder = parse("export", "folder", file_path, folder)
    files = exported_files(
        *(kernel.op, resolve(kernel.op, kernel.infos), {} if constants is None else constants),
        name=name,
        target=kernel.target if target is None else target,
        threads=threads,
        winograd=plan.winograd,
        state={} if state is None else state,
        library=library,
        link_constants=link_constants,
        folder=folder,
    )
    write_files(folder, files)


def write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        # A running program may have mapped the old file, and must not see it change.
        (folder / name).unlink(missing_ok=True)
        (folder / name).write_bytes(content)


def exported_files(
    op: Operator,
    infos: Resolved,
    constants: Mapping[str, Any],
    *,
    name: str,
    target: str | Sequence[str],
    threads: int,
    winograd: bool = True,
    state: Mapping[str, Any] = {},
    library: str | None = None,
    link_constants: bool = False,
    folder: Path,
) -> dict[str, bytes]:
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,99}", name):
        raise refusal("export", "name", "a C identifier that starts with a letter", name)
    targets = _targets(target)
    threads = parse("export", "threads", integer_in(1, MAX_THREADS), threads)
    library = parse("export", "library", optional(choice(libraries.KINDS)), library)
    link_constants = parse("export", "link_constants", boolean, link_constants)
    signature = Signature(name_of(op), infos, op._slots.outputs, (), 0)
    views = signature.constants(constants)
    slots = [slot for slot in infos if slot not in views]
    firsts = _first_states(state, slots, infos)

    planned = partial(Variant.of, op, infos, frozenset(views), threads=threads, winograd=winograd)
    content, variants = constants_of([planned(x) for x in targets], views, infos)
    units = common_units(variants)
    sizes = {
        "UNITS": units,
        "WORKSPACE_SIZE": max(x.workspace_size(slots, signature.dims) for x in variants),
        "CONSTANTS_SIZE": len(content),
    }
    in_place = [x for x in variants[0].plan.in_place if all(x in y.plan.in_place for y in variants)]
    rest = states(name, slots, firsts) + exported_functions(name, link_constants)
    names = " ".join(x.name for x in targets)
    code = object_file(name, variants, slots, signature.dims, content, link_constants)
    files = {kind: libraries.file_name(name, kind, targets[0]) for kind in (None, *libraries.KINDS)}
    file = files[library]
    # A linker might prefer what an earlier export left there, so that is made anew too.
    kinds = [kind for kind in files if kind == library or (folder / files[kind]).exists()]
    has_file = not link_constants or (folder / f"{name}.constants").exists()
    return {
        **{files[kind]: libraries.packaged(name, code, kind, targets[0]) for kind in kinds},
        f"{name}.h": header(name, signature, slots, sizes, names, in_place, rest).encode(),
        **({f"{name}.constants": content} if has_file else {}),
        f"{name}Config.cmake": libraries.cmake_file(name, file, library, link_constants).encode(),
    }


def _targets(given: object) -> list[Target]:
    """From the weakest to the strongest."""
    listed = given.split(",") if isinstance(given, str) else given
    names = parse("export", "target", several(choice(TARGETS)), listed)
    targets = [target for name, target in TARGETS.items() if name in names]
    if len({target.architecture for target in targets}) != 1:
        raise refusal("export", "target", "one or more, all for x86 or all for Arm", given)
    return targets


def _first_states(state: object, slots: Sequence[str], infos: Infos) -> dict[str, Array]:
    if not isinstance(state, Mapping) or not {*state, *map(next_of, state)}.issubset(slots):
        raise refusal("export", "state", "what new_state gives for this kernel's model", state)
    firsts = {slot: as_array(x) for slot, x in state.items()}
    for slot, x in firsts.items():
        if (x.shape, x.dtype) != (infos[next_of(slot)].shape, infos[next_of(slot)].dtype):
            raise refusal("export", f"the state {slot!r}", repr(infos[next_of(slot)]), x)
    return firsts
