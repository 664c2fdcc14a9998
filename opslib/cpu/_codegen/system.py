"""Functions, calls and atomic accesses: what the scheduler is written with."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from llvmlite import ir

from opslib._core.tensor_info import BOOL, INT32, INT64, DType
from . import session
from .control import when
from .memory import Ptr
from .session import POINTER, VOID, builder, current_target
from .target import Target
from .values import Index, Scalar, Vec, ir_type, scalar

_WORD = ir_type(INT64)


@contextmanager
def function(name: str, parameters: int, result: DType | None = None) -> Iterator[list[Scalar]]:
    """Defines a C function of 64-bit words, be they integers or addresses."""
    with session.defining(
        name, [_WORD] * parameters, VOID if result is None else ir_type(result)
    ) as arguments:
        yield [Vec(argument, INT64) for argument in arguments]


def add_attributes(*attributes: str) -> None:
    """Adds attributes to the current function. llvmlite's own way refuses those with a value."""
    set.update(builder().function.attributes, attributes)


def keep_to_baseline() -> None:
    """Compiles the current function for the oldest CPUs of its kind, whatever the target is."""
    # LLVM never uses the instructions of XSAVE unasked.
    model, features = ("x86-64", "+xsave") if current_target().is_x86 else ("generic", "+neon")
    add_attributes(f'"target-cpu"="{model}"', f'"target-features"="{features}"')


@contextmanager
def compiling_for(target: Target) -> Iterator[None]:
    """The function that the block defines is for another target than the rest of its module."""
    with session.switched_to(target):
        yield
        add_attributes(f'"target-cpu"="{target.model}"', f'"target-features"="{target.flags}"')


def return_word(value: Scalar) -> None:
    builder().ret(value.ir)


def _words(arguments: tuple[Index | Ptr, ...]) -> list[Any]:
    return [(a.address if isinstance(a, Ptr) else scalar(a)).ir for a in arguments]


def call(name: str, *arguments: Index | Ptr) -> None:
    """Calls a function that this module defines."""
    session.call(name, VOID, *_words(arguments))


def call_c(name: str, *arguments: Index | Ptr, result: DType = INT32) -> Scalar:
    """Calls a C function that this process has loaded."""
    return Vec(session.call(name, ir_type(result), *_words(arguments)), result)


def call_address(address: Scalar, *arguments: Index | Ptr, result: DType | None = None) -> Scalar:
    values = _words(arguments)
    kind = ir.FunctionType(VOID if result is None else ir_type(result), [x.type for x in values])
    value = builder().call(builder().inttoptr(address.ir, kind.as_pointer()), values)
    return scalar(0) if result is None else Vec(value, result)


def _address_of(symbol: Any) -> Scalar:
    return Vec(
        ir.FormattedConstant(_WORD, f"ptrtoint (ptr {symbol.get_reference()} to i64)"), INT64
    )


def address_of_function(name: str) -> Scalar:
    return _address_of(session.current_module().globals[name])


def _global(value: Any, *, is_constant: bool = True) -> Scalar:
    module = session.current_module()
    variable = ir.GlobalVariable(module, value.type, module.get_unique_name("data"))
    variable.initializer, variable.align = value, 64
    variable.linkage, variable.global_constant = "private", is_constant
    return _address_of(variable)


def _array(element: Any, values: Any) -> Any:
    return ir.Constant(ir.ArrayType(element, len(values)), values)


def variable_word() -> Scalar:
    """The address of a word in the module that starts as zero, and may be written."""
    return _global(_WORD(0), is_constant=False)


def constant_room(mark: bytes, nbytes: int) -> Scalar:
    """The address of read-only bytes that start with ``mark``, to be filled in the object file."""
    rest = ir.Constant(ir.ArrayType(ir.IntType(8), nbytes - len(mark)), None)
    return _global(ir.Constant.literal_struct([_array(ir.IntType(8), bytearray(mark)), rest]))


def constant_bytes(data: bytes) -> Scalar:
    """The address of read-only data in the module."""
    return _global(_array(ir.IntType(8), bytearray(data or b"\0")))


def constant_words(words: Sequence[Index]) -> Scalar:
    """As `constant_bytes`, for numbers and for the addresses of functions and of such data."""
    return _global(_array(_WORD, [scalar(word).ir for word in words]))


@contextmanager
def step_function(name: str, dtype: DType) -> Iterator[tuple[Ptr, Ptr, Ptr, Scalar, Scalar]]:
    """Defines ``int64_t name(params, tensors, scratch, int64_t begin, int64_t end)``."""
    with session.defining(name, [POINTER] * 3 + [_WORD] * 2, _WORD) as arguments:
        # Unasked, LLVM spills vectors across cache lines, depending on where the stack starts.
        builder().function.attributes.alignstack = current_target().vector_bytes
        params, tensors, scratch = (Ptr(argument, dtype) for argument in arguments[:3])
        yield params, tensors, scratch, Vec(arguments[3], INT64), Vec(arguments[4], INT64)


def pointer_in(table: Ptr, index: int, dtype: DType) -> Ptr:
    return Ptr(builder().load((table.as_type(INT64) + index).ir, typ=POINTER), dtype)


# The atomic accesses are all sequentially consistent, on aligned 64-bit words.


def atomic_load(word: Ptr) -> Scalar:
    return Vec(builder().load_atomic(word.ir, "seq_cst", 8, typ=_WORD), INT64)


def atomic_store(word: Ptr, value: Index) -> None:
    builder().atomic_rmw("xchg", word.ir, scalar(value).ir, "seq_cst")


def atomic_add(word: Ptr, value: Index) -> Scalar:
    """Gives what the word held before."""
    return Vec(builder().atomic_rmw("add", word.ir, scalar(value).ir, "seq_cst"), INT64)


def compare_and_swap(word: Ptr, expected: Index, value: Index) -> Scalar:
    """Whether the word held ``expected``, and so was replaced."""
    pair = builder().cmpxchg(word.ir, scalar(expected).ir, scalar(value).ir, "seq_cst")
    return Vec(builder().extract_value(pair, 1), BOOL)


def relax() -> None:
    """Tells the core that it is in a spin loop."""
    if current_target().is_x86:
        session.call("llvm.x86.sse2.pause", VOID)
    else:
        session.call("llvm.aarch64.hint", VOID, ir_type(INT32)(1))


def float_mode() -> Scalar:
    """The calling thread's rounding and flush-to-zero settings."""
    if not current_target().is_x86:
        return Vec(session.call("llvm.aarch64.get.fpcr", _WORD), INT64)
    register = Ptr.on_stack(INT32, 1)
    session.call("llvm.x86.sse.stmxcsr", VOID, register.ir)
    # The lowest six bits are no settings: they record the exceptions that have occurred.
    return register[0].to(INT64) & ~0x3F


def set_float_mode(mode: Scalar) -> None:
    # Writing the register stalls the core, and the mode hardly ever changes.
    with when(float_mode().ne(mode), rarely=True):
        if current_target().is_x86:
            register = Ptr.on_stack(INT32, 1)
            register[0] = mode.to(INT32)
            session.call("llvm.x86.sse.ldmxcsr", VOID, register.ir)
        else:
            session.call("llvm.aarch64.set.fpcr", VOID, mode.ir)
