"""How a user describes a function for the CPU, and how its address and its types are found."""

import ctypes
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

import numpy as np

from opslib._core.arguments import ExpectedError, finite, integer_in, parse, refusal
from opslib._core.sizes import MAX_SIZE, Size, or_size
from opslib._core.tensor_info import (
    HALVES,
    INT64,
    UINT16,
    DType,
    TensorInfo,
    is_strided,
    set_fields,
)
from opslib._errors import ConfigError
from opslib._lowering.ir.tasks.custom import scalar_arguments


class Callee(NamedTuple):
    address: int
    # What keeps the code at that address alive.
    owner: object
    # The types in which it takes the arguments, and then the two ends of its window.
    dtypes: tuple[DType, ...]
    has_status: bool = True
    # Whether it has numba's convention, by which an exception comes out.
    is_numba: bool = False


def _cost(value: Any) -> float | None:
    if value is None or isinstance(value, Size):
        return value
    if finite(value) < 0:
        raise ExpectedError("a number that is not negative")
    return float(value)


@dataclass(frozen=True)
class _OwnKernel:
    function: Any
    _: KW_ONLY
    units: int = 1
    arguments: Sequence[Any] = ()
    scratch: TensorInfo | None = None
    cycles: float | None = None

    def __post_init__(self) -> None:
        owner = type(self).__name__
        set_fields(
            self,
            units=parse(owner, "units", or_size(integer_in(0, MAX_SIZE)), self.units),
            arguments=parse(owner, "arguments", scalar_arguments, self.arguments),
            cycles=parse(owner, "cycles", _cost, self.cycles),
        )
        scratch = self.scratch
        if scratch is not None and (not isinstance(scratch, TensorInfo) or is_strided(scratch)):
            raise refusal(owner, "scratch", "a TensorInfo without strides", scratch)

    @property
    def _dtypes(self) -> tuple[DType, ...]:
        return *(INT64 if isinstance(x, Size) else x.dtype for x in self.arguments), INT64, INT64


class NumbaKernel(_OwnKernel):
    """An ``@numba.njit`` ``function(*tensors, *arguments, begin, end)`` that does those ``units``.

    The tensors are the inputs, the outputs and any ``scratch``, of which each thread has its own.
    ``cycles`` estimates the cost of all units, which decides how many threads share them.
    """

    def _callee(self, owner: str, infos: Sequence[TensorInfo | None], inputs: int) -> Callee:
        import numba
        from numba import types

        function = self.function
        if not isinstance(function, numba.core.registry.CPUDispatcher):
            raise refusal(owner, "its function", "decorated with @numba.njit", function)
        if function.targetoptions.get("parallel"):
            raise ConfigError(
                f"{owner}: its function must not be parallel; opslib shares its units"
            )

        def array(position: int, info: TensorInfo) -> Any:
            element = numba.from_dtype(UINT16 if info.dtype in HALVES else info.dtype)
            # Signatures that a user spells out have writable arrays.
            is_read_only = position < inputs and function._can_compile
            return types.Array(element, info.ndim, "C", readonly=is_read_only)

        arrays = [array(n, info) if info else types.none for n, info in enumerate(infos)]
        given = (*arrays, *map(numba.from_dtype, self._dtypes))
        try:
            signature = function.typingctx.resolve_function_type(numba.typeof(function), given, {})
        except (numba.core.errors.NumbaError, TypeError) as error:
            raise ConfigError(f"{owner}: numba cannot compile its function: {error}") from error
        compiled = signature and function.overloads.get(signature.args)
        taken = signature.args[: len(given)] if compiled else ()
        scalars = taken[len(arrays) :]
        if (
            not compiled
            or not all(isinstance(x, types.Array | types.NoneType) for x in taken[: len(arrays)])
            or not all(isinstance(x, types.Integer | types.Float) for x in scalars)
        ):
            raise ConfigError(f"{owner}: its function has no signature for {given}")
        if compiled.objectmode or compiled.lifted or signature.return_type != types.none:
            raise ConfigError(f"{owner}: its function must return nothing, and use no object mode")
        address = compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name)
        return Callee(address, compiled, tuple(np.dtype(str(x)) for x in scalars), False, True)


class CKernel(_OwnKernel):
    """As `NumbaKernel`, for an ``int function(tensors..., arguments..., begin, end)`` in C.

    It is a ctypes function, a numba ``cfunc`` or an address, and returns 0 unless it has failed.
    """

    def _callee(self, owner: str, infos: Sequence[TensorInfo | None], inputs: int) -> Callee:
        function = getattr(self.function, "ctypes", self.function)
        is_declared = isinstance(function, ctypes._CFuncPtr)  # type: ignore[attr-defined]
        address = ctypes.cast(function, ctypes.c_void_p).value if is_declared else function
        if type(address) is not int or not 0 < address < 2**63:
            expected = "a ctypes function, a numba cfunc or an address"
            raise refusal(owner, "its function", expected, self.function)
        dtypes = self._dtypes
        if is_declared and (declared := function.argtypes) is not None:
            scalars = declared[len(infos) :]
            if len(scalars) != len(dtypes) or not all(map(_is_wide_number, scalars)):
                expected = f"{len(infos)} pointers and {len(dtypes)} numbers of 32 or 64 bits"
                raise refusal(owner, "its function's parameters", expected, declared)
            dtypes = tuple(map(np.dtype, scalars))
        has_status = not is_declared or bool(function.restype)
        if name := getattr(self.function, "native_name", None):
            # The C wrapper of a cfunc would swallow an exception, and report success.
            address = self.function._library.get_pointer_to_function(name.removeprefix("cfunc."))
        return Callee(address, self.function, dtypes, has_status, bool(name))


def _is_wide_number(kind: Any) -> bool:
    return getattr(kind, "_type_", None) in tuple("iIlLqQfd")
