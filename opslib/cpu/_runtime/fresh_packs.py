"""Checks dicts of new NumPy arrays in native code, against a run that has passed in Python.

A `Template` describes that run. The native check only ever says yes or no. After a no, Python
checks the packs again, so every error and its message still come from `Signature`.
"""

from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from enum import IntEnum
from itertools import accumulate
from typing import Any

import numpy as np

from opslib._core.dims import dims_of
from opslib._core.pack import TensorView
from opslib._core.pack_checks import WORKSPACE, Signature
from opslib._core.tensor_info import INT32, INT64, TensorInfo, layout_of
from opslib._core.torch_memory import owner_of
from .._codegen import Ptr, Scalar, Var, loop, loop_while, when
from .._codegen.system import call_c
from .scheduler import Call
from .tables import FIRST_WORD, Header, fill, table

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
# written ones first. FRESH counts the tensors that come in dicts. FORMS is a table (see `tables`)
# that starts with the bytes of workspace that a run needs, of which it may have SCRATCH. DIMS has
# two words for each Dim: the number of a slot and its axis, or -1 and a value.
_Header = IntEnum(
    "_Header",
    "RECORD RECORD_WORDS SLOTS WRITTEN FRESH ARRAY_TYPE DICT_TYPE FORMS SCRATCH DIMS",
    start=0,
)
# NAME is zero for a tensor of a TensorPack, which is at ADDRESS. PLACE is the word of the record
# that takes the address. SOURCES lists the slots that this one may overwrite in place.
_Slot = IntEnum(
    "_Slot",
    "NAME ADDRESS PLACE DTYPE NDIM FORM FLAGS OWNER_TYPE SOURCES SOURCE_COUNT",
    start=0,
)
# A slot's words in FORMS, from FORM on: its span, its shape and, unless it is dense, its strides.
_Form = IntEnum("_Form", "LEAD NBYTES SHAPE", start=0)


class Template:
    """What later packs must look like. It holds none of the dicts' arrays."""

    def __init__(
        self,
        signature: Signature,
        views: Mapping[str, TensorView],
        fresh: Mapping[str, Any],
        record: Sequence[int],
        places: Mapping[str, int],
        scratch: tuple[int, int],
    ) -> None:
        """``places`` has the word of ``record`` for each slot that the program uses.

        ``scratch`` has the bytes that a run needs, which may vary, and those that it will be given.
        """
        # The record gains a word for addresses that no step needs, and one for the workspace.
        unused, places = len(record), {**places, WORKSPACE: len(record) + 1}
        self._referents: list[object] = []
        written = [slot for slot in (*signature.outputs, WORKSPACE) if slot in views]
        numbers = {slot: n for n, slot in enumerate(dict.fromkeys([*written, *views]))}
        sources: dict[str, list[int]] = {slot: [] for slot in numbers}
        for source, target in signature.in_place:
            if source in numbers:
                sources[target].append(numbers[source])

        words, forms = list[int](), [scratch[0]]
        for slot, number in numbers.items():
            view, is_strided = views[slot], slot in signature.strided
            info = signature.infos.get(slot) or TensorInfo(view.shape, view.dtype)
            words += (0, view.address) if slot not in fresh else (self._object(slot), 0)
            words += places.get(slot, unused), self._object(view.dtype), info.ndim
            words.append(FIRST_WORD + len(forms))
            forms += layout_of(info).span if is_strided else (0, info.nbytes)
            forms += *info.shape, *(layout_of(info).strides if is_strided else ())
            flags = _C_CONTIGUOUS * (not is_strided) | _WRITEABLE * (number < len(written))
            flags |= _ALIGNED * (number < len(written) or not signature.reads_unaligned)
            # An owner of another type might be a PyTorch tensor, which needs checks of its own.
            words += flags, self._object(type(owner_of(fresh.get(slot))))
            words += self._words(sources[slot]), len(sources[slot])

        # The tensors of a TensorPack are not looked at again, so their Dims keep their values.
        settled = dims_of({slot: signature.infos.get(slot) for slot in views if slot not in fresh})
        origins = {dim: (numbers[slot], axis) for slot, axis, dim in signature.dim_axes}
        origins |= {dim: (-1, signature.sizes(views)[dim]) for dim in settled}
        workspace = views[WORKSPACE].address if WORKSPACE in views else 0
        header = [self._words([*record, 0, workspace]), len(record) + 2, len(numbers)]
        header += len(written), len(fresh), id(np.ndarray), id(dict)
        header += self._words(table(forms, signature.dims)), scratch[1]
        header.append(self._words([word for dim in signature.dims for word in origins[dim]]))
        self.address = self._words(header + words)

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
    forms = Ptr.at(template[_Header.FORMS], INT64)
    program = Ptr.at(Ptr.at(template[_Header.RECORD], INT64)[Call.PROGRAM], INT64)
    # Threads share the template, so each run fills in a record, and tables, of its own.
    lengths = record_words, count, count, forms[Header.DIM_COUNT], forms[Header.LENGTH]
    starts: list[Any] = list(accumulate((0, *lengths, program[Header.LENGTH])))
    total = starts.pop()
    memory = call_c("malloc", 8 * total, result=INT64)
    result = Var(REFUSED)
    with when(memory.ne(0)):
        record, addresses, arrays, sizes, own_forms, own_program = (
            Ptr.at(memory, INT64) + start for start in starts
        )
        call_c("memcpy", record, template[_Header.RECORD], 8 * record_words, result=INT64)
        _hold_arrays(template, packs, arrays, passes := Var(memory.ne(0)))
        expected = Var(forms.address)
        for slot, given in _fresh_arrays(template, arrays, passes):
            _check_kind(template, slot, given, passes)
        with when(passes.value & forms[Header.LENGTH].ne(0)):
            _read_dims(template, arrays, sizes, forms[Header.DIM_COUNT])
            passes.value = fill(forms, sizes, own_forms)
            passes.value &= own_forms[FIRST_WORD] <= template[_Header.SCRATCH]
            fill(program, sizes, own_program)
            expected.value, record[Call.PROGRAM] = own_forms.address, own_program.address
        for slot, given in _fresh_arrays(template, arrays, passes):
            _check_form(slot, Ptr.at(expected.value, INT64) + slot[_Slot.FORM], given, passes)
            record[slot[_Slot.PLACE]] = given[_Array.DATA]
        with when(passes.value):
            with loop(count) as number:
                addresses[number] = _slot(template, number)[_Slot.ADDRESS]
                with when(arrays[number].ne(0)):
                    addresses[number] = Ptr.at(arrays[number], INT64)[_Array.DATA]
            with when(_are_apart(template, Ptr.at(expected.value, INT64), addresses)):
                result.value = run(record, record[record_words - 1])
        with loop(count) as number:
            call_c("Py_DecRef", arrays[number])
        call_c("free", memory)
    return result.value


def _slot(template: Ptr, number: Scalar) -> Ptr:
    return template + (number * len(_Slot) + len(_Header))


def _fresh_arrays(template: Ptr, arrays: Ptr, passes: Var) -> Iterator[tuple[Ptr, Ptr]]:
    """Loops over the slots that come in dicts, with their arrays, for as long as all is well."""
    with loop(template[_Header.SLOTS]) as number:
        slot = _slot(template, number)
        with when(passes.value & slot[_Slot.NAME].ne(0)):
            yield slot, Ptr.at(arrays[number], INT64)


def _read_dims(template: Ptr, arrays: Ptr, sizes: Ptr, count: Scalar) -> None:
    with loop(count) as n:
        number, sizes[n] = (Ptr.at(template[_Header.DIMS], INT64)[2 * n + k] for k in range(2))
        with when(number >= 0):
            sizes[n] = Ptr.at(Ptr.at(arrays[number], INT64)[_Array.SHAPE], INT64)[sizes[n]]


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
    with loop(template[_Header.SLOTS]) as number:
        arrays[number] = 0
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


def _check_kind(template: Ptr, slot: Ptr, given: Ptr, passes: Var) -> None:
    passes.value = _is_array(template, given.address)
    with when(passes.value):
        same = call_c("PyObject_RichCompareBool", given[_Array.DTYPE], slot[_Slot.DTYPE], _PY_EQ)
        with when(same < 0):
            call_c("PyErr_Clear")
        ndim, flags = ((given + n).as_type(INT32)[0].to(INT64) for n in (_Array.NDIM, _Array.FLAGS))
        has_flags = (flags & slot[_Slot.FLAGS]).eq(slot[_Slot.FLAGS])
        passes.value = same.eq(1) & has_flags & ndim.eq(slot[_Slot.NDIM])
        owner = Var(given[_Array.BASE])
        with loop_while(lambda: _is_array(template, owner.value)):
            owner.value = Ptr.at(owner.value, INT64)[_Array.BASE]
        with when(owner.value.ne(0)):
            passes.value &= _type_of(owner.value).eq(slot[_Slot.OWNER_TYPE])


def _check_form(slot: Ptr, form: Ptr, given: Ptr, passes: Var) -> None:
    shape, strides = (Ptr.at(given[field], INT64) for field in (_Array.SHAPE, _Array.STRIDES))
    with loop(ndim := slot[_Slot.NDIM]) as axis:
        passes.value &= shape[axis].eq(form[axis + _Form.SHAPE])
        with when((slot[_Slot.FLAGS] & _C_CONTIGUOUS).eq(0) & (shape[axis] > 1)):
            passes.value &= strides[axis].eq(form[axis + ndim + _Form.SHAPE])


def _are_apart(template: Ptr, forms: Ptr, addresses: Ptr) -> Scalar:
    """Whether no written tensor's span meets another's, except exactly and in place."""

    def span(number: Scalar) -> tuple[Scalar, Scalar]:
        form = forms + _slot(template, number)[_Slot.FORM]
        return addresses[number] - form[_Form.LEAD], form[_Form.NBYTES]

    clashes = Var(0)
    with loop(template[_Header.WRITTEN]) as target:
        slot, start = _slot(template, target), addresses[target]
        with loop(target + 1, template[_Header.SLOTS]) as other:
            (first, size), (other_first, other_size) = span(target), span(other)
            meet = (first < other_first + other_size) & (other_first < first + size)
            with when(meet & (size > 0) & (other_size > 0)):
                clash = Var(1)
                with loop(slot[_Slot.SOURCE_COUNT]) as index:
                    is_source = Ptr.at(slot[_Slot.SOURCES], INT64)[index].eq(other)
                    with when(is_source & start.eq(addresses[other]) & size.eq(other_size)):
                        clash.value = 0
                clashes.value += clash.value
    return clashes.value.eq(0)
