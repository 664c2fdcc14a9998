"""Einstein summation, as permutes, sums and matrix products."""

import math
import re
from collections.abc import Sequence

from opslib import ops
from opslib._core.tensor_info import FLOATS, INT32
from opslib._errors import ModelError
from . import forms
from .forms import permute, reshape
from .values import Value, apply

# A term is a tensor, and a letter for each of its axes.
Term = tuple[Value, str]
# These stand for the axes of an ellipsis.
_UNNAMED = "0123456789!#$%&*"


def _parsed(equation: str, operands: Sequence[Value]) -> tuple[list[Term], str]:
    left, arrow, result = "".join(equation.split()).partition("->")
    texts, terms = left.split(","), []
    if len(texts) != len(operands) or not all(
        re.fullmatch(r"[A-Za-z]*(\.\.\.)?[A-Za-z]*", x) for x in (*texts, result)
    ):
        raise ModelError(f"{equation!r} is not an equation for {len(operands)} inputs")
    for text, x in zip(texts, operands, strict=True):
        spare = max(x.ndim - len(text.replace("...", "")), 0)
        terms.append((x, letters := text.replace("...", _UNNAMED[len(_UNNAMED) - spare :])))
        if len(letters) != x.ndim:
            raise ModelError(f"{text!r} does not name the axes of the shape {x.shape}")
    used = "".join(letters for _, letters in terms)
    if not arrow:
        result = "..." + "".join(sorted(x for x in left if x.isalpha() and left.count(x) == 1))
    result = result.replace("...", "".join(x for x in _UNNAMED if x in used))
    if len(set(result) & set(used)) != len(result):
        raise ModelError(f"the result of {equation!r} has a letter twice, or one of no input")
    return terms, result


def _arranged(x: Value, letters: str, order: str) -> Value:
    return permute(x, [letters.index(letter) for letter in order])


def _without(letters: str, others: str) -> str:
    return "".join(x for x in letters if x not in others)


def _simplified(x: Value, letters: str, needed: str) -> Term:
    """Takes the diagonal for each repeated letter, and sums over those that are not needed."""
    while repeated := [letter for letter in letters if letters.count(letter) > 1]:
        first, second = letters.index(repeated[0]), letters.rindex(repeated[0])
        rest = [n for n in range(x.ndim) if n not in (first, second)]
        if (size := x.shape[first]) != x.shape[second]:
            raise ModelError(f"the axes {repeated[0]!r} of the shape {x.shape} differ")
        flat = reshape(
            permute(x, [*rest, first, second]), (*(x.shape[n] for n in rest), size * size)
        )
        x = forms.sliced(flat, {-1: slice(None, None, size + 1)})
        letters = "".join(letters[n] for n in (*rest, first))
    if dropped := _without(letters, needed):
        x = apply(ops.Reduce("sum", axes=[*map(letters.index, dropped)]), x)
    return x, _without(letters, dropped)


def _product(first: Term, second: Term, needed: str) -> Term:
    (a, left), (b, right) = (
        _simplified(*first, needed + second[1]),
        _simplified(*second, needed + first[1]),
    )
    rows, columns = _without(left, right), _without(right, left)
    summed = _without(left, rows + needed)
    batch = _without(left, rows + summed)

    def sizes(x: Value, letters: str, wanted: str) -> list[int]:
        return [x.shape[letters.index(letter)] for letter in wanted]

    if (
        not summed
        or a.dtype not in (*FLOATS, INT32)
        or sizes(a, left, summed) != sizes(b, right, summed)
    ):
        order = batch + rows + columns + summed
        a, b = (
            forms.unsqueeze(_arranged(x, own, _without(order, other)), [*map(order.index, other)])
            for x, own, other in ((a, left, columns), (b, right, rows))
        )
        return _simplified(a * b, order, needed)
    lhs, rhs = (
        reshape(
            _arranged(x, own, batch + "".join(groups)),
            [*sizes(x, own, batch), *(math.prod(sizes(x, own, n)) for n in groups)],
        )
        for x, own, groups in ((a, left, (rows, summed)), (b, right, (summed, columns)))
    )
    result = forms.matmul(lhs, rhs)
    return reshape(
        result, (*result.shape[:-2], *sizes(a, left, rows), *sizes(b, right, columns))
    ), batch + rows + columns


def einsum(equation: str, operands: Sequence[Value]) -> Value:
    (total, *terms), result = _parsed(equation, operands)
    for n, term in enumerate(terms):
        total = _product(total, term, result + "".join(letters for _, letters in terms[n + 1 :]))
    return _arranged(*_simplified(*total, result), result)
