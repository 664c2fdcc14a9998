"""Teaches numba what an `EntryPoint` is, and how to call its ``run``."""

from collections.abc import Iterator
from typing import Any

import numba
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils, imputils
from numba.core.errors import TypingError
from numba.core.registry import cpu_target

from opslib._core.pack_checks import WORKSPACE
from opslib._core.tensor_info import FLOAT16, UINT8, UINT16
from opslib._errors import OutOfRangeError, PackError
from .entry_code import check_count

_WORD = ir.IntType(64)
_ENTRY = ir.FunctionType(ir.IntType(32), [_WORD] * 6)

# numba bakes a global entry point's addresses into its code, so it must never be freed.
_named_in_code: list[object] = []


class EntryType(types.Type):  # type: ignore[misc]
    """Holds the infos that a call's tensors are checked against, but no address."""

    def __init__(self, entry: Any) -> None:
        kernel = entry.kernel
        self.owner, self.slots = kernel._signature.owner, entry.slots
        self.infos = {slot: kernel.infos[slot] for slot in entry.slots}
        self.written = (*kernel.outputs, WORKSPACE)
        self.in_place = tuple(pair for pair in kernel.in_place if pair[0] in self.infos)
        self.units, self.workspace_size = len(kernel.window), entry.workspace_size
        facts = self.infos, self.written, self.in_place, self.units, self.workspace_size
        super().__init__(name=f"EntryPoint({self.owner}, {facts})")


@extending.register_model(EntryType)
class _EntryModel(extending.models.StructModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: EntryType) -> None:
        owner = types.MemInfoPointer(types.voidptr)
        fields = [("address", types.int64), ("context", types.int64), ("owner", owner)]
        super().__init__(manager, kind, fields)


@extending.unbox(EntryType)
def _unbox(kind: EntryType, entry: Any, unboxing: Any) -> Any:
    native = cgutils.create_struct_proxy(kind)(unboxing.context, unboxing.builder)
    for field in ("address", "context"):
        number = unboxing.pyapi.object_getattr_string(entry, field)
        setattr(native, field, unboxing.pyapi.long_as_longlong(number))
        unboxing.pyapi.decref(number)
    # numba counts references to this, so one of its containers keeps the entry point alive.
    native.owner = unboxing.pyapi.nrt_meminfo_new_from_pyobject(cgutils.voidptr_t(None), entry)
    return extending.NativeValue(native._getvalue())


@imputils.lower_constant(EntryType)
def _constant(context: Any, builder: Any, kind: EntryType, entry: Any) -> Any:
    _named_in_code.append(entry)
    native = cgutils.create_struct_proxy(kind)(context, builder)
    for field in ("address", "context"):
        # A dynamic address also keeps the function out of numba's cache on disk.
        address = context.add_dynamic_addr(builder, getattr(entry, field), info=field)
        setattr(native, field, builder.ptrtoint(address, _WORD))
    return native._getvalue()


def _check_types(kind: EntryType, tensors: dict[str, Any]) -> None:
    for slot, given in tensors.items():
        info = kind.infos.get(slot)
        dtype, ndim = (info.dtype, info.ndim) if info else (UINT8, 1)
        # numba has no arrays of float16.
        element = numba.from_dtype(UINT16 if dtype == FLOAT16 else dtype)
        wanted = types.Array(element, ndim, "C", readonly=slot not in kind.written)
        if (
            not isinstance(given, types.Array)
            or given.copy(readonly=not wanted.mutable or not given.mutable) != wanted
        ):
            raise TypingError(f"{kind.owner}: slot {slot!r} must be {wanted}, got {given}")


def _faults(builder: Any, kind: EntryType, arrays: dict[str, Any]) -> Iterator[tuple[Any, str]]:
    """The checks of `Signature` that types cannot make, as conditions with their messages."""
    starts = {slot: builder.ptrtoint(array.data, _WORD) for slot, array in arrays.items()}
    sizes = {slot: info.nbytes for slot, info in kind.infos.items()}
    sizes[WORKSPACE] = kind.workspace_size
    for slot, array in arrays.items():
        if slot == WORKSPACE:
            is_small = builder.icmp_signed("<", array.nitems, _WORD(sizes[slot]))
            yield is_small, f"{slot!r} must have at least {sizes[slot]} bytes"
            continue
        shape = kind.infos[slot].shape
        for given, size in zip(cgutils.unpack_tuple(builder, array.shape), shape, strict=True):
            yield builder.icmp_signed("!=", given, _WORD(size)), f"{slot!r} must have shape {shape}"
    used = [slot for slot in arrays if sizes[slot]]
    for target in (slot for slot in used if slot in kind.written):
        for slot in (slot for slot in used if slot != target):
            # As unsigned numbers, both distances are large unless the tensors meet.
            ahead, behind = (
                builder.sub(starts[slot], starts[target]),
                builder.sub(starts[target], starts[slot]),
            )
            meets = builder.or_(
                builder.icmp_unsigned("<", ahead, _WORD(sizes[target])),
                builder.icmp_unsigned("<", behind, _WORD(sizes[slot])),
            )
            if (slot, target) in kind.in_place:
                meets = builder.and_(meets, cgutils.is_not_null(builder, ahead))
            yield meets, f"{target!r} overlaps {slot!r}"


@extending.intrinsic
def _checked_call(typing: Any, entry: EntryType, tensors: Any) -> Any:
    slots = (*entry.slots, WORKSPACE)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        values = zip(slots, tensors, cgutils.unpack_tuple(builder, arguments[1]), strict=False)
        arrays = {slot: context.make_array(kind)(context, builder, x) for slot, kind, x in values}
        for is_faulty, message in _faults(builder, entry, arrays):
            with builder.if_then(is_faulty, likely=False):
                text = f"{entry.owner}: slot {message}"
                context.call_conv.return_user_exc(builder, PackError, (text,))

        starts = {slot: builder.ptrtoint(array.data, _WORD) for slot, array in arrays.items()}
        pointers = cgutils.pack_array(builder, [starts[slot] for slot in entry.slots])
        table = builder.ptrtoint(cgutils.alloca_once_value(builder, pointers), _WORD)
        native = cgutils.create_struct_proxy(entry)(context, builder, arguments[0])
        workspace, whole = starts.get(WORKSPACE, _WORD(0)), (_WORD(0), _WORD(entry.units))
        function = builder.inttoptr(native.address, _ENTRY.as_pointer())
        status = builder.call(function, [native.context, table, workspace, *whole, _WORD(0)])
        with builder.if_then(cgutils.is_not_null(builder, status), likely=False):
            text = f"{entry.owner}: an index is out of range"
            context.call_conv.return_user_exc(builder, OutOfRangeError, (text,))

    return types.void(entry, tensors), generate


@extending.overload_attribute(EntryType, "workspace_size")
def _workspace_size(entry):  # type: ignore[no-untyped-def]
    size = entry.workspace_size
    return lambda entry: size


@extending.overload_method(EntryType, "run")
def _run(entry, *tensors):  # type: ignore[no-untyped-def]  # numba compares the two signatures.
    # numba may hand over starred arguments as one tuple.
    given = tensors[0] if len(tensors) == 1 and isinstance(tensors[0], types.BaseTuple) else tensors
    try:
        check_count(entry.owner, entry.slots, entry.workspace_size, len(given))
    except PackError as error:
        raise TypingError(str(error)) from None
    _check_types(entry, dict(zip((*entry.slots, WORKSPACE), given, strict=False)))

    def run(entry, *tensors):  # type: ignore[no-untyped-def]
        _checked_call(entry, tensors)

    return run


# This module may be imported in the middle of a compilation, which must see the above too.
cpu_target.typing_context.refresh()
cpu_target.target_context.refresh()
