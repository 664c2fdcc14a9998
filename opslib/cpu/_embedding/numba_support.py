"""Teaches numba what an `EntryPoint` is, and how to call its ``run``."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numba
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils, imputils
from numba.core.errors import TypingError
from numba.core.registry import cpu_target

from opslib._core.dims import axes_of_dims
from opslib._core.pack_checks import WORKSPACE
from opslib._core.sizes import evaluated
from opslib._core.tensor_info import HALVES, UINT8, UINT16, is_strided, layout_of
from opslib._errors import KernelError, OutOfRangeError, PackError
from .entry_code import Result, check_count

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
        self.dims = kernel.dims
        facts = (
            [(dim.name, dim.min, dim.max) for dim in self.dims],
            self.infos,
            self.written,
            self.in_place,
            self.units,
            self.workspace_size,
        )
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
        # numba has no arrays of 16-bit floats.
        element = numba.from_dtype(UINT16 if dtype in HALVES else dtype)
        # The strides of a view are checked when it is run.
        layout = getattr(given, "layout", "A") if info and is_strided(info) else "C"
        wanted = types.Array(element, ndim, layout, readonly=slot not in kind.written)
        if (
            not isinstance(given, types.Array)
            or given.copy(readonly=not wanted.mutable or not given.mutable) != wanted
        ):
            raise TypingError(f"{kind.owner}: slot {slot!r} must be {wanted}, got {given}")


def _read_dims(builder: Any, kind: EntryType, arrays: dict[str, Any]) -> dict[Any, Any]:
    axes = axes_of_dims(kind.infos)[::-1]
    return {dim: cgutils.unpack_tuple(builder, arrays[slot].shape)[n] for slot, n, dim in axes}


def _evaluator(builder: Any, dims: dict[Any, Any]) -> Callable[[int], Any]:
    def word(x: Any) -> Any:
        return _WORD(x) if isinstance(x, int) else x

    def pick(relation: str, a: Any, b: Any) -> Any:
        return builder.select(builder.icmp_signed(relation, a, b), a, b)

    def quotient(a: Any, b: Any) -> Any:
        b = pick(">", b, _WORD(1))
        lowered = builder.add(builder.sub(a, b), _WORD(1))
        return builder.sdiv(builder.select(builder.icmp_signed("<", a, _WORD(0)), lowered, a), b)

    plain = {"+": builder.add, "*": builder.mul, "//": quotient}
    plain |= {"min": partial(pick, "<"), "max": partial(pick, ">")}
    operations = {name: lambda a, b, f=f: f(word(a), word(b)) for name, f in plain.items()}
    return lambda size: word(evaluated(size, dims, operations))


def _faults(builder: Any, kind: EntryType, arrays: dict[str, Any]) -> Iterator[tuple[Any, str]]:
    """The checks of `Signature` that types cannot make, as conditions with their messages."""
    value_of = _evaluator(builder, _read_dims(builder, kind, arrays))
    for slot, _, dim in axes_of_dims(kind.infos):
        excess = builder.sub(value_of(dim), _WORD(dim.min))
        fault = f"{slot!r} must have {dim.name!r} from {dim.min} to {dim.max}"
        yield builder.icmp_unsigned(">", excess, _WORD(dim.max - dim.min)), fault
    spans = {slot: layout_of(info).span for slot, info in kind.infos.items()}
    spans[WORKSPACE] = 0, kind.workspace_size
    starts, sizes = {}, {}
    for slot, array in arrays.items():
        lead, sizes[slot] = map(value_of, spans[slot])
        starts[slot] = builder.sub(builder.ptrtoint(array.data, _WORD), lead)
        if slot == WORKSPACE:
            is_small = builder.icmp_signed("<", array.nitems, sizes[slot])
            yield is_small, f"{slot!r} must have at least {kind.workspace_size} bytes"
            continue
        info = kind.infos[slot]
        shape, strides = (cgutils.unpack_tuple(builder, x) for x in (array.shape, array.strides))
        for given, size in zip(shape, info.shape, strict=True):
            fault = f"{slot!r} must have shape {info.shape}"
            yield builder.icmp_signed("!=", given, value_of(size)), fault
        for size, given, stride in zip(shape, strides, info.strides or (), strict=False):
            differs = builder.icmp_signed("!=", given, value_of(stride))
            matters = builder.icmp_signed(">", size, _WORD(1))
            yield builder.and_(differs, matters), f"{slot!r} must have strides {info.strides}"
    used = [slot for slot in arrays if spans[slot][1] != 0]
    for target in (slot for slot in used if slot in kind.written):
        for slot in (slot for slot in used if slot != target):
            # As unsigned numbers, both distances are large unless the tensors meet.
            ahead, behind = (
                builder.sub(starts[slot], starts[target]),
                builder.sub(starts[target], starts[slot]),
            )
            meets = builder.or_(
                builder.icmp_unsigned("<", ahead, sizes[target]),
                builder.icmp_unsigned("<", behind, sizes[slot]),
            )
            if (slot, target) in kind.in_place:
                differs = builder.or_(ahead, builder.xor(sizes[slot], sizes[target]))
                meets = builder.and_(meets, cgutils.is_not_null(builder, differs))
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

        def on_stack(words: list[Any]) -> Any:
            packed = cgutils.pack_array(builder, words, _WORD)
            return builder.ptrtoint(cgutils.alloca_once_value(builder, packed), _WORD)

        dims = _read_dims(builder, entry, arrays)
        sizes = on_stack([dims[dim] for dim in entry.dims])
        table = on_stack([*(starts[slot] for slot in entry.slots), sizes])
        native = cgutils.create_struct_proxy(entry)(context, builder, arguments[0])
        workspace, whole = starts.get(WORKSPACE, _WORD(0)), (_WORD(0), _WORD(entry.units))
        function = builder.inttoptr(native.address, _ENTRY.as_pointer())
        status = builder.call(function, [native.context, table, workspace, *whole, _WORD(0)])
        has_failed = builder.icmp_signed("==", status, status.type(int(Result.KERNEL_FAILED)))
        with builder.if_then(has_failed, likely=False):
            text = f"{entry.owner}: an operator's own function has failed"
            context.call_conv.return_user_exc(builder, KernelError, (text,))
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
