"""Steps that call a user's own function, by its address.

The address is data. So the code cache never holds a user's code, and cannot serve a stale one.
"""

from opslib._core.operator import name_of
from opslib._core.pack import serial_numbers
from opslib._core.sizes import size_max
from opslib._lowering.ir.tasks.custom import Custom
from opslib._lowering.ir.tensors import Written
from opslib.cpu._plan import MAX_TENSORS, CpuPlan, Record, Scratch, Units, kernel_for
from .calls import Convention, Given, call
from .functions import CKernel, NumbaKernel

# Without a better estimate, a function is taken to spend this on each element.
_CYCLES_AN_ELEMENT = 2


@kernel_for(Custom)
def plan_custom(plan: CpuPlan, task: Custom) -> None:
    op, tensors = task.op, task.tensors
    if plan.is_exported:
        task.expand(plan, task, "a kernel of its own, which cannot be exported")
        return
    if (kernel := op._implementation("on_cpu", task.infos)) is None:
        task.expand(plan, task, "a kernel from on_cpu")
        return
    if not isinstance(kernel, NumbaKernel | CKernel):
        expected = "a cpu.NumbaKernel or a cpu.CKernel"
        raise op._error("what on_cpu gives", expected=expected, got=kernel)
    # One more entry of a step's table is for the sizes that vary.
    if len(tensors) >= MAX_TENSORS:
        raise op._error("the slots", expected=f"at most {MAX_TENSORS - 1}", got=len(tensors))

    inputs = [tensors.get(slot) for slot in op._slots.inputs]
    infos = [x.info if x else None for x in (*inputs, *task.dst)]
    memory: list[object] = [*inputs, *map(Written, task.dst)]
    if kernel.scratch is not None:
        infos.append(kernel.scratch)
        memory.append(Scratch(kernel.scratch.size, kernel.scratch.dtype))
    callee = kernel._callee(name_of(op), infos, len(inputs))
    elements = size_max(*(x.info.size for x in tensors.values()))
    plan.own_kernels[len(plan.steps)] = name_of(op), callee.owner
    plan.step(
        name_of(op),
        call,
        given=Record(
            Given,
            address=callee.address,
            tensors=tuple(memory),
            shapes=tuple(info and info.shape for info in infos),
            arguments=tuple(kernel.arguments),
            # Another function may get this address later, but not the constants that this one made.
            serial=next(serial_numbers),
        ),
        units=Units(
            kernel.units, _CYCLES_AN_ELEMENT * elements if kernel.cycles is None else kernel.cycles
        ),
        convention=Convention(
            callee.dtypes, callee.has_status, callee.is_numba, isinstance(kernel, NumbaKernel)
        ),
    )
