"""The properties that every kernel and backend must have.

They use only the public contract, so they apply to any object that follows it.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from hypothesis import HealthCheck, given, settings
from numpy.typing import DTypeLike

from opslib._core.arguments import non_negative, optional, parse
from opslib._core.arrays import Array, ceil_div
from opslib._core.backend import Backend
from opslib._core.operator import Operator, Request
from opslib._core.pack import TensorPack
from opslib._core.tensor_info import TensorInfo
from opslib._errors import ConfigError
from ._case import Case
from ._cases import Source, cases, invalid_cases, strategies_of
from ._layouts import VaryingCase, varying_cases
from ._tolerances import check_outputs, require
from ._varying import check_varying_kernel

Tensors = dict[str, Array]

_FENCE_BYTES = 64
_OWN_MODULES = "opslib.cpu", "opslib.cl"


class _Memory:
    """Tensors full of a pattern, with more of it on both sides, and only element-aligned."""

    def __init__(self, pattern: int) -> None:
        self._pattern = pattern
        self._fences: list[Array] = []

    def blank(self, info: TensorInfo) -> Array:
        start = _FENCE_BYTES + info.dtype.itemsize
        block = np.full(start + info.nbytes + _FENCE_BYTES, self._pattern, np.uint8)
        self._fences += [block[:start], block[start + info.nbytes :]]
        return np.ndarray(info.shape, info.dtype, block, start)

    def copies(self, arrays: Tensors) -> Tensors:
        copies = {slot: self.blank(TensorInfo.of(array)) for slot, array in arrays.items()}
        for slot, copy in copies.items():
            copy[...] = arrays[slot]
        return copies

    def outputs(self, case: Case) -> Tensors:
        return {slot: self.blank(case.infos[slot]) for slot in case.expected}

    def check_fences(self) -> None:
        intact = all((fence == self._pattern).all() for fence in self._fences)
        require(intact, "bytes outside the tensors were written")


def _require_same(actual: Tensors, expected: Tensors, fault: str) -> None:
    for slot, array in expected.items():
        require(actual[slot].tobytes() == array.tobytes(), f"{slot}: {fault}")


def check_kernel(kernel: Any, case: Case, *, twins: Iterable[Any] = ()) -> None:
    """Asserts every property of a kernel that is configured for ``case``.

    ``twins`` are kernels that must give the same bytes, such as those with other thread counts.
    """
    require(dict(kernel.infos) == case.infos, f"infos are {dict(kernel.infos)}")
    memory = _Memory(0xFF)
    inputs, first = memory.copies(case.inputs), memory.outputs(case)
    kernel.run_op(inputs, first)
    check_outputs(case, first)
    _require_same(inputs, case.inputs, "an input was changed")

    other = _Memory(0x5A)
    outputs = other.outputs(case)
    workspace = {"workspace": other.blank(TensorInfo((kernel.workspace_size,), "uint8"))}
    kernel.run_op(inputs, outputs, workspace)
    _require_same(outputs, first, "depends on what the output or the workspace held before")
    other.check_fences()

    for check in (_check_reuse, _check_windows, _check_prepared, _check_in_place):
        check(kernel, case, memory, first)
    for twin in twins:
        outputs = memory.outputs(case)
        twin.run_op(inputs, outputs)
        _require_same(outputs, first, f"differs from that of {twin}")
    memory.check_fences()


def _check_reuse(kernel: Any, case: Case, memory: _Memory, first: Tensors) -> None:
    """Other data passes through the very same buffers, and then the case's own."""
    inputs = memory.copies({s: np.zeros_like(x) for s, x in case.inputs.items()})
    outputs = memory.outputs(case)
    packs = TensorPack(inputs), TensorPack(outputs)
    kernel.run_op(*packs)
    for slot, array in inputs.items():
        array[...] = case.inputs[slot]
    kernel.run_op(*packs)
    _require_same(outputs, first, "something was carried over from the run before")


def _check_windows(kernel: Any, case: Case, memory: _Memory, first: Tensors) -> None:
    for count in (1, 3, 16):
        parts, outputs = list(kernel.window.split(count)), memory.outputs(case)
        for part in parts[1::2] + parts[::2][::-1]:
            kernel.run_op(case.inputs, outputs, window=part)
        _require_same(outputs, first, f"differs when the window is split in {count}")


def _check_prepared(kernel: Any, case: Case, memory: _Memory, first: Tensors) -> None:
    slots = list(case.inputs)
    for groups in ([slots[1:]], [slots], [[slot] for slot in slots]):
        raw, outputs = memory.copies(case.inputs), memory.outputs(case)
        packs = []
        for group in groups:
            constants = {slot: raw.pop(slot) for slot in group}
            packs.append(kernel.prepare(**constants))
            for array in constants.values():
                array[...] = 0
        kernel.run_op(*packs, raw, outputs)
        _require_same(outputs, first, f"differs when {groups} are prepared")


def _check_in_place(kernel: Any, case: Case, memory: _Memory, first: Tensors) -> None:
    for source, target in kernel.in_place:
        for windows in ([None], kernel.window.split(3)[::-1]):
            inputs, outputs = memory.copies(case.inputs), memory.outputs(case)
            info = case.infos[target]
            outputs[target] = inputs[source].reshape(-1).view(info.dtype).reshape(info.shape)
            for window in windows:
                kernel.run_op(inputs, outputs, window=window)
            _require_same(outputs, first, f"differs when {target} takes the place of {source}")


def check_validation(backend: Any, op: Operator, infos: Mapping[str, Request]) -> bool:
    """Asserts that ``validate`` and ``configure`` agree, and returns whether they accept."""
    status = backend.validate(op, **infos)
    try:
        backend.configure(op, **infos)
    except ConfigError as error:
        require(not status, f"validate accepts what configure refuses: {error}")
        require(status.reason == str(error), f"validate says {status.reason!r}, configure {error}")
        return False
    require(status, f"validate refuses what configure accepts: {status.reason}")
    return True


def check_backend(
    backend: Any,
    *operators: Source,
    dtypes: Sequence[DTypeLike] | None = None,
    twins: Sequence[Any] = (),
    examples: int | None = None,
    varies: bool | None = None,
) -> None:
    """Runs the whole property suite: ``examples`` valid and as many invalid cases an operator.

    An operator is a class of opslib's, or a strategy of `Case`s, such as one of your own operator.
    ``twins`` are backends that must give the same bytes. By default, the number of examples is
    that of the active hypothesis profile. With ``varies``, the default for opslib's own backends,
    half as many cases again have Dims and strides.
    """
    if varies is None:
        varies = isinstance(backend, Backend) or getattr(backend, "__name__", "") in _OWN_MODULES
    patient = settings(
        max_examples=parse("check_backend", "examples", optional(non_negative), examples)
        or settings().max_examples,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    for kind in dict(strategies_of(operators, dtypes)):

        @patient
        @given(cases(kind, dtypes=dtypes))
        def valid(case: Case) -> None:
            status = backend.validate(case.op, **case.infos)
            require(status, f"validate refuses a valid case: {status.reason}")
            kernel, *others = (each.configure(case.op, **case.infos) for each in (backend, *twins))
            check_kernel(kernel, case, twins=others)

        @patient
        @given(invalid_cases(kind))
        def invalid(case: tuple[Operator, dict[str, Request]]) -> None:
            require(not check_validation(backend, *case), "an invalid case is accepted")

        @settings(patient, max_examples=ceil_div(patient.max_examples, 2))
        @given(varying_cases(kind, dtypes=dtypes, backend=backend))
        def varying(case: VaryingCase) -> None:
            kernel, *others = (each.configure(case.op, **case.infos) for each in (backend, *twins))
            check_varying_kernel(kernel, case, twins=others)

        valid()
        invalid()
        if varies:
            varying()
