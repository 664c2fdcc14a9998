"""From Dynamo's graph to a function in which opslib kernels stand for the parts that it has."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.passes.infra.partitioner import CapabilityBasedPartitioner
from torch.fx.passes.operator_support import create_op_support

from ... import cpu
from ..._arguments import refusal
from .nodes import supported_nodes
from .part import Part

# For each graph: sets of shapes, or models that share its code.
_VARIANTS_KEPT = 8


def compile_graph(
    module: GraphModule, example_inputs: Sequence[Any], *, options: Mapping[str, Any] | None = None
) -> Any:
    """``options`` may have a ``"backend"``. By default it has as many threads as PyTorch has."""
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
    variants: Callable[[object], list[GraphModule]] = lru_cache(_VARIANTS_KEPT)(lambda key: [])

    def describe(position: int, x: Any) -> object:
        if not isinstance(x, torch.Tensor):
            return x
        return (x.shape, x.stride()) if position not in weights else (x.shape, x.data_ptr())

    def run(*arguments: Any) -> Any:
        known = variants(tuple(map(describe, range(len(arguments)), arguments)))
        if not known:
            known.append(_specialised(module, arguments, weights, backend))
        return known[0](*arguments)

    return make_boxed_func(run)


def _specialised(
    module: GraphModule, arguments: Sequence[Any], weights: Collection[int], backend: Any
) -> GraphModule:
    """Traced again, as Dynamo may have left sizes open and a kernel needs them all."""
    fixed = make_fx(module, tracing_mode="fake", _allow_non_fake_inputs=True)(*arguments)
    fixed.graph.eliminate_dead_code()
    inputs = fixed.graph.find_nodes(op="placeholder")
    constant = {inputs[position].name for position in weights}
    supported = supported_nodes(fixed.graph)
    support = create_op_support(lambda modules, node: node in supported)
    partitioner = CapabilityBasedPartitioner(fixed, support, allows_single_node_partition=True)
    split = partitioner.partition_and_fuse()
    for call in [node for node in split.graph.nodes if node.op == "call_module"]:
        prepared = [n for n, x in enumerate(call.args) if x.name in constant]
        setattr(split, call.target, Part(split.get_submodule(call.target), prepared, backend))
    return split
