"""The module and the function that the calling thread is emitting code into."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from llvmlite import ir

from .target import Target

POINTER = ir.PointerType()
VOID = ir.VoidType()


@dataclass
class _Session:
    target: Target
    module: Any
    builder: Any = None


_session: ContextVar[_Session] = ContextVar("opslib code generation")


def build_module(emit: Callable[[], None], target: Target) -> str:
    """The LLVM assembly of the functions that ``emit`` defines."""
    session = _Session(target, ir.Module())
    token = _session.set(session)
    try:
        emit()
    finally:
        _session.reset(token)
    return str(session.module)


@contextmanager
def switched_to(target: Target) -> Iterator[None]:
    session = _session.get()
    outer, session.target = session.target, target
    yield
    session.target = outer


def current_target() -> Target:
    return _session.get().target


def current_module() -> Any:
    return _session.get().module


def builder() -> Any:
    return _session.get().builder


def declared(name: str, result: Any, parameters: Sequence[Any]) -> Any:
    module = _session.get().module
    if name not in module.globals:
        ir.Function(module, ir.FunctionType(result, parameters), name)
    return module.globals[name]


def call(name: str, result: Any, *arguments: Any) -> Any:
    """Calls an intrinsic, a C function or a function of this module."""
    return builder().call(declared(name, result, [a.type for a in arguments]), arguments)


@contextmanager
def defining(name: str, parameters: Sequence[Any], result: Any = VOID) -> Iterator[Sequence[Any]]:
    function = declared(name, result, parameters)
    function.attributes.add("nounwind")
    function.attributes.add("noinline")
    entry, body = function.append_basic_block(), function.append_basic_block()
    ir.IRBuilder(entry).branch(body)
    _session.get().builder = ir.IRBuilder(body)
    yield function.args
    if result is VOID:
        builder().ret_void()


def stack_slot(ir_type: Any, count: int | None = None) -> Any:
    """Stack memory in the entry block, from where LLVM promotes it to registers."""
    entry = ir.IRBuilder()
    entry.position_at_start(builder().function.entry_basic_block)
    slot = entry.alloca(ir_type, count)
    slot.type = POINTER
    return slot
