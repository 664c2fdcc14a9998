"""Weights, packed and then transformed for Winograd's algorithm."""

from opslib._core.tensor_info import FLOAT32, FLOAT64, TensorInfo
from opslib._lowering.ir.tasks.products import Product
from opslib._lowering.ir.tensors import Tensor, Written, temporary
from opslib.cpu._codegen import Ptr, Scalar, Span, Strip, current_target, loop
from opslib.cpu._plan import CpuPlan, Units
from ..arithmetic import Arithmetic
from ..cuts import Panels
from ..packing import plan_packing
from . import transforms
from .patches import Patches


def plan_weights(
    plan: CpuPlan, task: Product, arithmetic: Arithmetic, patches: Patches
) -> tuple[Tensor, Tensor]:
    """Gives the weights packed as (panels, taps, words, filters), and their transform."""
    width, word = patches.panel_width, patches.word
    panels = Panels(1, patches.filters, width, 9, patches.channels, word, offset_row=False)
    by_tap = plan_packing(plan, task, arithmetic, panels)
    plane = patches.words * width * word
    weights = temporary(TensorInfo((panels.total, patches.positions, plane), by_tap.dtype))
    plan.step(
        "transform weights",
        transform_weights,
        by_tap=by_tap,
        weights=Written(weights),
        plane=plane,
        panels=Units(panels.total, weights.info.size),
        side=patches.side,
    )
    return by_tap, weights


def transform_weights(by_tap: Ptr, weights: Ptr, plane: Scalar, panels: Span, *, side: int) -> None:
    exact, reach = FLOAT64 if weights.dtype == FLOAT32 else weights.dtype, side + 2
    lanes = current_target().vector_bytes // exact.itemsize
    halfway = Ptr.on_stack(exact, 3 * reach * lanes)
    with loop(panels) as panel:
        with loop(0, plane, lanes) as offset:
            src = by_tap + panel * plane * 9 + offset
            dst = weights + panel * plane * reach**2 + offset
            with loop(3) as x:
                taps = [
                    src.load(Strip.whole((x + 3 * y) * plane, lanes)).to(exact) for y in range(3)
                ]
                for y, value in enumerate(transforms.of_taps(taps, side)):
                    halfway.store(Strip.nth(x + 3 * y, lanes), value)
            with loop(reach) as row:
                taps = [halfway.load(Strip.nth(row * 3 + n, lanes)) for n in range(3)]
                for n, value in enumerate(transforms.of_taps(taps, side)):
                    dst.store(Strip.whole((row * reach + n) * plane, lanes), value.to(dst.dtype))
