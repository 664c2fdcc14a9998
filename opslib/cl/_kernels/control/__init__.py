"""Loops and branches, which the host steers while it enqueues."""

from opslib._lowering.ir.plan import Jump
from opslib._lowering.ir.tasks.control import Nested
from opslib._lowering.ir.tensors import Written
from opslib.cl._plan import ClPlan, kernel_for

kernel_for(Nested)(ClPlan.add_nested)


@kernel_for(Jump)
def plan_jump(plan: ClPlan, task: Jump) -> None:
    """The step is never launched. It tells memory planning what the host reads at this point."""
    counts = task.kind in ("enter", "repeat")
    tensor = Written(task.tensor) if counts else task.tensor
    plan.step("loop" if counts else "branch", "jump", groups=0, tensors={"tensor": tensor})
