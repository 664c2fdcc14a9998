"""A small runtime on the public API alone, with its own arena and threads, for any batch size.

It runs a graph node by node, as a host does that mixes opslib's kernels with its own.
docs/runtime.md walks through it.
"""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np

from opslib import Dim, TensorInfo, cpu, ops, reference

MAX_BATCH = 16
BATCH = Dim("batch", max=MAX_BATCH)
ALIGNMENT = 64


def infer(graph, infos):
    """The info of every tensor. Nothing is compiled."""
    infos = dict(infos)
    for node in graph.nodes:
        given = {slot: infos[name] for slot, name in node.names if name in infos}
        status = cpu.validate(node.op, **given, **dict(node.infos))
        if not status:
            raise ValueError(status.reason)
        infos |= {name: status.infos[slot] for slot, name in node.names}
    return infos


def bound(info):
    """A tensor's shape at the largest batch."""
    return [MAX_BATCH if size == BATCH else size for size in info.shape]


def find_views(graph, infos):
    """Lets the parts of each concatenation of channels be written straight into the whole."""
    homes = {}
    for node in graph.nodes:
        if isinstance(node.op, ops.Concat) and node.op.axis == -1:
            *parts, whole = (name for _, name in node.names)
            starts = np.cumsum([0] + [infos[part].shape[-1] for part in parts])
            homes |= {part: (whole, start) for part, start in zip(parts, starts, strict=False)}
    return homes


def plan_arena(nodes, infos, homes, outside):
    """Each tensor gets the lowest offset that is free from its first use to its last."""
    first, last = {}, {}
    for number, node in enumerate(nodes):
        for name in (homes.get(name, [name])[0] for _, name in node.names if name not in outside):
            first.setdefault(name, number)
            last[name] = number
    places = {}
    for name in first:
        nbytes = int(np.prod(bound(infos[name]))) * infos[name].dtype.itemsize
        offset = 0
        for start, end in sorted(places[other] for other in places if last[other] >= first[name]):
            if offset + nbytes > start:
                offset = max(offset, end + -end % ALIGNMENT)
        places[name] = offset, offset + nbytes
    return places


class Runtime:
    """It has one arena, so it serves one request at a time."""

    def __init__(self, graph, inputs, weights, executor, threads):
        self.outputs = dict(graph.outputs)
        infos = infer(graph, inputs | {name: TensorInfo.of(x) for name, x in weights.items()})
        homes = find_views(graph, infos)
        places = plan_arena(graph.nodes, infos, homes, {*inputs, *weights})
        self.arena = np.empty(max(end for _, end in places.values()), np.uint8)
        self.tensors = {
            name: np.ndarray(bound(infos[name]), infos[name].dtype, self.arena, start)
            for name, (start, _) in places.items()
        }
        for part, (whole, start) in homes.items():
            self.tensors[part] = view = self.tensors[whole][
                ..., start : start + infos[part].shape[-1]
            ]
            infos[part] = replace(infos[part], strides=view.strides)

        backend, self.steps = cpu.Backend(threads=threads, executor=executor), []
        for node in graph.nodes:
            wires = dict(node.names)
            if wires.get("src0") in homes:
                continue
            kernel = backend.configure(node.op, **{slot: infos[x] for slot, x in wires.items()})
            constants = {slot: weights[wires.pop(slot)] for slot, x in node.names if x in weights}
            self.steps.append((kernel, kernel.prepare(**constants), wires))
        self.workspace = np.empty(max(x.workspace_size for x, _, _ in self.steps), np.uint8)

    def run(self, **inputs):
        batch = len(next(iter(inputs.values())))
        tensors = {name: x[:batch] for name, x in self.tensors.items()} | inputs
        for kernel, prepared, wires in self.steps:
            pack = {slot: tensors[name] for slot, name in wires.items()}
            kernel.run_op(prepared, pack, {"workspace": self.workspace})
        return {slot: tensors[name].copy() for slot, name in self.outputs.items()}


def inception_block(rng):
    net, conv = ops.GraphBuilder(), ops.Conv2d(padding="same", activation="relu")
    stem = net.add(conv, src="images", weights="stem")
    branches = [net.add(conv, src=stem, weights=name) for name in ("narrow", "wide")]
    both = net.add(ops.Concat(-1), src0=branches[0], src1=branches[1])
    pooled = net.add(ops.Pool2d("avg"), src=net.add(conv, src=both, weights="mix"))
    shapes = {"stem": (16, 3, 3, 3), "narrow": (8, 1, 1, 16), "wide": (24, 5, 5, 16)}
    shapes["mix"] = 10, 1, 1, 32
    weights = {name: rng.standard_normal(x, np.float32) / 8 for name, x in shapes.items()}
    return net.build(scores=net.add(ops.Softmax(), src=pooled)), weights


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    graph, weights = inception_block(rng)
    frames = rng.standard_normal((MAX_BATCH, 48, 64, 3), np.float32)
    crops = frames[:, 8:40, 16:48]
    images = TensorInfo((BATCH, 32, 32, 3), "float32", strides=crops.strides)
    with ThreadPoolExecutor(3) as executor:
        runtime = Runtime(graph, {"images": images}, weights, executor, threads=4)
        for batch in 1, 7, MAX_BATCH:
            scores = runtime.run(images=crops[:batch])["scores"]
            expected = reference.run(graph, {"images": crops[:batch], **weights})["scores"]
            np.testing.assert_allclose(scores, expected, rtol=1e-4)
            print(
                f"batch {batch} matches the reference, in an arena of {runtime.arena.size:,} bytes"
            )
