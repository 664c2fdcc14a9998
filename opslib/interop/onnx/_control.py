"""ONNX's If, Loop and Scan."""

from collections.abc import Sequence

from opslib._core.tensor_info import INT64
from opslib._errors import ModelError
from .._ir import forms
from .._ir.control import Turn, branch, loop
from .._ir.values import Value, constant
from ._call import Call, Converter, counted


def _if(call: Call) -> list[Value]:
    graphs = {True: call.get("then_branch"), False: call.get("else_branch")}
    return branch(
        call[0],
        lambda way: [
            *counted("the branch's outputs", call.run(graphs[way], []), len(call.outputs))
        ],
    )


def _loop(call: Call) -> list[Value]:
    graph, starts = call.get("body"), [call[n] for n in range(2, len(call.inputs))]
    counted("the body's outputs", graph.output, 1 + max(len(call.outputs), len(starts)))

    condition = call.optional(1) or constant(True)
    is_running = forms.reshape(constant(True), (1,) * condition.ndim)

    def body(number: Value, carried: Sequence[Value], slices: Sequence[Value]) -> Turn:
        goes_on, *results = call.run(graph, [number, is_running, *carried])
        return Turn(goes_on, results[: len(starts)], results[len(starts) :])

    has_stacks = len(graph.output) > 1 + len(starts)
    return loop(body, call.optional(0), Turn(condition, starts), has_stacks=has_stacks)


def _scan(call: Call) -> list[Value]:
    graph, count = call.get("body"), len(call.inputs) - call.get("num_scan_inputs")
    if call.opset < 9 or not 0 <= count < len(call.inputs):
        raise ModelError("it needs opset 9 or later, and one or more inputs to scan")

    def ways(side: str, values: Sequence[Value]) -> list[tuple[Value, int, slice]]:
        axes, turned = (
            counted(name, call.get(name) or [0] * len(values), len(values))
            for name in (f"scan_{side}_axes", f"scan_{side}_directions")
        )
        triples = zip(values, axes, turned, strict=True)
        return [
            (x, forms.axis_in(n, x.ndim), slice(None, None, -1 if back else 1))
            for x, n, back in triples
        ]

    def body(number: Value, carried: Sequence[Value], slices: Sequence[Value]) -> Turn:
        results = counted(
            "the body's outputs", call.run(graph, [*carried, *slices]), len(call.outputs)
        )
        return Turn(constant(True), results[:count], results[count:])

    scanned = [
        forms.sliced(forms.permute(x, [axis, *(n for n in range(x.ndim) if n != axis)]), {0: order})
        for x, axis, order in ways("input", call.operands[count:])
    ]
    if len(lengths := {x.shape[0] for x in scanned}) > 1:
        raise ModelError(f"the inputs to scan have different lengths, {lengths}")
    results = loop(
        body,
        constant(scanned[0].shape[0], INT64),
        Turn(constant(True), call.operands[:count]),
        scanned,
        has_stacks=len(call.outputs) > count,
    )
    return results[:count] + [
        forms.permute(
            forms.sliced(x, {0: order}), [*range(1, axis + 1), 0, *range(axis + 1, x.ndim)]
        )
        for x, axis, order in ways("output", results[count:])
    ]


CONVERTERS: dict[str, Converter] = {"If": _if, "Loop": _loop, "Scan": _scan}
