"""Compiles Dynamo's graph into a function that runs the supported parts as opslib kernels."""

import threading
import traceback
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.exc import RestartAnalysis
from torch._functorch.aot_autograd import make_boxed_func
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx import Graph, GraphModule, Interpreter, Node, map_arg
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from opslib import cpu
from opslib._core.arguments import refusal
from .._model import require_backend
from . import tracing
from .converters import CONVERTERS, VIEWS
from .eager import agrees_with_eager, run_eagerly
from .fallback import attempt, log
from .memory import extent
from .nodes import name_of
from .part import Part
from .partition import has_effects, partitioned

_SHAPES_KEPT = 8

# Entering a FakeTensorMode sets flags that all threads share, so only one may do so at a time.
_fake_mode_lock = threading.RLock()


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
    backend = (options or {}).get("backend") or cpu.Backend(threads=torch.get_num_threads())
    require_backend("torch.compile", backend)
    count, lowered = len(module.graph.output_node().args[0]), None
    try:
        lowered = _lowered(module, example_inputs, backend)
    except RestartAnalysis:
        raise
    except Exception:
        log.info("PyTorch runs a graph that could not be traced", exc_info=True)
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
        log.info("PyTorch runs a graph that was not traced as eager mode runs it")
        lowered = None
        return results

    return run


def _lowered(module: GraphModule, example_inputs: Sequence[Any], backend: Any) -> _Lowered | None:
    """Compiles the graph, or returns None if opslib would run none of it or change its meaning."""
    dropouts = tracing.inactive_dropouts(module.graph)
    if not tracing.is_traceable(module.graph, example_inputs):
        return None
    aliases = tracing.written_aliases(module.graph)
    for node, source in dropouts.items():
        node.replace_all_uses_with(source)
        module.graph.erase_node(node)
    tracing.return_discarded_results(module.graph)
    module.recompile()
    traces = []

    def for_inference(aten: GraphModule, inputs: Sequence[Any]) -> Any:
        facts = torch._guards.TracingContext.get().fw_metadata
        traces.append((aten, facts))
        weights = set(facts.static_input_indices) - set(facts.mutated_inp_runtime_indices)
        return make_boxed_func(_by_shape(aten, weights, backend))

    lower = aot_autograd(
        inference_compiler=for_inference,
        fw_compiler=lambda graph, inputs: make_boxed_func(graph.forward),
    )
    lowered = lower(module, example_inputs)
    if not traces:
        return None
    aten, facts = traces[0]
    written = set(facts.mutated_inp_runtime_indices)
    is_useful = any(name_of(node) in CONVERTERS.keys() - VIEWS for node in aten.graph.nodes)
    # AOTAutograd merges inputs that overlap, and then the positions are no longer Dynamo's.
    is_safe = not written or (
        len(facts.input_info) == len(example_inputs)
        and not any(x.mutates_metadata for x in facts.input_info)
        and tracing.can_defer_writes(example_inputs, written)
    )
    results = aten.graph.output_node().args[0][len(facts.tokens) + len(written) :]
    # The strides of a pure graph are compared with the real ones later, on its first call.
    is_pure = not any(map(has_effects, aten.graph.nodes))
    if is_useful and is_safe and (is_pure or tracing.keeps_strides(module.graph, results)):
        return _Lowered(lowered, written, is_pure, aliases)
    return None


def _is_static(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and all(type(n) is int for n in (*x.shape, *x.stride()))


def _by_shape(module: GraphModule, weights: Collection[int], backend: Any) -> Callable[..., Any]:
    """Runs an ATen graph, compiled anew for each shape and each number among its inputs."""
    nodes = module.graph.nodes
    if any(name_of(node) and node.target._schema.is_mutable for node in nodes):
        return module.forward  # type: ignore[no-any-return]
    can_rerun = not any(map(has_effects, nodes))
    reads_offsets = any(name_of(node) == "sym_storage_offset" for node in nodes)
    # Dynamo's guards have checked all that is not symbolic.
    examples = [node.meta.get("val") for node in module.graph.find_nodes(op="placeholder")]
    varying = [n for n, x in enumerate(examples) if reads_offsets or not _is_static(x)]
    variants: Callable[[object], list[GraphModule]] = lru_cache(_SHAPES_KEPT)(lambda key: [])

    def run(*arguments: Any) -> Any:
        # Numbers are keyed by repr, because 0.0 equals -0.0 and NaN does not equal itself.
        key = [
            (x.shape, x.stride(), reads_offsets and x.storage_offset())
            if isinstance(x, torch.Tensor)
            else repr(x)
            for x in map(arguments.__getitem__, varying)
        ]
        if not (known := variants(tuple(key))):
            split = attempt(lambda: _specialised(module, arguments, weights, backend))
            known.append(module if split is None else split)
        try:
            return known[0].forward(*arguments)
        except (RuntimeError, IndexError) as error:
            # An error from anywhere but an operator, such as a signal handler, would not recur.
            *_, (frame, _) = traceback.walk_tb(error.__traceback__)
            if can_rerun and frame.f_globals is vars(torch._ops):
                raise _RerunError from error
            raise

    return run


def _specialised(
    module: GraphModule, arguments: Sequence[Any], weights: Collection[int], backend: Any
) -> GraphModule:
    fixed = _with_known_sizes(module, arguments)
    placeholders = fixed.graph.find_nodes(op="placeholder")
    constant = {x for position, x in enumerate(placeholders) if position in weights}

    def make_part(part: GraphModule, inputs: Sequence[Node]) -> Part:
        return Part(part, [n for n, x in enumerate(inputs) if x in constant], backend)

    return partitioned(fixed, make_part)


def _fake(x: Any) -> Any:
    """Builds a fake of ``x`` from its sizes, as a weak reference would break `swap_tensors`."""
    if not isinstance(x, torch.Tensor):
        return x
    size = x.storage_offset() + extent(x.shape, x.stride())
    size = max(size, x.untyped_storage().nbytes() // x.element_size())
    storage = torch.empty(size, dtype=x.dtype, device=x.device)
    return storage.as_strided(x.shape, x.stride(), x.storage_offset())


def _with_known_sizes(module: GraphModule, arguments: Sequence[Any]) -> GraphModule:
    """Copies the graph with symbolic sizes filled in. Retracing would disturb other threads."""
    graph = Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    fixed = GraphModule(module, graph)
    walk = Interpreter(fixed, garbage_collect_values=False)
    fakes = FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv(), static_shapes=True)
    with _fake_mode_lock, fakes, torch.no_grad():
        walk.run(*map(_fake, arguments))

    def known(node: Node) -> Any:
        return walk.env[node] if isinstance(walk.env[node], int | float) else node

    for node in graph.nodes:
        node.meta = {"val": walk.env[node]}
        node.args, node.kwargs = map_arg((node.args, node.kwargs), known)
    graph.eliminate_dead_code()
    return fixed
