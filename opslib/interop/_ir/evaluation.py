"""Computes a node while a model is being read."""

from collections.abc import Mapping

from opslib import cpu, ops
from opslib._core.arrays import Array
from opslib._core.operator import Infos, Operator
from opslib.reference import _run


def evaluate(op: Operator, infos: Infos, inputs: Mapping[str, Array]) -> dict[str, Array]:
    """By the reference, which compiles nothing. A user's operator need not have one."""
    if not isinstance(op, ops.CustomOperator) or op._defines("reference") or op._defines("expand"):
        return _run.evaluate(op, infos, inputs)
    kernel = cpu.Backend(threads=1).configure(op, **infos)
    return dict(zip(kernel.outputs, kernel._results((), dict(inputs)), strict=True))
