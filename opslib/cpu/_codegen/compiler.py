"""From an emitting function to machine code that is loaded into this process."""

import os
import threading
from collections import deque
from collections.abc import Callable, Collection
from typing import Any
from weakref import WeakValueDictionary

from llvmlite import binding as llvm

from opslib._core.exit import delaying_exit
from . import cache
from .session import build_module
from .target import Target, host_architecture

llvm.initialize_all_targets()
llvm.initialize_all_asmprinters()

_loaded: WeakValueDictionary[str, "Code"] = WeakValueDictionary()
# Keeps code loaded for a while after its last kernel has gone.
_recent: deque["Code"] = deque(maxlen=256)
lock = threading.RLock()
# A child must not inherit LLVM in the middle of another thread's compilation.
# Freeing code holds only llvmlite's lock, so both are taken. Fork takes them in reverse order.
for held in (llvm.ffi.lib._lock._lock, lock):
    os.register_at_fork(
        before=held.acquire, after_in_parent=held.release, after_in_child=held.release
    )


class Code:
    """Loaded machine code. Its addresses are good for as long as this object lives."""

    def __init__(self, compiled: bytes, target: Target) -> None:
        # An engine takes ownership of its module and its target machine.
        self._engine = llvm.create_mcjit_compiler(
            llvm.parse_assembly(""), _machine(target, optimization=0)
        )
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(compiled))
        self._engine.finalize_object()

    def address(self, function: str) -> int:
        with lock:
            return int(self._engine.get_function_address(function))


def load(description: str, emit: Callable[[], None], target: Target) -> Code:
    """The code that ``emit`` defines, compiled only if no cache knows its ``description``."""
    key = cache.key_for(f"{llvm.get_process_triple()} {target} {description}")
    with delaying_exit(), lock:
        if (code := _loaded.get(key)) is None:
            if (compiled := cache.read(key)) is None:
                machine = _machine(target)
                compiled = machine.emit_object(_optimized(emit, target, machine))
                cache.write(key, compiled)
            code = _loaded[key] = Code(compiled, target)
            _recent.append(code)
        return code


def assembly(emit: Callable[[], None], target: Target) -> str:
    """The code as text. The target need not be one that this machine can run."""
    with lock:
        machine = _machine(target)
        return str(machine.emit_assembly(_optimized(emit, target, machine)))


def object_file(emit: Callable[[], None], target: Target, public: Collection[str]) -> bytes:
    """Compiles an object file that a linker may put in a program or in a shared library."""
    with delaying_exit(), lock:
        machine = _machine(target, reloc="pic", codemodel="small")
        module = _optimized(emit, target, machine)
        for function in module.functions:
            if not function.is_declaration and function.name not in public:
                function.linkage = "internal"
        return bytes(machine.emit_object(module))


def triple_of(target: Target) -> str:
    """Code for another architecture than this machine's is for Linux."""
    native = target.architecture == host_architecture()
    return str(llvm.get_process_triple()) if native else f"{target.architecture}-unknown-linux-gnu"


def _machine(target: Target, optimization: int = 2, **options: str) -> Any:
    return llvm.Target.from_triple(triple_of(target)).create_target_machine(
        target.model, target.flags, opt=optimization, **options
    )


def _optimized(emit: Callable[[], None], target: Target, machine: Any) -> Any:
    # A context keeps every constant that it has ever seen, so each module has its own.
    module = llvm.parse_assembly(build_module(emit, target), llvm.create_context())
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    # Kernels come vectorised and unrolled, so a few clean-up passes do all that is left to do.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    # The inherited _dispose that llvmlite calls does nothing, which would leak the passes.
    llvm.NewPassManager._dispose(passes)
    passes.detach()
    return module
