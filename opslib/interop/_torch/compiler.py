"""From Dynamo's graph to a function in which opslib kernels stand for the parts that it has."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._subclasses import FakeTensorMode
from torch.fx import Graph, GraphModule, Interpreter, Node, map_arg
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.fx.passes.infra.partitioner import CapabilityBasedPartitioner
from torch.fx.passes.operator_support import create_op_support

from ... import cpu
from ..._arguments import refusal
from .nodes import supported_nodes
from .part import Part

_SHAPES_KEPT = 8


def compile_graph(
    module: GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: object = None,
) -> Any:
    """``options`` may have a ``"backend"``. By default it has as many threads as PyTorch has.

    A ``mode`` is meant for PyTorch's own compiler, and changes nothing here.
    """
    if (options or {}).keys() - {"backend"}:
        raise refusal("torch.compile", "options", "empty, or only a 'backend'", options)
    backend = (options or {}).get("backend") or cpu.Backend(threads=torch.get_num_threads())
    lower = aot_autograd(
        inference_compiler=partial(_for_inference, backend=backend),
        fw_compiler=lambda graph, inputs: make_boxed_func(graph.forward),
    )
    return lower(module, example_inputs)


def _for_inference(module: GraphModule, example_inputs: Sequence[Any], backend: Any) -> Any:
    facts = torch._guards.TracingContext.get().fw_metadata
    weights = set(facts.static_input_indices) - set(facts.mutated_inp_runtime_indices)
    variants: Callable[[object], list[GraphModule]] = lru_cache(_SHAPES_KEPT)(lambda key: [])

    def run(*arguments: Any) -> Any:
        key = ((x.shape, x.stride()) if isinstance(x, torch.Tensor) else x for x in arguments)
        if not (known := variants(tuple(key))):
            known.append(_specialised(module, arguments, weights, backend))
        return known[0](*arguments)

    return make_boxed_func(run)


def _specialised(
    module: GraphModule, arguments: Sequence[Any], weights: Collection[int], backend: Any
) -> GraphModule:
    fixed = _with_known_sizes(module, arguments)
    inputs = fixed.graph.find_nodes(op="placeholder")
    constant = {inputs[position].name for position in weights}
    supported = supported_nodes(fixed.graph)
    support = create_op_support(lambda modules, node: node in supported)
    partitioner = CapabilityBasedPartitioner(fixed, support, allows_single_node_partition=True)
    split = partitioner.partition_and_fuse()
    for call in [node for node in split.graph.nodes if node.op == "call_module"]:
        prepared = [n for n, x in enumerate(call.args) if x.name in constant]
        setattr(split, call.target, Part(split.get_submodule(call.target), prepared, backend))
    split.recompile()
    return split


def _with_known_sizes(module: GraphModule, arguments: Sequence[Any]) -> GraphModule:
    """A copy without the sizes that Dynamo left open. Tracing again would disturb other threads."""
    graph = Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    fixed = GraphModule(module, graph)
    walk = Interpreter(fixed, garbage_collect_values=False)
    fakes = FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv(), static_shapes=True)
    with fakes:
        walk.run(*(fakes.from_tensor(x) if isinstance(x, torch.Tensor) else x for x in arguments))

    def known(node: Node) -> Any:
        return walk.env[node] if isinstance(walk.env[node], int | float) else node

    for node in graph.nodes:
        node.meta = {"val": walk.env[node]}
        node.args, node.kwargs = map_arg((node.args, node.kwargs), known)
    graph.eliminate_dead_code()
    return fixed
