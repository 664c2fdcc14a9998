"""``opslib profile``."""

import argparse
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from opslib import ops
from opslib._core.arrays import Array
from opslib._core.tensor_info import TensorInfo, kind_of
from opslib._errors import ConfigError, OutOfRangeError
from opslib.interop import BoundModel, load
from opslib.interop._bound import bound as prepared_model
from opslib.ops.indexing import Indexing
from .binding import backend_for, bind, given_shapes, read_inputs

_SECONDS = 0.5
_LEAST_ROUNDS = 5
_NAME_WIDTH = 44


def profile(options: argparse.Namespace) -> None:
    model, backend = load(options.model), backend_for(options)
    given = read_inputs(model, options.inputs) if options.inputs else {}
    if given and options.shape:
        raise ConfigError("give input files or --shape, not both: the files have their own shapes")
    shapes = given_shapes(model, options.shape)
    bound = bind(model, backend, {name: array.shape for name, array in given.items()} | shapes)
    kernel, files = bound.kernel, dict(zip(bound.inputs, given.values(), strict=False))
    slots = [slot for slot in (*bound.inputs, *kernel.outputs) if slot in kernel.infos]
    tensors = dict(bound.new_state()) | {
        slot: files[slot] if slot in files else _sample(kernel.infos[slot]) for slot in slots
    }

    inputs = [tensors.get(slot) for slot in bound.inputs]
    try:
        bound(*inputs)
    except OutOfRangeError:
        if given:
            raise
        print("the made-up inputs put an index out of range, so indices go unchecked here")
        bound = _without_index_checks(bound, backend)
        kernel = bound.kernel

    layers = kernel._layers(bound.prepared, tensors)
    seconds = _median_seconds([layer.run for layer in layers])
    width = max((len(layer.algorithm) for layer in layers), default=9)
    print(
        f"{'layer':{_NAME_WIDTH}}  {'algorithm':{width}}  {'time':>11}  {'share':>6}  {'rate':>15}"
    )
    for (name, algorithm, flops, nbytes, _), taken in zip(layers, seconds, strict=True):
        rate = f"{(flops or nbytes) / taken / 1e9:7.1f} {'GFLOP/s' if flops else 'GB/s'}"
        timing = f"{taken * 1e6:8.1f} us  {taken / sum(seconds):6.1%}"
        print(f"{_shortened(name):{_NAME_WIDTH}}  {algorithm:{width}}  {timing}  {rate}")
    _print_totals([layer.algorithm for layer in layers], seconds, width)
    (whole,) = _median_seconds([lambda: bound(*inputs)])
    print(f"the layers take {sum(seconds) * 1e3:.3f} ms; a whole call takes {whole * 1e3:.3f} ms")
    print(f"{backend}, with {kernel.workspace_size / 2**20:.1f} MiB of workspace at most")


def _print_totals(algorithms: Sequence[str], seconds: Sequence[float], width: int) -> None:
    groups: dict[str, list[float]] = {}
    for algorithm, taken in zip(algorithms, seconds, strict=True):
        groups.setdefault(algorithm, []).append(taken)
    print("totals by algorithm")
    for algorithm, times in sorted(groups.items(), key=lambda group: -sum(group[1])):
        count = f"{len(times)} layer" + "s" * (len(times) > 1)
        timing = f"{sum(times) * 1e6:8.1f} us  {sum(times) / sum(seconds):6.1%}"
        print(f"{count:{_NAME_WIDTH}}  {algorithm:{width}}  {timing}")


def _without_index_checks(model: BoundModel, backend: Any) -> BoundModel:
    def unchecked(node: ops.Node) -> ops.Node:
        if not isinstance(node.op, Indexing):
            return node
        op = replace(node.op, out_of_range="zero", allow_negative=True)
        return ops.Node(op, **node._constructor_arguments()[1])

    graph = ops.Graph([*map(unchecked, model.graph.nodes)], outputs=model.kernel.outputs)
    network = model._network._replace(graph=graph)
    return prepared_model(network, backend.configure(graph, **network.infos), "profile")


def _sample(info: TensorInfo) -> Array:
    """Makes up an input. Plain integers are often indices or masks, so they are all ones."""
    generator = np.random.default_rng(0)
    if kind_of(info.dtype) == "f":
        return np.asarray(generator.random(info.shape), info.dtype)
    if info.quantization is None:
        return np.ones(info.shape, info.dtype)
    return np.asarray(generator.integers(0, 256, info.shape)).astype(info.dtype)


def _median_seconds(runs: Sequence[Callable[[], object]]) -> list[float]:
    """Times the functions in turn, so that each finds the caches as it would in the whole model."""
    rounds: list[list[float]] = []
    deadline = time.perf_counter() + _SECONDS
    while len(rounds) < _LEAST_ROUNDS or time.perf_counter() < deadline:
        rounds.append([time.perf_counter()])
        for run in runs:
            run()
            rounds[-1].append(time.perf_counter())
    return list(np.median(np.diff(rounds), axis=0))


def _shortened(name: str) -> str:
    # TFLite joins the names of all the nodes that it has fused.
    name = "".join(letter if letter.isprintable() else "?" for letter in name.split(";")[0])
    return name if len(name) <= _NAME_WIDTH else f"...{name[3 - _NAME_WIDTH :]}"
