"""The steps that loops and branches are made of."""

from opslib._core.tensor_info import BOOL
from opslib._lowering.ir.plan import Jump
from opslib._lowering.ir.tasks.control import Nested
from opslib._lowering.ir.tensors import Written
from .._codegen import Ptr, Scalar
from .._codegen.values import scalar
from .._plan import CpuPlan, kernel_for

kernel_for(Nested)(CpuPlan.add_nested)


@kernel_for(Jump)
def plan_jump(plan: CpuPlan, task: Jump) -> None:
    if task.kind == "always":
        plan.step("branch", always)
    elif task.kind == "unless":
        plan.step("branch", unless, condition=task.tensor)
    else:
        counter = Written(task.tensor)
        plan.step("loop", take_turn, counter=counter, count=task.count, enters=task.kind == "enter")


def always() -> Scalar:
    return scalar(True, BOOL)


def unless(condition: Ptr) -> Scalar:
    return ~condition[0]


def take_turn(counter: Ptr, count: Scalar, *, enters: bool) -> Scalar:
    counter[0] = 0 if enters else counter[0] + 1
    return counter[0] >= count if enters else counter[0] < count
