"""The element-wise kernel, which applies any formula to broadcast or strided tensors."""

from collections.abc import Sequence

from opslib._core.arrays import Array, ceil_div
from opslib._lowering.ir.formulas.tracing import Formula
from opslib._lowering.ir.strides import LoopAxis, collapse, count, in_rows
from opslib._lowering.ir.tasks.elementwise import Map
from opslib._lowering.ir.tensors import Tensor, Written, strides_in
from opslib.cl._plan import Argument, ClPlan, Size, for_sources, kernel_for


@kernel_for(Map)
def plan_map(plan: ClPlan, task: Map) -> None:
    strides = [strides_in(source, task.dst.info.ndim) for source in task.sources]
    dims = collapse(task.dst.shape, *strides, task.dst.steps)
    plan_rows(plan, "element-wise", task.formula, task.sources, task.dst, dims)


def plan_rows(
    plan: ClPlan,
    label: str,
    formula: Formula,
    sources: Sequence[Tensor | Array],
    dst: Tensor,
    dims: Sequence[LoopAxis],
    *,
    only_moves: bool = False,
) -> None:
    """Plans ``dst = formula(*sources)``. ``dims`` have a stride for each source, then for dst."""
    *outer, row = in_rows(dims, len(sources) + 1)
    lanes = max(4, 16 // max(tensor.dtype.itemsize for tensor in (*sources, dst)))
    items = count(outer) * ceil_div(row.size, lanes)
    tensors: dict[str, Argument] = {"dst": Written(dst)}
    sizes: dict[str, Size] = {"ITEMS": items, "WIDTH": row.size, "RANK": len(outer)}
    sizes["SIZE"] = [dim.size for dim in outer]
    sizes["DST_STRIDE"] = [dim.strides[-1] for dim in outer]
    for n, source in enumerate(sources):
        tensors[f"src{n}"] = source
        sizes |= {f"STRIDE{n}": [dim.strides[n] for dim in outer], f"STEP{n}": row.strides[n]}
    plan.step(
        label,
        "elementwise",
        groups=plan.groups_for(items),
        tensors=tensors,
        formulas={"formula": formula},
        sizes=sizes,
        only_moves=only_moves,
        LANES=lanes,
        **for_sources(len(sources)),
    )
