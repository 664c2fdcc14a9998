"""Strategies of valid and invalid cases for every operator."""

from collections.abc import Mapping, Sequence
from typing import Any

from hypothesis import reject
from hypothesis import strategies as st
from numpy.typing import DTypeLike

from opslib._core.arguments import parse, several
from opslib._core.operator import Operator, Request, resolve
from opslib._core.tensor_info import DTYPES, DType, element_type
from opslib._errors import ConfigError
from opslib.ops import CustomOperator, Graph
from ._case import STRATEGIES, Case
from ._narrowing import narrowed, require_known
from ._strategies import tensor_infos

# An operator's class, which stands for the strategy that opslib has for it, or any strategy.
Source = type[Operator] | st.SearchStrategy[Case]


def strategies_of(
    sources: Sequence[Source], dtypes: Sequence[DTypeLike] | None
) -> list[tuple[Source, DType | None]]:
    """Each class with each of its dtypes that is wanted, and each strategy as it is."""
    for source in sources:
        if isinstance(source, type) and issubclass(source, CustomOperator):
            raise ConfigError(f"cases: for {source.__name__}, give a strategy of its Cases instead")
        if not isinstance(source, st.SearchStrategy) and (
            not isinstance(source, type) or source not in STRATEGIES
        ):
            raise ConfigError(f"cases: expected operator classes, such as ops.Conv2d, got {source}")
    wanted = DTYPES if dtypes is None else parse("cases", "dtypes", several(element_type), dtypes)
    pairs: list[tuple[Source, DType | None]] = []
    for source in sources or sorted(STRATEGIES, key=lambda kind: kind.__name__):
        if isinstance(source, type):
            pairs += ((source, dtype) for dtype in STRATEGIES[source].dtypes if dtype in wanted)
        elif dtypes is not None:
            raise ConfigError("cases: dtypes cannot narrow a strategy; give them where it is made")
        else:
            pairs.append((source, None))
    if not pairs:
        raise ConfigError(f"cases: none of these operators takes any of the dtypes {dtypes}")
    return pairs


def cases(
    *operators: Source,
    dtypes: Sequence[DTypeLike] | None = None,
    parameters: Mapping[str, Any] = {},
    shapes: Mapping[str, Any] = {},
) -> st.SearchStrategy[Case]:
    """Valid cases of the given operator classes, or of all; ``dtypes`` are of the first input.

    Every case has these ``parameters``, and these ``shapes`` by input slot. In both, a strategy is
    drawn from, and a `Dim` gets one value for the whole case. In a shape, None is any size, and
    instead of one it leaves an optional slot out.
    """
    pairs, is_narrowed = strategies_of(operators, dtypes), parameters != {} or shapes != {}
    for source, _ in pairs if is_narrowed else ():
        if not isinstance(source, type) or source is Graph:
            raise ConfigError("cases: parameters and shapes need the class of a single operator")
        require_known(source, parameters, shapes)

    def one(draw: st.DrawFn, source: Source, dtype: Any) -> Case:
        case = STRATEGIES[source].draw(draw, dtype) if isinstance(source, type) else draw(source)
        if not isinstance(case, Case):
            raise ConfigError(f"cases: a strategy must draw a Case, got {type(case).__name__}")
        return case

    @st.composite
    def strategy(draw: st.DrawFn) -> Case:
        first = draw(st.sampled_from(pairs))
        if not is_narrowed:
            return one(draw, *first)
        order = first, *(pair for pair in pairs * 2 if pair[0] is first[0])
        return narrowed(draw, (one(draw, *pair) for pair in order), parameters, shapes)

    return strategy()


@st.composite
def invalid_cases(draw: st.DrawFn, *operators: Source) -> tuple[Operator, dict[str, Request]]:
    """``(op, infos)`` that must be refused: a valid case with one slot changed, lost or added."""
    case = draw(cases(*operators))
    infos: dict[str, Request] = dict(case.infos)
    slot = draw(st.sampled_from([*infos, "unknown"]))
    same_shape = tensor_infos(shape=case.infos[slot].shape) if slot in infos else st.nothing()
    infos[slot] = draw(st.one_of(tensor_infos(), same_shape, st.none()))
    try:
        resolve(case.op, infos)
    except ConfigError:
        return case.op, infos
    reject()
    return None
