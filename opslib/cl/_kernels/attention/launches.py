"""What the attention kernels are given, and the step that joins the parts of the keys."""

from typing import Any, NamedTuple

from opslib._core.arrays import ceil_div
from opslib._core.sizes import largest, size_min, smallest
from opslib._core.tensor_info import FLOAT32, TensorInfo
from opslib._lowering.ir.formulas.quantization import widening
from opslib._lowering.ir.formulas.tracing import Expr, Formula, setting, trace, where
from opslib._lowering.ir.tasks.attention import MASKED, Attention
from opslib._lowering.ir.tensors import Tensor, Written, temporary
from opslib.cl._plan import ClPlan, Size

# Up to this many rows, as in decoding, leave most of a GPU idle unless their keys are cut too.
FEW_ROWS = 16
_MOST_PARTS, _LEAST_KEYS_A_PART = 32, 64


class Launch(NamedTuple):
    """An attention with some of the numbers of ``rows``. ``runs`` is 1 for those, and else 0."""

    plan: ClPlan
    task: Attention
    rows: int
    runs: int

    @property
    def planes(self) -> int:
        return self.task.sizes.batch * self.task.sizes.key_heads

    @property
    def parts(self) -> int:
        if largest(self.rows) > FEW_ROWS:
            return 1
        idle = 2 * self.plan.device.compute_units // max(smallest(self.planes), 1)
        return max(min(idle, largest(self.task.sizes.keys) // _LEAST_KEYS_A_PART, _MOST_PARTS), 1)

    def step(
        self,
        label: str,
        files: str,
        tile: int,
        *,
        column_parts: int = 1,
        **settings: Any,
    ) -> None:
        """Adds the kernel, whose work-groups have ``tile`` rows, and then any merging."""
        task, parts, records = self.task, self.parts, None
        if parts > 1:
            shape = self.planes, self.rows, parts, task.sizes.value_size + 2
            records = temporary(TensorInfo(shape, FLOAT32))
        inputs = {x: getattr(task, x) for x in ("query", "key", "value", "mask", "lengths")}
        row_parts = ceil_div(self.rows, tile)
        self.plan.step(
            label,
            f"attention_rows {files}",
            groups=self.runs * self.planes * row_parts * parts * column_parts,
            tensors=inputs
            | ({"records": Written(records)} if records else {"dst": Written(task.dst)}),
            formulas={
                **{f"load_{x}": widening(inputs[x].dtype, 0) for x in ("query", "key", "value")},
                "scaled": trace(lambda x: x * setting(task.scale, FLOAT32), FLOAT32),
                "cap": task.cap,
                "bias": task.bias,
                "masked": MASKED,
                "average": self._average(),
            },
            sizes=self._sizes() | {"ROW_PARTS": row_parts, "COLUMN_PARTS": column_parts},
            PARTS=parts,
            **settings,
        )
        if records:
            self._merge(records)

    def _merge(self, records: Tensor) -> None:
        items = self.task.dst.info.size
        self.plan.step(
            f"merging {self.parts} parts of the keys",
            "attention_rows merging",
            groups=self.runs * self.plan.groups_for(items),
            tensors={"records": records, "dst": Written(self.task.dst)},
            formulas={"average": self._average()},
            sizes=self._sizes() | {"ITEMS": items},
            PARTS=self.parts,
        )

    def _average(self) -> Formula:
        def average(total: Expr, weight: Expr) -> Expr:
            fill = setting(self.task.fill, FLOAT32)
            return where(weight.eq(0), fill, total / weight).to(self.task.dst.dtype)

        return trace(average, FLOAT32, FLOAT32)

    def _sizes(self) -> dict[str, Size]:
        task, sizes = self.task, self.task.sizes
        # A reach beyond all the keys is as good as none, and keeps the indices narrow.
        farthest = sizes.queries + sizes.keys + abs(task.offset)
        return {
            **{f"{name.upper()}_STRIDE": x for name, x in task.strides._asdict().items()},
            "KEY_HEADS": sizes.key_heads,
            "HEAD_GROUP": sizes.group,
            "ROWS": self.rows,
            "KEYS": sizes.keys,
            "SIZE": sizes.size,
            "VALUE_SIZE": sizes.value_size,
            "BEFORE": size_min(task.before, farthest),
            "AFTER": size_min(task.after, farthest),
            "OFFSET": task.offset,
            "FROM_END": int(task.counts_from_end),
        }
