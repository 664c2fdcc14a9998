"""The bias and the epilogue of a product's kernel, and sums that a later step finishes."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from opslib._core.arrays import ceil_div
from opslib._core.sizes import largest
from opslib._core.tensor_info import FLOATS, TensorInfo
from opslib._lowering.ir.formulas.quantization import widening
from opslib._lowering.ir.formulas.tracing import Formula, trace
from opslib._lowering.ir.tasks.blocks import BlockProduct
from opslib._lowering.ir.tasks.products import Epilogue, Product
from opslib._lowering.ir.tensors import Written, pitch_of, temporary
from opslib.cl._plan import Argument, ClPlan, Size


def epilogue_arguments(
    task: Product, sizes: dict[str, Size], **tensors: Argument
) -> dict[str, Any]:
    """As `finishing_arguments`, with the formulas that widen both sides of a `Product`."""
    formulas = {
        "widen_src": widening(task.src.dtype, task.src_zero_point),
        "widen_weight": widening(task.weights.dtype, task.weights_zero_point),
    }
    is_float = int(task.src.dtype in FLOATS)
    return finishing_arguments(task, sizes, formulas, **tensors) | {"IS_FLOAT": is_float}


def finishing_arguments(
    task: Product | BlockProduct,
    sizes: dict[str, Size],
    formulas: Mapping[str, Formula | None],
    **tensors: Argument,
) -> dict[str, Any]:
    """The keywords of `ClPlan.step` that `epilogue.cl` needs, merged with the kernel's own."""
    filters = task.dst.shape[-1]
    operands = {f"operand{n}": x for n, x in enumerate(task.epilogue.operands)}
    extents = dict(zip(operands, task.epilogue.extents(filters), strict=True))

    return {
        "tensors": {"bias": task.bias, "dst": Written(task.dst), **operands, **tensors},
        "formulas": {
            **formulas,
            "widen_bias": task.bias and widening(task.bias.dtype, 0),
            "finish": task.epilogue.formula,
        },
        "sizes": sizes | {"FILTERS": filters, "PITCH": pitch_of(task.dst)},
        "FOR_OPERANDS(DO)": " ".join(f"DO##_{x}({name})" for name, x in extents.items()),
        "OPERANDS(j)": "".join(
            f", {name}_value" if extent == "single" else f", {name}_values[j]"
            for name, extent in extents.items()
        ),
    }


@contextmanager
def split_k(plan: ClPlan, task: Product, parts: int) -> Iterator[Product]:
    """Yields the task that a GEMM should run when its depth is cut into ``parts``.

    With several parts, it stores a matrix of raw sums for each, and a last step adds them up.
    """
    if parts == 1:
        yield task
        return
    total, filters = task.epilogue.formula.inputs[0], task.dst.shape[-1]
    pixels = task.dst.info.size // filters
    sums = temporary(TensorInfo((parts, pixels, filters), total))
    yield replace(task, dst=sums, epilogue=Epilogue(trace(lambda x: x, total)))
    sizes: dict[str, Size] = {"PARTS": parts, "PIXELS": pixels}
    # Longer runs let a chain of tensor-core products play this step in one round.
    longer = (n for n in (4, 8, 16) if plan.device.has_wgmma and largest(filters) % n == 0)
    one_round = plan.device.compute_units * plan.device.group
    run = next((n for n in longer if largest(pixels * filters) <= n * one_round), 4)
    plan.step(
        f"sum of {parts} parts",
        "epilogue parts",
        groups=plan.groups_for(pixels * ceil_div(filters, run)),
        **epilogue_arguments(replace(task, bias=None), sizes, src=sums),
        RUN_FILTERS=run,
    )
