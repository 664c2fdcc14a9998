"""An export's object file: each target's steps, and the functions that choose and run them."""

import hashlib
from collections.abc import Sequence
from functools import partial

from opslib._core.arguments import refusal
from opslib._core.sizes import Dim
from opslib._core.tensor_info import INT32, INT64
from .._codegen import Ptr, Scalar, Target, Var, compiler, system, when, where
from .._codegen.cpu_check import emit_cpu_checks
from .._codegen.operating_system import REQUEST_FOR_TILES
from .._codegen.values import scalar
from .._plan import Step
from .._runtime.runner import UNITS
from . import constants_file, entry_code
from .entry_code import Result
from .variants import Variant, common_units

# Code reaches its data by 32-bit distances.
_MAX_LINKED_BYTES = 2**31 - 2**28


def object_file(
    name: str,
    variants: Sequence[Variant],
    slots: Sequence[str],
    dims: Sequence[Dim],
    content: bytes,
    links_constants: bool,
) -> bytes:
    """``variants`` go from the weakest target to the strongest."""
    if links_constants and len(content) > _MAX_LINKED_BYTES:
        expected = f"at most {_MAX_LINKED_BYTES} bytes to be linked in"
        raise refusal("export", "the constants", expected, len(content))
    # LLVM would take long to parse them, so it only leaves room for them behind this mark.
    mark = hashlib.sha256(content).digest()

    def emit() -> None:
        programs = []
        for variant in variants:
            words = variant.program(partial(_emit_step, variant.plan.target, {}), slots, dims)
            words[UNITS] = common_units(variants)
            programs.append(system.constant_words(words))
        linked = system.constant_room(mark, len(content)) if links_constants else scalar(0)
        _emit_functions(name, variants, programs, len(slots), content, linked)

    public = [f"{name}_{function}" for function in ("init", "run", "target")]
    code = compiler.object_file(emit, variants[0].plan.target, public)
    if not links_constants:
        return code
    start = code.index(mark)
    return b"".join((code[:start], content, code[start + len(content) :]))


def _emit_step(
    target: Target, names: dict[str, str], position: int, step: Step
) -> tuple[Scalar, Scalar]:
    """Gives the addresses of the step's code and params. ``names`` has the target's code so far."""
    if (description := step.routine.description) not in names:
        names[description] = f"{target.name}_step{position}"
        with system.compiling_for(target):
            step.routine.emit(names[description])
    return system.address_of_function(names[description]), system.constant_bytes(step.params)


def _emit_functions(
    name: str,
    variants: Sequence[Variant],
    programs: Sequence[Scalar],
    slots: int,
    content: bytes,
    linked: Scalar,
) -> None:
    targets = [variant.plan.target for variant in variants]

    def are_not_needed(constants: Scalar) -> Scalar:
        return constants.eq(0) & (not any(variant.offsets for variant in variants))

    def of_chosen(addresses: Sequence[Scalar]) -> Scalar:
        return Ptr.at(system.constant_words(addresses), INT64)[system.atomic_load(chosen())]

    # Until `init` has found a stronger target, this is the number of the weakest.
    chosen = partial(Ptr.at, system.variable_word(), INT64)
    entry_code.emit_task()
    checks = emit_cpu_checks(targets, compiler.triple_of(targets[0]))
    with system.function(f"{name}_init", 2, result=INT32) as (given, size):
        system.keep_to_baseline()
        result = Var(Result.UNSUPPORTED_CPU)
        for number in reversed(range(len(targets))):
            with when(result.value.ne(Result.OK)), when(system.call_c(checks[number]).ne(0)):
                result.value = Result.OK
                if targets[number].has_matrix_tiles:
                    is_granted = system.call_c("syscall", *REQUEST_FOR_TILES).eq(0)
                    result.value = where(is_granted, Result.OK, Result.NO_PERMISSION)
                with when(result.value.eq(Result.OK)):
                    system.atomic_store(chosen(), number)
        is_linked = given.eq(0) & linked.ne(0)
        fits = is_linked | constants_file.is_intact(content, given, size) | are_not_needed(given)
        is_faulty = result.value.eq(Result.OK) & ~fits
        system.return_word(where(is_faulty, Result.BAD_CONSTANTS, result.value).to(INT32))
    with system.function(f"{name}_target", 0, result=INT64):
        system.keep_to_baseline()
        system.return_word(
            of_chosen([system.constant_bytes(f"{x.name}\0".encode()) for x in targets])
        )
    with system.function(f"{name}_run", 6, result=INT32) as (given, *arguments):
        # LLVM must not read the zeros that it takes the linked constants for.
        constants = Ptr.at(where(given.eq(0), linked, given), INT64).opaque().address
        outcome = Var(scalar(Result.BAD_CONSTANTS, INT32))
        with when(constants_file.has_preface_of(content, constants) | are_not_needed(constants)):
            program = Ptr.at(of_chosen(programs), INT64)
            outcome.value = entry_code.run_entry(program, constants, slots, arguments)
        system.return_word(outcome.value)
