"""Strategies of valid and invalid cases for every operator."""

from collections.abc import Sequence

from hypothesis import reject
from hypothesis import strategies as st
from numpy.typing import DTypeLike

from opslib._core.arguments import parse, several
from opslib._core.operator import Operator, Request, resolve
from opslib._core.tensor_info import DTYPES, DType, element_type
from opslib._errors import ConfigError
from ._case import STRATEGIES, Case
from ._strategies import tensor_infos


def kinds_and_dtypes(
    operators: Sequence[type[Operator]], dtypes: Sequence[DTypeLike] | None
) -> list[tuple[type[Operator], DType]]:
    if unknown := [
        kind for kind in operators if not isinstance(kind, type) or kind not in STRATEGIES
    ]:
        raise ConfigError(f"cases: expected operator classes, such as ops.Conv2d, got {unknown[0]}")
    wanted = DTYPES if dtypes is None else parse("cases", "dtypes", several(element_type), dtypes)
    kinds = operators or sorted(STRATEGIES, key=lambda kind: kind.__name__)
    pairs = [(k, dtype) for k in kinds for dtype in STRATEGIES[k].dtypes if dtype in wanted]
    if not pairs:
        raise ConfigError(f"cases: none of these operators takes any of the dtypes {dtypes}")
    return pairs


def cases(
    *operators: type[Operator], dtypes: Sequence[DTypeLike] | None = None
) -> st.SearchStrategy[Case]:
    """Valid cases of the given operator classes, or of all; ``dtypes`` are of the first input."""
    pairs = kinds_and_dtypes(operators, dtypes)

    @st.composite
    def strategy(draw: st.DrawFn) -> Case:
        kind, dtype = draw(st.sampled_from(pairs))
        return STRATEGIES[kind].draw(draw, dtype)

    return strategy()


@st.composite
def invalid_cases(
    draw: st.DrawFn, *operators: type[Operator]
) -> tuple[Operator, dict[str, Request]]:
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
