"""Checks dicts of new NumPy arrays in native code, against a run that has passed in Python.

A `Template` describes that run. The native check only ever says yes or no. After a no, Python
checks the packs again, so every error and its message still come from `Signature`.
"""

from array import array
from collections.abc import Callable, Mapping
from enum import IntEnum
from typing import Any

import numpy as np

from opslib._core.pack import TensorView
from opslib._core.pack_checks import WORKSPACE, Signature
from opslib._core.tensor_info import INT32, INT64
from opslib._core.torch_memory import owner_of
from .._codegen import Ptr, Scalar, Var, loop, loop_while, when, where
from .._codegen.system import call_c

REFUSED = -1

# The native check compares each written tensor with all others. Beyond this, sorting is quicker.
_MAX_WRITTEN = 1024

# Every Python object starts with these words, of which the last is its type.
OBJECT_WORDS = object.__basicsize__ // 8
# The fields of NumPy's PyArrayObject. They are part of its ABI, since extensions inline them.
_Array = IntEnum("_Array", "DATA NDIM SHAPE STRIDES BASE DTYPE FLAGS", start=OBJECT_WORDS)
_C_CONTIGUOUS, _ALIGNED, _WRITEABLE = 0x1, 0x100, 0x400
_PY_EQ = 2

# A template is an array of 64-bit words: this header, and then a `_Slot` for each raw tensor, the
# written ones first. FRESH counts the tensors that come in dicts.
_Header = IntEnum(
    "_Header", "RECORD RECORD_WORDS SLOTS WRITTEN FRESH ARRAY_TYPE DICT_TYPE", start=0
)
# NAME is zero for a tensor of a TensorPack, which is at ADDRESS. PLACE is the word of the record
# that takes the address. SOURCES lists the slots that this one may overwrite in place.
_Slot = IntEnum(
    "_Slot",
    "NAME ADDRESS NBYTES PLACE DTYPE NDIM SHAPE FLAGS OWNER_TYPE SOURCES SOURCE_COUNT",
    start=0,
)


class Template:
    """What later packs must look like. It holds none of the dicts' arrays."""

    def __init__(
        self,
        signature: Signature,
        views: Mapping[str, TensorView],
        fresh: Mapping[str, Any],
        record: "array[int]",
        places: Mapping[str, int],
    ) -> None:
        """``places`` has the word of ``record`` for each slot that the program uses."""
        # The record gains a word for addresses that no step needs, and one for the workspace.
        unused, places = len(record), {**places, WORKSPACE: len(record) + 1}
        self._referents: list[object] = []
        written = [slot for slot in (*signature.outputs, WORKSPACE) if slot in views]
        numbers = {slot: n for n, slot in enumerate(dict.fromkeys([*written, *views]))}
        sources: dict[str, list[int]] = {slot: [] for slot in numbers}
        for source, target in signature.in_place:
            if source in numbers:
                sources[target].append(numbers[source])

        workspace = views[WORKSPACE].address if WORKSPACE in views else 0
        words = [self._words([*record, 0, workspace]), len(record) + 2, len(numbers)]
        words += len(written), len(fresh), id(np.ndarray), id(dict)
        for slot, number in numbers.items():
            view = views[slot]
            words += (0, view.address) if slot not in fresh else (self._object(slot), 0)
            words += view.nbytes, places.get(slot, unused), self._object(view.dtype)
            words += len(view.shape), self._words(view.shape)
            words.append(_C_CONTIGUOUS | _ALIGNED | _WRITEABLE * (number < len(written)))
            # An owner of another type might be a PyTorch tensor, which needs checks of its own.
            words.append(self._object(type(owner_of(fresh.get(slot)))))
            words += self._words(sources[slot]), len(sources[slot])
        self.address = self._words(words)

    def _object(self, value: object) -> int:
        self._referents.append(value)
        return id(value)

    def _words(self, values: Any) -> int:
        self._referents.append(words := array("q", values))
        return words.buffer_info()[0]


def suits_a_template(
    signature: Signature, entries: Mapping[str, Any], fresh: Mapping[str, Any]
) -> bool:
    return len(signature.outputs) <= _MAX_WRITTEN and all(
        isinstance(x, np.ndarray) and entries[slot].torch_tensor is None
        for slot, x in fresh.items()
    )


def run_checked(template: Ptr, packs: Scalar, run: Callable[[Ptr, Scalar], Scalar]) -> Scalar:
    """Gives `REFUSED`, or the result of ``run`` on the record and the packs' workspace, if any."""
    count, record_words = template[_Header.SLOTS], template[_Header.RECORD_WORDS]
    # Threads share the template, so each run fills in a record of its own.
    memory = call_c("calloc", record_words + 2 * count, 8, result=INT64)
    result = Var(REFUSED)
    with when(memory.ne(0)):
        record = Ptr.at(memory, INT64)
        addresses, arrays = record + record_words, record + (record_words + count)
        call_c("memcpy", record, template[_Header.RECORD], 8 * record_words, result=INT64)
        _hold_arrays(template, packs, arrays, passes := Var(memory.ne(0)))
        with loop(count) as number:
            slot = _slot(template, number)
            addresses[number] = slot[_Slot.ADDRESS]
            with when(passes.value & slot[_Slot.NAME].ne(0)):
                _check_array(template, slot, Ptr.at(arrays[number], INT64), passes)
                with when(passes.value):
                    addresses[number] = Ptr.at(arrays[number], INT64)[_Array.DATA]
                    record[slot[_Slot.PLACE]] = addresses[number]
        with when(passes.value):
            with when(_are_apart(template, addresses)):
                result.value = run(record, record[record_words - 1])
        with loop(count) as number:
            call_c("Py_DecRef", arrays[number])
        call_c("free", memory)
    return result.value


def _slot(template: Ptr, number: Scalar) -> Ptr:
    return template + (number * len(_Slot) + len(_Header))


def _type_of(pointer: Scalar) -> Scalar:
    return Ptr.at(pointer, INT64)[OBJECT_WORDS - 1]


def _is_array(template: Ptr, pointer: Scalar) -> Scalar:
    result = Var(pointer.ne(0))
    with when(result.value):
        subtype = call_c("PyType_IsSubtype", _type_of(pointer), template[_Header.ARRAY_TYPE])
        result.value = subtype.ne(0)
    return result.value


def _hold_arrays(template: Ptr, packs: Scalar, arrays: Ptr, passes: Var) -> None:
    """Takes a reference to each, since another thread may empty the dicts during the run."""
    items = Var(0)
    with loop(call_c("PyTuple_Size", packs, result=INT64)) as position:
        pack = call_c("PyTuple_GetItem", packs, position, result=INT64)
        with when(_type_of(pack).eq(template[_Header.DICT_TYPE])):
            items.value += call_c("PyDict_Size", pack, result=INT64)
            with loop(template[_Header.SLOTS]) as number:
                name = _slot(template, number)[_Slot.NAME]
                with when(name.ne(0) & arrays[number].eq(0)):
                    arrays[number] = call_c("PyDict_GetItem", pack, name, result=INT64)
                    call_c("Py_IncRef", arrays[number])
    # If every slot is found as well, no key is unknown or given twice.
    passes.value = items.value.eq(template[_Header.FRESH])


def _check_array(template: Ptr, slot: Ptr, given: Ptr, passes: Var) -> None:
    passes.value = _is_array(template, given.address)
    with when(passes.value):
        same = call_c("PyObject_RichCompareBool", given[_Array.DTYPE], slot[_Slot.DTYPE], _PY_EQ)
        with when(same < 0):
            call_c("PyErr_Clear")
        ndim, flags = ((given + n).as_type(INT32)[0].to(INT64) for n in (_Array.NDIM, _Array.FLAGS))
        has_flags = (flags & slot[_Slot.FLAGS]).eq(slot[_Slot.FLAGS])
        passes.value = same.eq(1) & has_flags & ndim.eq(slot[_Slot.NDIM])
        shape, expected = Ptr.at(given[_Array.SHAPE], INT64), Ptr.at(slot[_Slot.SHAPE], INT64)
        with loop(where(passes.value, ndim, 0)) as axis:
            passes.value &= shape[axis].eq(expected[axis])
        owner = Var(given[_Array.BASE])
        with loop_while(lambda: _is_array(template, owner.value)):
            owner.value = Ptr.at(owner.value, INT64)[_Array.BASE]
        with when(owner.value.ne(0)):
            passes.value &= _type_of(owner.value).eq(slot[_Slot.OWNER_TYPE])


def _are_apart(template: Ptr, addresses: Ptr) -> Scalar:
    """Whether no written tensor overlaps another tensor, except exactly and in place."""
    clashes = Var(0)
    with loop(template[_Header.WRITTEN]) as target:
        slot, start = _slot(template, target), addresses[target]
        with loop(target + 1, template[_Header.SLOTS]) as other:
            sizes = slot[_Slot.NBYTES], _slot(template, other)[_Slot.NBYTES]
            meet = (start < addresses[other] + sizes[1]) & (addresses[other] < start + sizes[0])
            with when(meet & (sizes[0] > 0) & (sizes[1] > 0)):
                clash = Var(1)
                with loop(slot[_Slot.SOURCE_COUNT]) as index:
                    is_source = Ptr.at(slot[_Slot.SOURCES], INT64)[index].eq(other)
                    with when(is_source & start.eq(addresses[other])):
                        clash.value = 0
                clashes.value += clash.value
    return clashes.value.eq(0)
