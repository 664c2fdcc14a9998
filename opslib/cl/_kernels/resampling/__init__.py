"""The kernels of resizing."""

from opslib._core.arrays import ceil_div
from opslib._lowering.ir.tasks.resampling import Resampling
from opslib._lowering.ir.tensors import Written
from opslib.cl._plan import Argument, ClPlan, kernel_for
from ..movement import as_bits


@kernel_for(Resampling)
def plan_resampling(plan: ClPlan, task: Resampling) -> None:
    _, height, width, channels = task.src.shape
    _, outputs_down, outputs_across, _ = task.dst.shape
    src, dst = (x if task.mixing else as_bits(x) for x in (task.src, task.dst))
    tensors: dict[str, Argument] = {"src": src, "dst": Written(dst)}
    for axis, taps in ("row", task.rows), ("column", task.columns):
        tensors[f"{axis}_cells"] = taps.cells
        tensors[f"{axis}_weights"] = taps.weights if task.mixing else None
    plan.step(
        "bilinear resampling" if task.mixing else "nearest resampling",
        "resampling",
        groups=plan.groups_for(ceil_div(dst.info.size, 4)),
        tensors=tensors,
        formulas=task.mixing._asdict() if task.mixing else {},
        sizes={
            "ELEMENTS": dst.info.size,
            "HEIGHT": height,
            "WIDTH": width,
            "CHANNELS": channels,
            "OUTPUTS_DOWN": outputs_down,
            "OUTPUTS_ACROSS": outputs_across,
        },
        TAPS=task.rows.cells.shape[1],
    )
