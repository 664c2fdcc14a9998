"""Box decoding. Each lane is one coordinate of a result, so boxes need no transposing."""

from opslib._core.arrays import ceil_div
from opslib._core.tensor_info import INT32, INT64
from opslib._lowering.ir.tasks.detection import BoxDecoding
from opslib._lowering.ir.tensors import Written
from opslib.cpu._codegen import (
    Ptr,
    Scalar,
    Span,
    Strip,
    Vec,
    VectorFormula,
    concat,
    loop,
    maximum,
    minimum,
    where,
)
from opslib.cpu._plan import CpuPlan, Units, kernel_for


@kernel_for(BoxDecoding)
def plan_box_decoding(plan: CpuPlan, task: BoxDecoding) -> None:
    rows, classes, _ = task.dst.shape
    group = plan.target.lanes // 4
    units = ceil_div(rows * classes, group)
    plan.step(
        "box decoding",
        decode_boxes,
        boxes=task.boxes,
        deltas=task.deltas,
        image_sizes=task.image_sizes,
        dst=Written(task.dst),
        image_of=task.image,
        decode=task.decode,
        last=rows * classes - 1,
        units=Units(units, 60 * units),
        classes=classes,
        box_width=task.boxes.shape[1],
        size_width=task.image_sizes.shape[1] if task.image_sizes else 0,
        group=group,
    )


def decode_boxes(
    boxes: Ptr,
    deltas: Ptr,
    image_sizes: Ptr | None,
    dst: Ptr,
    image_of: VectorFormula | None,
    decode: VectorFormula,
    last: Scalar,
    units: Span,
    *,
    classes: int,
    box_width: int,
    size_width: int,
    group: int,
) -> None:
    """A unit is ``group`` results. The final one repeats its ``last`` result to fill a vector."""
    lanes = range(4 * group)

    def halves(quads: list[Vec]) -> list[Vec]:
        """For each lane, the first and the second value of its box that belong to its axis."""
        joined = concat(quads)
        return [joined.shuffle(n - n % 4 + n % 2 + half for n in lanes) for half in (0, 2)]

    def spread(values: list[Scalar]) -> Vec:
        return concat([value.broadcast(4) for value in values])

    with loop(units) as unit:
        results = [minimum(unit * group + n, last) for n in range(group)]
        rows = [boxes + result // classes * box_width for result in results]
        ends = halves([row.load(Strip.whole(box_width - 4, 4)) for row in rows])
        changes = halves([deltas.load(Strip.whole(result * 4, 4)) for result in results])
        images = [image_of(row[0]) for row in rows] if image_of else []
        size = []
        if image_sizes is not None:
            starts = [image_sizes + maximum(image, 0).to(INT64) * size_width for image in images]
            size = [
                spread([start[n] for start in starts]) if starts else image_sizes[n]
                for n in range(size_width)
            ]
        decoded = decode(Vec.of([n % 4 for n in lanes], INT32), *ends, *changes, *size)
        if images:
            decoded = where(spread(images) < 0, 0, decoded)
        for n, result in enumerate(results):
            dst.store(Strip.whole(result * 4, 4), decoded.part(4 * n, 4))
