"""A model whose data decides some sizes, as one kernel up to each question and a last one."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from opslib._core.arrays import Array
from opslib._core.dims import Sizes, axes_of_dims, sizes_in
from opslib._core.sizes import Dim, dims_in, evaluated
from opslib._core.tensor_info import UINT8, TensorInfo
from ._bound import BoundModel, Tensors
from ._ir.network import Network, network_of
from ._ir.values import Value, in_order, placeholder
from ._questions import Key, Question, on_host


class Surprise(Exception):
    """A run has another answer than the one that the model was bound for."""

    def __init__(self, key: Key, answer: Array) -> None:
        self.key, self.answer = key, answer


class _Stage(NamedTuple):
    model: BoundModel | None
    # Tensors are known by their numbers in a run's list. A Dim stands for an empty tensor, whose
    # shape tells the kernel its value.
    reads: list[int | Dim]
    writes: list[int]
    # The question that follows, with its tensor in place of its value.
    check: tuple[Key, int, Array] | None


class StagedModel:
    """Only the last stage writes the caller's tensors, so a `Surprise` changes nothing."""

    def __init__(
        self,
        inputs: Sequence[Value],
        outputs: Sequence[Value],
        names: Sequence[str],
        questions: Sequence[Question],
        states: Mapping[str, Array],
        bind: Callable[[Network], BoundModel],
    ) -> None:
        """The last inputs and outputs are those of the ``states``."""
        self._states, self._names = states, [x.node.name for x in inputs]
        self._axes = axes_of_dims({x.node.name: x.info for x in inputs})
        targets, done, groups = (
            [*([x.value] for x in questions), outputs],
            {x.node for x in inputs},
            [],
        )
        for wanted in targets:
            nodes = in_order(wanted, into=lambda node: node not in done and not node.is_constant)
            groups.append([node for node in nodes if node not in done and not node.is_constant])
            done.update(groups[-1])
        home = {node: n for n, nodes in enumerate(groups) for node in nodes}
        shared = dict.fromkeys([*inputs, *(x.value for x in questions)])
        for n, nodes in enumerate(groups):
            read = [*(x for node in nodes for x in node.inputs.values()), *targets[n]]
            shared |= {x: None for x in read if home.get(x.node, n) != n}
        numbers = {value: n for n, value in enumerate(shared)}

        self._stages, self._count = [], len(numbers)
        for n, nodes in enumerate(groups):
            is_last, own = n == len(questions), dict[Value, Value]()

            def inside(x: Value, stage: int = n, own: dict[Value, Value] = own) -> Value:
                if x.is_constant or home.get(x.node) == stage:
                    return x
                return own.setdefault(
                    x, placeholder(f"<{numbers[x]}>" if x.node.op else x.node.name, x.info)
                )

            for node in nodes:
                node.inputs = {slot: inside(x) for slot, x in node.inputs.items()}
            results = (
                [*map(inside, outputs)] if is_last else [x for x in shared if home.get(x.node) == n]
            )
            carried = [inside(x) for x in inputs[len(inputs) - len(states) :]] if is_last else []
            sources = {x: slot for x, slot in own.items() if slot not in carried}
            dims = dims_in(
                [x.shape for x in (*own.values(), *results)],
                sizes_in(tuple(node.op for node in nodes)),
            )
            sizes = [placeholder(f"<{dim.name}>", TensorInfo((dim, 0), UINT8)) for dim in dims]
            slots = names if is_last else [f"<{numbers[x]}>" for x in results]
            model = None
            if results:
                ends = [*sources.values(), *sizes, *carried], results, slots
                model = bind(network_of(*ends, kept=sizes, states=states if is_last else {}))
            check = (
                None
                if is_last
                else (questions[n].key, numbers[questions[n].value], questions[n].answer)
            )
            writes = [] if is_last else [numbers[x] for x in results]
            self._stages.append(
                _Stage(model, [*(numbers[x] for x in sources), *dims], writes, check)
            )

    def run(
        self, inputs: Tensors, *, out: Tensors | None = None, state: Tensors | None = None
    ) -> dict[str, Any]:
        given = {**inputs, **(self._states if state is None else state)}
        tensors = [given.get(name) for name in self._names] + [None] * (
            self._count - len(self._names)
        )
        sizes: Sizes = {dim: np.shape(given[name])[axis] for name, axis, dim in self._axes}
        for model, reads, writes, check in self._stages:
            read = [
                np.empty((sizes[x], 0), UINT8) if isinstance(x, Dim) else tensors[x] for x in reads
            ]
            if model and check:
                for number, result in zip(writes, model(*read), strict=True):
                    tensors[number] = result
            if check and not _agrees(found := on_host(tensors[check[1]]), check[2], sizes):
                raise Surprise(check[0], found)
        assert model is not None
        return model.run(dict(zip(model._input_slots, read, strict=True)), out=out, state=state)


def _agrees(found: Array, answer: Array, sizes: Sizes) -> bool:
    """It also notes the value of each Dim that is new."""
    if answer.dtype != object:
        return found.shape == answer.shape and found.tobytes() == answer.tobytes()
    for number, size in zip(found.ravel().tolist(), answer.flat, strict=True):
        if isinstance(size, Dim) and size.min <= number <= size.max:
            sizes.setdefault(size, number)
        if (isinstance(size, Dim) and size not in sizes) or evaluated(size, sizes) != number:
            return False
    return True
