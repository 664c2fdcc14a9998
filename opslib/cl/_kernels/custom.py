"""Steps that run a user's own OpenCL source.

None of opslib's macros or functions goes before that source, and the names after it have a prefix.
"""

import re
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any
from uuid import uuid4

import numpy as np

from opslib._core.arguments import integer_in, parse, refusal
from opslib._core.operator import name_of
from opslib._core.sizes import MAX_SIZE, Size, or_size
from opslib._core.tensor_info import FLOAT64, INT64, set_fields
from opslib._lowering.ir.formulas.tracing import VaryingSetting
from opslib._lowering.ir.tasks.custom import Custom, scalar_arguments
from .._plan import ClPlan, Step, kernel_for, params_struct

_ENTRY = """
#undef run
#undef end
#define wide_float double
#define Params opslib_params
{params}
__kernel void run(__global const struct Params *opslib_numbers, {tensors}) {{
    if (get_global_id(0) < opslib_numbers->opslib_items) {name}({arguments});
}}
"""


@dataclass(frozen=True)
class SourceKernel:
    """OpenCL C, whose function ``name(tensors..., arguments...)`` runs for each of ``items``."""

    source: str
    name: str
    _: KW_ONLY
    items: int
    arguments: Sequence[Any] = ()

    def __post_init__(self) -> None:
        owner = "SourceKernel"
        if not isinstance(self.source, str):
            raise refusal(owner, "source", "a string of OpenCL C", type(self.source))
        if not isinstance(self.name, str) or not re.fullmatch(r"[A-Za-z_]\w*", self.name, re.ASCII):
            raise refusal(owner, "name", "that of a function in the source", self.name)
        set_fields(
            self,
            source=self.source.removeprefix("\ufeff"),
            items=parse(owner, "items", or_size(integer_in(0, MAX_SIZE)), self.items),
            arguments=parse(owner, "arguments", scalar_arguments, self.arguments),
        )


@kernel_for(Custom)
def plan_custom(plan: ClPlan, task: Custom) -> None:
    op = task.op
    if (kernel := op._implementation("on_cl", task.infos)) is None:
        task.expand(plan, task, "a kernel from on_cl")
        return
    if not isinstance(kernel, SourceKernel):
        raise op._error("what on_cl gives", expected="a cl.SourceKernel", got=kernel)
    if not plan.device.has_float64 and FLOAT64 in (
        getattr(x, "dtype", None) for x in kernel.arguments
    ):
        raise op._error("its arguments", expected="free of float64 here", got=kernel.arguments)

    numbers = {"opslib_items": kernel.items}
    numbers |= {f"opslib_number{n}": x for n, x in enumerate(kernel.arguments)}
    declaration, params, gaps = params_struct({name: _field(x) for name, x in numbers.items()})
    positions = {slot: n for n, slot in enumerate(task.names)}
    pointers = (
        "0" if n is None else f"(__global void *)(opslib_tensor{n} + opslib_offset{n})"
        for n in map(positions.get, op._slots.inputs + op._slots.outputs)
    )
    entry = _ENTRY.format(
        params=declaration,
        tensors=", ".join(
            f"__global char *opslib_tensor{n}, ulong opslib_offset{n}" for n in positions.values()
        ),
        name="opslib_run" if kernel.name == "run" else kernel.name,
        arguments=", ".join(
            [*pointers, *(f"opslib_numbers->{name}" for name in list(numbers)[1:])]
        ),
    )
    if re.search(r"\binclude\b", kernel.source):
        # An included file may have been edited, so no cache may know this source.
        entry += f"__constant char opslib_{uuid4().hex} = 0;\n"
    places = [tensor.located() for tensor in task.sources + task.dst]
    moves = [(n, move) for n, place in enumerate(places) for move in place[2]]
    buffers = [buffer for buffer, _, _ in places]
    step = Step(
        name_of(op),
        f"#define run opslib_run\n#line 1\n{kernel.source}\n{entry}",
        params,
        tuple(place[:2] for place in places),
        constants=(),
        reads=(*buffers[: len(task.sources)], *(move.counter for _, move in moves)),
        writes=tuple(buffers[len(task.sources) :]),
        groups=plan.groups_for(kernel.items),
        group=plan.device.group,
        gaps=gaps,
        moves=tuple(moves),
    )
    plan.steps.append(step)


def _field(number: Any) -> Any:
    if isinstance(number, Size):
        return VaryingSetting(number, INT64)
    return np.array(number, getattr(number, "dtype", INT64))
