"""Bends a drawn case to the parameters and shapes that a caller wants, so that none is thrown away.

All that the caller leaves open is a *variable*: a size, a parameter, or an optional slot. A short
search finds the plainest values that are valid beside the wanted ones. Then each variable in turn
goes back to its drawn value, if the operator accepts that.
"""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import chain, combinations, islice, product
from typing import Any

import numpy as np
from hypothesis import strategies as st

from opslib._core.arguments import is_sequence, refusal
from opslib._core.arrays import Array
from opslib._core.dims import with_sizes
from opslib._core.operator import Infos, Operator, Request, name_of, resolve
from opslib._core.sizes import dims_in, evaluated
from opslib._core.tensor_info import (
    BOOL,
    BYTES,
    FLOAT32,
    INT32,
    OutputInfo,
    QuantizationInfo,
    TensorInfo,
    kind_of,
)
from opslib._errors import ConfigError, OutOfRangeError, unknown_slot
from ._case import Case
from ._families.common import spanning
from ._strategies import sizes, tensors

# The candidates to try before another case is drawn, and before giving up.
_FEW_TRIES, _MANY_TRIES = 300, 10_000
# No open size grows if a tensor would then have more elements than this.
_MAX_ELEMENTS = 100_000
# Most windows fit a plane of this side.
_ROOMY = 16
_MAX_RANK = 6

# A parameter's name, a slot and an axis, or an optional slot and None for whether it is present.
Variable = str | tuple[str, int | None]
Values = dict[Variable, Any]


def require_known(kind: type[Operator], parameters: object, shapes: object) -> None:
    for name, given in ("parameters", parameters), ("shapes", shapes):
        if not isinstance(given, Mapping):
            raise refusal("cases", name, "a mapping by name", given)
    assert isinstance(parameters, Mapping)
    assert isinstance(shapes, Mapping)
    known = [field.name for field in dataclasses.fields(kind)]
    if unknown := [name for name in parameters if name not in known]:
        raise ConfigError(f"cases: {kind.__name__} has no parameter {unknown[0]!r}; it has {known}")
    for slot, shape in shapes.items():
        if (
            shape is not None
            and not is_sequence(shape)
            and not isinstance(shape, st.SearchStrategy)
        ):
            raise refusal("cases", f"the shape of {slot}", "a sequence of sizes, or None", shape)


def narrowed(
    draw: st.DrawFn, cases: Iterable[Case], parameters: Mapping[str, Any], shapes: Mapping[str, Any]
) -> Case:
    """Bends the first of ``cases`` whose types allow it."""
    parameters, shapes = _drawn(draw, parameters, shapes)
    problems: list[_Problem] = []

    def attempts() -> Iterator[_Problem]:
        for case in cases:
            problems.append(_Problem(draw, case, parameters, shapes))
            yield problems[-1]
        # A wanted axis may need a higher rank than any that was drawn.
        case = problems[0].case
        if next(iter(case.inputs), None) not in shapes:
            for rank in range(next(iter(case.infos.values())).ndim + 1, _MAX_RANK + 1):
                yield _Problem(draw, case, parameters, shapes, rank)

    for problem in attempts():
        if (values := problem.plainest(_FEW_TRIES)) is not None:
            break
    else:
        problem = min(problems, key=lambda x: next(iter(x.case.infos.values())).dtype != FLOAT32)
        if (values := problem.plainest(_MANY_TRIES)) is None:
            raise ConfigError(
                f"cases: no {name_of(problem.case.op)} was found with the parameters {parameters} "
                f"and the shapes {shapes}; say more, or mend this: {problem.refusal}"
            )
    if values != problem.drawn:
        for group in problem.groups():
            moved = values | {name: problem.drawn[name] for name in group}
            if moved != values and problem.infos_for(moved) is not None:
                values = moved
    found = problem.infos_for(values)
    assert found is not None
    return _with_data(draw, problem.case, *found)


def _drawn(draw: st.DrawFn, *mappings: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The mappings with a value for each strategy and for each Dim."""

    def concrete(x: Any) -> Any:
        if isinstance(x, st.SearchStrategy):
            return concrete(draw(x))
        return tuple(map(concrete, x)) if type(x) in (tuple, list) else x

    plain = [{name: concrete(x) for name, x in mapping.items()} for mapping in mappings]
    dims = dims_in(*(x for mapping in plain for x in mapping.values()))
    known = {dim: draw(st.integers(dim.min, dim.max)) for dim in dims}
    return [
        {name: with_sizes(x, lambda size: evaluated(size, known)) for name, x in mapping.items()}
        for mapping in plain
    ]


class _Problem:
    def __init__(
        self,
        draw: st.DrawFn,
        case: Case,
        parameters: dict[str, Any],
        shapes: dict[str, Any],
        rank: int | None = None,
    ) -> None:
        """``rank`` replaces that of the first input, and of the inputs that share it."""
        self.case, self.refusal, op = case, "", case.op
        fields = {field.name: field for field in dataclasses.fields(op)}
        if shapes and "layout" in fields:
            # The shapes would mean something else in another layout.
            parameters = {"layout": fields["layout"].default} | parameters
        self._parameters = parameters
        self.drawn: Values = {x: getattr(op, x) for x in fields if x not in parameters}
        self._defaults: Values = {
            name: x
            if fields[str(name)].default is dataclasses.MISSING
            else fields[str(name)].default
            for name, x in self.drawn.items()
        }
        inputs = op._slots.inputs
        if unknown := [x for x in shapes if x not in inputs and "count" not in parameters]:
            raise ConfigError(unknown_slot(f"cases of {name_of(op)}", unknown[0], inputs))
        ranks = {slot: case.infos[slot].ndim for slot in case.inputs}
        first = next(iter(ranks.values()), None)
        ranks |= {slot: rank for slot, own in ranks.items() if rank and own == first}
        self._shapes = {slot: (None,) * own for slot, own in ranks.items()} | shapes
        for slot, shape in self._shapes.items():
            own = case.infos[slot].shape if slot in case.inputs else ()
            for axis in (axis for axis, size in enumerate(shape or ()) if size is None):
                self.drawn[slot, axis] = own[axis] if len(own) == len(shape) else draw(sizes)
            if slot not in shapes and slot in op._slots.optional:
                self.drawn[slot, None], self._defaults[slot, None] = True, False
        wanted = (*parameters.values(), *chain(*filter(None, shapes.values())))
        self._wanted = [x for x in wanted if type(x) is int and x > 0]
        self._most = max(
            _MAX_ELEMENTS, *(math.prod(filter(None, x or ())) * 64 for x in self._shapes.values())
        )

    def infos_for(self, values: Values) -> tuple[Operator, Infos] | None:
        """The operator and all its infos, if they are valid and not too large."""
        try:
            own = {name: x for name, x in values.items() if isinstance(name, str)}
            op = type(self.case.op)(**own, **self._parameters)
        except ConfigError as error:
            self.refusal = self.refusal or str(error)
            return None
        shapes = {
            slot: [values[slot, n] if x is None else x for n, x in enumerate(shape)]
            for slot, shape in self._shapes.items()
            if shape is not None and values.get((slot, None), True)
        }
        if any(math.prod(shape) > self._most for shape in shapes.values()):
            return None
        for requests in self._requests(op, shapes):
            try:
                infos = resolve(op, requests)
            except ConfigError as error:
                self.refusal = self.refusal or str(error)
            else:
                return (op, infos) if all(x.size <= self._most for x in infos.values()) else None
        return None

    def _requests(self, op: Operator, shapes: dict[str, list[int]]) -> Iterator[dict[str, Request]]:
        """The drawn case may lack a slot that is wanted, whose type is then open too."""
        drawn = self.case.infos
        first = next(iter(drawn.values()))
        others = (TensorInfo((), dtype) for dtype in (INT32, FLOAT32, BOOL))
        for spare in [first] if shapes.keys() <= drawn.keys() else [first, *others]:
            inputs = {slot: _resized(drawn.get(slot, spare), x) for slot, x in shapes.items()}
            outputs = {slot: drawn[slot] for slot in op._slots.outputs if slot in drawn}
            yield {**inputs, **{s: OutputInfo(x.dtype, x.quantization) for s, x in outputs.items()}}
            yield dict(inputs)

    def plainest(self, tries: int) -> Values | None:
        """Unless the drawn values will do, most sizes are alike, and the rest are derived."""
        candidates = islice(chain([self.drawn], self._plain_candidates()), tries)
        return next((x for x in candidates if self.infos_for(x) is not None), None)

    def _plain_candidates(self) -> Iterator[Values]:
        wanted, axes = self._wanted, [x for x in self.drawn if x not in self._defaults]
        counts = [name for name, x in self.drawn.items() if name not in axes and type(x) is int]
        derived = (x for a, b in combinations(wanted, 2) for x in (a * b, a // b, b // a) if x)
        # A recurrent layer stacks three or four gates.
        gates = (x // count for x in wanted for count in (3, 4) if x % count == 0)
        pool = list(dict.fromkeys([1, *wanted, _ROOMY, 2, *derived, *gates]))
        # The plain candidates leave optional slots out, so the sizes of those cannot matter.
        searched = [x for x in axes if (x[0], None) not in self._defaults] + counts
        for exceptions in range(4):
            for usual, names in product(pool, combinations(searched, exceptions)):
                for odd in product(pool, repeat=exceptions):
                    plain = dict.fromkeys(axes, usual) | dict(zip(names, odd, strict=True))
                    yield self._defaults | plain
            # Some parameters must suit the types, or each other, and so have no valid default.
            if not exceptions:
                yield from (self.drawn | dict.fromkeys(axes, usual) for usual in pool)

    def groups(self) -> Iterator[list[Variable]]:
        """Variables that were drawn equal probably must be, so they first move together."""
        by_value: dict[int, list[Variable]] = {}
        for name, value in self.drawn.items():
            if type(value) is int:
                by_value.setdefault(value, []).append(name)
        for _ in range(2):
            yield from by_value.values()
            yield from (list(pair) for x in by_value.values() for pair in combinations(x, 2))
            yield from ([name] for name in self.drawn)
            yield [name for name in self.drawn if isinstance(name, str)]


def _resized(info: TensorInfo, shape: list[int]) -> TensorInfo:
    quantization = info.quantization
    if quantization is not None and quantization.axis is not None:
        count = shape[quantization.axis] if len(shape) == info.ndim else 0
        scales, zeros = (np.resize(x, count) for x in (quantization.scale, quantization.zero_point))
        per_channel = count and np.size(quantization.scale)
        quantization = (
            QuantizationInfo(scales, zeros, quantization.axis)
            if per_channel
            else QuantizationInfo(0.1)
        )
    return TensorInfo(shape, info.dtype, quantization)


def _with_data(draw: st.DrawFn, drawn: Case, op: Operator, infos: Infos) -> Case:
    slots = [slot for slot in infos if slot not in op._slots.outputs]
    inputs = {slot: _data(draw, drawn.inputs.get(slot), infos[slot]) for slot in slots}
    requests: dict[str, Request] = dict(infos)
    if hasattr(op, "rounding") and infos["dst"].quantization and infos[slots[0]].dtype in BYTES:
        # A product's sums have grown or shrunk with its depth.
        with suppress(ConfigError):
            bare = dataclasses.replace(op, **dict.fromkeys({"activation"} & vars(op).keys()))
            requests["dst"] = spanning(draw, bare, inputs, **{slot: infos[slot] for slot in slots})
    try:
        case = Case(op, inputs, **requests)
        case.expected  # noqa: B018
    except OutOfRangeError:
        indices = (
            slot for slot in slots if infos[slot].dtype.kind == "i" and not infos[slot].quantization
        )
        return Case(
            op, inputs | {slot: np.zeros_like(inputs[slot]) for slot in indices}, **requests
        )
    return case


def _data(draw: st.DrawFn, drawn: Array | None, info: TensorInfo) -> Array:
    """New data keeps what may matter of the drawn: being finite, positive, or a valid index."""
    if drawn is None or not drawn.size:
        return draw(tensors(info, extremes=False))
    if drawn.shape == info.shape or (kind_of(info.dtype) != "f" and info.dtype.itemsize > 2):
        return np.resize(drawn, info.shape)
    is_float = kind_of(info.dtype) == "f"
    fresh = draw(tensors(info, extremes=not is_float or not np.isfinite(drawn).all()))
    return (
        np.asarray(abs(fresh))
        if is_float and drawn.size > 8 and not np.signbit(drawn).any()
        else fresh
    )
