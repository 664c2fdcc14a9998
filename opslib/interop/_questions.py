"""Sizes and settings that a model works out from its data.

A converter that needs one asks an `Inquiry`, which finds the answer for one run with the reference.
A size becomes a Dim around that value, so one binding serves other data too. Anything else becomes
a constant. Either way `_stages` checks the answer in every run, so the reference decides no result.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from opslib._core.arrays import Array, as_array
from opslib._core.dims import Sizes, with_sizes
from opslib._core.sizes import Dim, evaluated, largest
from opslib._core.tensor_info import info_at
from ._ir.evaluation import evaluate
from ._ir.values import Node, Value, in_order
from ._ranges import Choice, Exactly

# A size gets room for this many times its value, and for no less than this.
_HEADROOM, _LEAST_ROOM = 16, 2048
_MAX_SIZES = 16

# A question is known from one conversion to the next by its number and its value's name.
Key = tuple[int, str]


def on_host(tensor: Any) -> Array:
    return np.asarray(tensor.get()) if hasattr(tensor, "queue") else as_array(tensor)


class Question(NamedTuple):
    key: Key
    value: Value
    # An array of the value's shape, which may hold Sizes.
    answer: Array


@dataclass
class Sample:
    """One run's inputs and what is known of it. ``sizes`` has the value of every Dim."""

    inputs: Mapping[str, Any]
    sizes: dict[Dim, int]
    # The names of the Dims that cannot vary, and the values that each one has had.
    fixed: set[str]
    history: dict[str, tuple[int, ...]]
    answers: dict[Key, Array]
    # Whether sizes that have always been equal are taken to be one, as the model may rely on that.
    merges: bool = False


class Inquiry:
    """The oracle of one conversion."""

    def __init__(self, sample: Sample, choice: Choice, settings: Any) -> None:
        self.questions: list[Question] = []
        self.settings, self._sample, self._choice = settings, sample, choice
        self._results: dict[Node, Mapping[str, Array]] = {}
        self._by_history: dict[object, int] = {}
        self._origins: dict[Node, int] = {}
        self._recipes: dict[object, int] = {}

    def answer(self, value: Value, most: int | None) -> Array:
        origin = self._origin(value)
        for question in self.questions:
            if self._origin(question.value) == origin and (
                most is not None or question.answer.dtype != object
            ):
                return question.answer
        key, answers = (len(self.questions), value.node.name), self._sample.answers
        if key not in answers or (answers[key].shape, answers[key].dtype) != (
            value.shape,
            value.dtype,
        ):
            answers[key] = self._computed(value)
        found = answers[key]
        if most is not None and found.size <= _MAX_SIZES:
            sizes = [
                self._size(f"{key[1]}#{key[0]}.{n}", x, most)
                for n, x in enumerate(found.ravel().tolist())
            ]
            found = np.array(sizes, object).reshape(found.shape)
        self.questions.append(Question(key, value, found))
        return found

    def _origin(self, value: Value) -> tuple[int, str]:
        """This is equal for values that are computed alike, as exporters repeat themselves."""
        for node in in_order([value], into=lambda x: x not in self._origins and not x.is_constant):
            if node not in self._origins:
                recipe: object = node
                if node.op is not None and not node.is_constant:
                    recipe = (
                        node.op,
                        *((slot, self._origins[x.node], x.slot) for slot, x in node.inputs.items()),
                    )
                elif node.is_constant and all(x.info.size <= _MAX_SIZES for x in node.outputs):
                    recipe = tuple((x.info, x.data.tobytes()) for x in node.outputs)
                self._origins[node] = self._recipes.setdefault(recipe, len(self._recipes))
        return self._origins[value.node], value.slot

    def _size(self, name: str, value: int, most: int) -> int:
        if not 0 <= value < 2**31 // _HEADROOM or not largest(most):
            return value
        sample, room = self._sample, max(_HEADROOM * value, _LEAST_ROOM)
        dim = next((x for x in sample.sizes if x.name == name), None)
        if dim is None:
            is_count = largest(most) < 2**31
            dim = Dim(name, min=0 if is_count else min(value, 1), max=min(room, largest(most)))
            sample.history[name] = (*sample.history.get(name, ())[-8:], value)
        sample.sizes[dim] = value
        is_fixed = name in sample.fixed or isinstance(self._choice, Exactly)
        if (history := (sample.history[name], value)) not in self._by_history or not sample.merges:
            self._by_history[history] = self._choice.setdefault(dim, value if is_fixed else dim)
        return self._by_history[history]

    def _computed(self, value: Value) -> Array:
        by_name = {dim.name: size for dim, size in self._sample.sizes.items()}
        sizes: Sizes = {x: by_name[x.name] for x in self._choice.values() if isinstance(x, Dim)}
        for node in in_order([value], into=lambda x: x not in self._results and not x.is_constant):
            if node in self._results:
                continue
            if node.is_constant:
                self._results[node] = {x.slot: x.data for x in node.outputs}
            elif node.op is None:
                self._results[node] = {"dst": on_host(self._sample.inputs[node.name])}
            else:
                inputs = {slot: self._results[x.node][x.slot] for slot, x in node.inputs.items()}
                infos = {slot: info_at(info, sizes) for slot, info in node.infos.items()}
                self._results[node] = evaluate(
                    with_sizes(node.op, lambda x: evaluated(x, sizes)), infos, inputs
                )
        return self._results[value.node][value.slot]
