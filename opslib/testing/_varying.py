"""The properties of a kernel with Dims or strides."""

import ctypes
import mmap
from collections.abc import Iterable
from itertools import cycle
from typing import Any

import numpy as np

from opslib._core.arrays import Array, address_of, round_up
from opslib._core.pack import TensorPack
from opslib._core.sizes import varies
from opslib._core.tensor_info import TensorInfo, byte_strides, info_at, layout_of
from opslib._errors import OutOfRangeError, PackError
from ._layouts import VaryingCase
from ._tolerances import check_outputs, require

_PATTERN = 0xA5
_protect = ctypes.CDLL(None).mprotect
_protect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def guarded(info: TensorInfo, *, at_end: bool) -> tuple[Array, Array]:
    """A tensor that touches a page which nobody may use, and all the usable bytes around it."""
    (lead, nbytes), page = layout_of(info).span, mmap.PAGESIZE
    room = round_up(nbytes + 1, page)
    whole = np.frombuffer(mmap.mmap(-1, room + 2 * page), np.uint8)
    for start in 0, page + room:
        require(_protect(address_of(whole) + start, page, 0) == 0, "mprotect failed")
    usable = whole[page : page + room]
    usable[...] = _PATTERN
    start = lead + (room - nbytes) * at_end
    strides = byte_strides(info) if nbytes else None
    return np.ndarray(info.shape, info.dtype, usable, start, strides), usable


def check_varying_kernel(kernel: Any, case: VaryingCase, *, twins: Iterable[Any] = ()) -> None:
    """Holds a kernel for ``case.infos`` to the reference, at its Dims' bounds and between them.

    An access beyond a tensor hits a guard page, and so ends the process.
    """
    require(dict(kernel.infos) == case.infos, f"infos are {dict(kernel.infos)}")
    dims, twins = case.dims, list(twins)
    # Each Dim goes from its least to its most, but no two of them in step.
    shares = [(0, 0), (1, 1), (0.5, 0.1), (0, 1), (0.1, 0.7)]
    points = [[x.min + round((x.max - x.min) * s) for x, s in zip(dims, cycle(p))] for p in shares]
    for number, point in enumerate(dict.fromkeys(map(tuple, points))):
        sizes = {dim.name: size for dim, size in zip(dims, point, strict=True)}
        try:
            for at_end in (bool(number % 2),) if dims else (False, True):
                _check_size(kernel, twins, case, sizes, at_end)
        except OutOfRangeError:
            # Indices that were drawn for another size may be too large. The reference must agree.
            require(not _is_valid(case, sizes), f"indices in range are refused at {sizes}")
        except AssertionError as error:
            error.add_note(f"at the sizes {sizes}")
            raise
    for dim in dims:
        _check_refusal(kernel, case, {x: x.max + (x == dim) for x in dims}, dim.name)


def _is_valid(case: VaryingCase, sizes: dict[str, int]) -> bool:
    try:
        return bool(case.at(**sizes).expected)
    except OutOfRangeError:
        return False


def _check_size(
    kernel: Any, twins: list[Any], case: VaryingCase, sizes: dict[str, int], at_end: bool
) -> None:
    dense, values = case.at(**sizes), {dim: sizes[dim.name] for dim in case.dims}
    memories: list[tuple[Array, Array]] = []

    def tensors(slots: Iterable[str]) -> dict[str, Array]:
        made = {slot: guarded(info_at(case.infos[slot], values), at_end=at_end) for slot in slots}
        memories.extend(made.values())
        for slot in made.keys() & dense.inputs.keys():
            made[slot][0][...] = dense.inputs[slot]
        return {slot: array for slot, (array, _) in made.items()}

    def require_same(outputs: dict[str, Array], when: str) -> None:
        for slot, array in first.items():
            require(outputs[slot].tobytes() == array.tobytes(), f"{slot}: differs {when}")

    inputs, first = tensors(dense.inputs), tensors(kernel.outputs)
    kernel.run_op(inputs, first)
    check_outputs(dense, first)

    workspace, _ = guarded(TensorInfo((kernel.workspace_size,), "uint8"), at_end=True)
    kernel.run_op(TensorPack(inputs, workspace=workspace), outputs := tensors(first))
    require_same(outputs, "with the caller's workspace")
    outputs = tensors(first)
    for window in kernel.window.split(3)[::-1]:
        kernel.run_op(inputs, outputs, window=window)
    require_same(outputs, "when the window is split")
    for twin in twins:
        twin.run_op(inputs, outputs := tensors(first))
        require_same(outputs, f"from that of {twin}")

    fixed = [x for x in inputs if not varies(case.infos[x].shape, case.infos[x].strides)]
    prepared = kernel.prepare(**{slot: inputs[slot] for slot in fixed})
    results = kernel(prepared, {slot: x for slot, x in inputs.items() if slot not in fixed})
    results = results if isinstance(results, tuple) else (results,)
    require_same(dict(zip(first, results, strict=True)), "in a call with prepared constants")

    for source, target in kernel.in_place:
        own, outputs, info = tensors(inputs), tensors(first), info_at(case.infos[target], values)
        if info.nbytes != own[source].nbytes:
            continue
        memory = next(usable for array, usable in memories if array is own[source])
        start = address_of(own[source]) - address_of(memory)
        strides = byte_strides(info) if info.size else None
        outputs[target] = np.ndarray(
            info.shape, info.dtype, memory, start * bool(info.size), strides
        )
        kernel.run_op(own, outputs)
        require_same(outputs, f"when {target} takes the place of {source}")

    for slot, array in inputs.items():
        require(array.tobytes() == dense.inputs[slot].tobytes(), f"{slot}: an input was changed")
    for array, usable in memories:
        array[..., None].view(np.uint8)[...] = _PATTERN
        require(
            (usable == _PATTERN).all(),
            "bytes outside a tensor, or between its elements, were written",
        )


def _check_refusal(kernel: Any, case: VaryingCase, values: dict[Any, int], name: str) -> None:
    pack = {slot: guarded(info_at(x, values), at_end=True) for slot, x in case.infos.items()}
    try:
        kernel.run_op({slot: array for slot, (array, _) in pack.items()})
    except PackError as error:
        require(repr(name) in str(error), f"the refusal does not name {name!r}: {error}")
    else:
        raise AssertionError(f"a size beyond the bounds of {name!r} is accepted")
    require(all((usable == _PATTERN).all() for _, usable in pack.values()), "a refused run wrote")
