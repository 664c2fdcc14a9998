"""Compiles Dynamo's graph into a function that runs the supported parts as opslib kernels."""

import traceback
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.exc import RestartAnalysis
from torch._functorch.aot_autograd import make_boxed_func
from torch.autograd import forward_ad
from torch.fx import GraphModule, Node

from opslib import cpu
from opslib._core.arguments import refusal
from opslib._errors import ModelError
from .._model import require_backend
from . import tracing
from .eager import agrees_with_eager, run_eagerly
from .nodes import name_of
from .partition import has_effects, partitioned
from .report import Report, log
from .whole_layers import layers_kept_whole


class _RerunError(Exception):
    """The ATen graph has raised an error, and has had no effect so far."""


class _Lowered(NamedTuple):
    run: Callable[..., Any]
    # The positions of the inputs that the graph writes to.
    written: Collection[int]
    # Whether those writes are the graph's only side effects.
    is_pure: bool
    # Whether the nodes of Dynamo's graph that touch written tensors were traced as views.
    aliases: Mapping[Node, bool]

    def takes(self, inputs: Sequence[Any]) -> bool:
        """Checks what Dynamo's guards miss: forward AD, functorch, and overlapping inputs."""
        if forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active():
            return False
        return not self.written or tracing.can_defer_writes(inputs, self.written)


def compile_graph(
    module: GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: object = None,
) -> Any:
    """``options`` may name a ``"backend"``. The default is the CPU, with PyTorch's thread count.

    A ``mode`` is meant for PyTorch's own compiler, and changes nothing here.
    """
    if (options or {}).keys() - {"backend"}:
        raise refusal("torch.compile", "options", "empty, or only a 'backend'", options)
    return compiled_graph(module, example_inputs, (options or {}).get("backend"), Report())


def compiled_graph(
    module: GraphModule, example_inputs: Sequence[Any], backend: Any, report: Report
) -> Callable[..., Any]:
    report.graphs += 1
    backend = backend or cpu.Backend(threads=torch.get_num_threads())
    require_backend("torch.compile", backend)
    count, lowered = len(module.graph.output_node().args[0]), None
    try:
        lowered = _lowered(module, example_inputs, backend, report)
    except RestartAnalysis:
        report.graphs -= 1
        raise
    except ModelError as error:
        report._leave("a graph", error)
    except Exception as error:
        log.debug("Tracing has failed", exc_info=True)
        report._leave("a graph", f"it could not be traced: {error!r}")
    # The check against eager mode runs the graph again, so a graph with side effects skips it.
    is_checked = lowered is None or not lowered.is_pure

    def run(*inputs: Any) -> Any:
        nonlocal lowered, is_checked
        if (compiled := lowered) is None or not compiled.takes(inputs):
            return run_eagerly(module.forward, *inputs)[:count]
        with suppress(_RerunError):
            if is_checked or agrees_with_eager(
                compiled.run, module, inputs, compiled.written, compiled.aliases
            ):
                is_checked = True
                return compiled.run(*inputs)[:count]
        # If the program is at fault, this raises its error, after the writes that precede it.
        results = run_eagerly(module.forward, *inputs)[:count]
        report._leave("a graph", "it was not traced as eager mode runs it")
        lowered = None
        return results

    return run


def _lowered(
    module: GraphModule, example_inputs: Sequence[Any], backend: Any, report: Report
) -> _Lowered | None:
    """None if opslib would run none of the graph. It raises if it would change its meaning."""
    dropouts = tracing.inactive_dropouts(module.graph)
    tracing.require_traceable(module.graph, example_inputs)
    aliases = tracing.written_aliases(module.graph)
    for node, source in dropouts.items():
        node.replace_all_uses_with(source)
        module.graph.erase_node(node)
    tracing.return_discarded_results(module.graph)
    traces, earlier_parts = [], report.parts

    def for_inference(aten: GraphModule, inputs: Sequence[Any]) -> Any:
        facts = torch._guards.TracingContext.get().fw_metadata
        traces.append((aten, facts))
        if any(name_of(node) and node.target._schema.is_mutable for node in aten.graph.nodes):
            report._leave("a graph", "it has an operator that writes in place")
            return make_boxed_func(aten.forward)
        weights = set(facts.static_input_indices) - set(facts.mutated_inp_runtime_indices)
        written = dict(enumerate(facts.mutated_inp_runtime_indices, len(facts.tokens)))
        # Tokens for effects would come before the inputs, too.
        split = partitioned(aten, weights, {} if facts.tokens else written, backend, report)
        return make_boxed_func(_rerunning(aten, split))

    lower = aot_autograd(
        inference_compiler=for_inference,
        fw_compiler=lambda graph, inputs: make_boxed_func(graph.forward),
    )
    with layers_kept_whole(module):
        lowered = lower(module, example_inputs)
    if not traces:
        raise ModelError("it needs gradients; use torch.no_grad() or torch.inference_mode()")
    aten, facts = traces[0]
    written = set(facts.mutated_inp_runtime_indices)
    # AOTAutograd merges inputs that overlap, and then the positions are no longer Dynamo's.
    is_safe = not written or (
        len(facts.input_info) == len(example_inputs)
        and not any(x.mutates_metadata for x in facts.input_info)
        and tracing.can_defer_writes(example_inputs, written)
    )
    results = aten.graph.output_node().args[0][len(facts.tokens) + len(written) :]
    # The strides of a pure graph are compared with the real ones later, on its first call.
    is_pure = not any(map(has_effects, aten.graph.nodes))
    if not is_safe or not (is_pure or tracing.keeps_strides(module.graph, results)):
        report.parts = earlier_parts
        raise ModelError("its writes to tensors could not be traced as eager mode makes them")
    return _Lowered(lowered, written, is_pure, aliases) if report.parts > earlier_parts else None


def _rerunning(aten: GraphModule, split: GraphModule) -> Callable[..., Any]:
    """Runs the partitioned graph. If an operator fails, eager mode is asked to do it all again."""
    can_rerun = not any(map(has_effects, aten.graph.nodes))

    def run(*arguments: Any) -> Any:
        try:
            return split.forward(*arguments)
        except (RuntimeError, IndexError) as error:
            # An error from anywhere but an operator, such as a signal handler, would not recur.
            *_, (frame, _) = traceback.walk_tb(error.__traceback__)
            if can_rerun and frame.f_globals is vars(torch._ops):
                raise _RerunError from error
            raise

    return run
