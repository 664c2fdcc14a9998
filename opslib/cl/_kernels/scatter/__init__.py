"""Writing by index. Each row has one owner, so no atomics are needed and the order is fixed."""

from opslib._core.sizes import largest
from opslib._lowering.ir.tasks.movement import Copy
from opslib._lowering.ir.tasks.scatter import Scatter
from opslib._lowering.ir.tensors import Written
from opslib.cl._plan import ClPlan, kernel_for


@kernel_for(Scatter)
def plan_scatter(plan: ClPlan, task: Scatter) -> None:
    (groups, count), width, device = task.targets.shape, task.dst.shape[1], plan.device
    # Every owner looks at all targets of its group, so there are only enough to fill the device.
    wanted = (
        device.compute_units * (device.group if device.is_gpu else 1) // largest(groups * width)
    )
    owners = 1 << max(min(wanted, largest(count)), 1).bit_length() - 1
    plan.add(Copy.of_bytes(task.src, task.dst))
    plan.step(
        "scatter",
        "scatter",
        groups=plan.groups_for(items := groups * owners * width),
        tensors={"targets": task.targets, "updates": task.updates, "dst": Written(task.dst)},
        formulas={"combine": task.combine},
        sizes={"ITEMS": items, "WIDTH": width, "COUNT": count, "OWNERS": owners},
    )
