"""Sizes that vary from run to run: `Dim`, and the expressions that arithmetic makes of them.

A `Size` takes the place of an int in shapes, strides and counts. It is a polynomial in *atoms*: the
Dims, and the quotients, minima and maxima that do not simplify. The form is canonical, so ``==``
tells whether two sizes are the same expression. Any other question, such as ``size > 4``, gets an
answer only if that holds for all values. Otherwise it raises `VaryingSizeError`, as does a use as a
plain int, so nothing takes a bound for the size by accident. Cost models ask for `largest`.
"""

import hashlib
import math
import numbers
import operator
from collections.abc import Callable, Iterable, Mapping
from fractions import Fraction
from functools import lru_cache, reduce
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, TypeVar

from opslib._errors import VaryingSizeError
from opslib._pickling import reduced
from .arguments import Parser, integer, integer_in, parse, refusal

T = TypeVar("T", int, float)

MAX_SIZE = 2**46
# Nested atoms repeat each other's texts, which would otherwise grow exponentially.
_LONGEST_TEXT = 200


class Atom(NamedTuple):
    """A Dim, or the result of "//", "min" or "max" on ``operands``."""

    text: str
    low: int
    high: int
    operation: str = ""
    operands: tuple[int, ...] = ()


# The coefficient of each product of atoms. Only a cost has coefficients that are not whole.
Terms = dict[tuple[Atom, ...], Any]

# Type checkers see an int, so that shapes stay tuples of ints for them.
if TYPE_CHECKING:
    _Number = int
else:
    _Number = object


def _arithmetic(method: Callable[[Any, Any], Any]) -> Any:
    # The layers of a model repeat the same few sums and products many times.
    method = lru_cache(maxsize=4096, typed=True)(method)

    def checked(self: "Size", other: object) -> Any:
        if type(other) is int or isinstance(other, Size):
            return method(self, other)
        if isinstance(other, numbers.Integral):
            return method(self, int(other))
        return method(self, other) if isinstance(other, float) else NotImplemented

    return checked


class Size(_Number):
    """An expression of Dims."""

    def __init__(self, terms: Terms) -> None:
        self._terms = dict(sorted(terms.items(), key=_order, reverse=True))
        # A cost of 2.0 * n must not be taken for the size 2 * n, which caches would hand on.
        self._key = tuple((atoms, n, type(n)) for atoms, n in self._terms.items())
        self._hash = hash(self._key)

    __add__ = __radd__ = _arithmetic(lambda a, b: _of(_sum(_terms(a), _terms(b))))
    __mul__ = __rmul__ = _arithmetic(lambda a, b: _of(_product(_terms(a), _terms(b))))
    __sub__ = _arithmetic(lambda a, b: a + -b)
    __rsub__ = _arithmetic(lambda a, b: b + -a)
    __floordiv__ = _arithmetic(lambda a, b: _quotient(a, b))  # type: ignore[has-type]
    __rfloordiv__ = _arithmetic(lambda a, b: _quotient(b, a))  # type: ignore[has-type]
    __mod__ = _arithmetic(lambda a, b: a - a // b * b)
    __rmod__ = _arithmetic(lambda a, b: b - b // a * a)
    __divmod__ = _arithmetic(lambda a, b: (a // b, a % b))
    __truediv__ = _arithmetic(lambda a, b: a * (1 / b))
    __ge__ = _arithmetic(lambda a, b: _is_not_negative(a - b, a))
    __le__ = _arithmetic(lambda a, b: _is_not_negative(b - a, a))
    __gt__ = _arithmetic(lambda a, b: not a <= b)
    __lt__ = _arithmetic(lambda a, b: not a >= b)

    def __neg__(self) -> int:
        return _of({atoms: -n for atoms, n in self._terms.items()})  # type: ignore[no-any-return]

    def __abs__(self) -> int:
        return size_max(self, -self)

    def __bool__(self) -> bool:
        return bool(self > 0 or self < 0)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Size) and self._hash == other._hash and self._key == other._key

    def __hash__(self) -> int:
        return self._hash

    def __index__(self, *_: object) -> NoReturn:
        raise VaryingSizeError(self)

    __int__ = __float__ = __rtruediv__ = __pow__ = bit_length = bit_count = __index__

    def __repr__(self) -> str:
        text = ""
        for atoms, factor in self._terms.items():
            names = [f"({x.text})" if x.operation == "//" else x.text for x in atoms]
            names += [str(abs(factor))] * (abs(factor) != 1 or not atoms)
            text += f" {'-' if factor < 0 else '+'} {' * '.join(names)}"
        return text[3:] if text[1] == "+" else f"-{text[3:]}"

    def __reduce__(self) -> tuple[Any, ...]:
        return reduced("size", evaluated(self, {dim: dim for dim in dims_in(self)}, _AS_TREE))


class Dim(Size):
    """A size that is read from the tensors of each run. One name is one size."""

    def __init__(self, name: str, *, max: int, min: int = 1) -> None:
        if not isinstance(name, str) or not name:
            raise refusal("Dim", "name", "a string that is not empty", name)
        low = parse("Dim", "min", integer_in(0, MAX_SIZE), min)
        high = parse("Dim", "max", integer_in(low, MAX_SIZE), max)
        self._atom = Atom(name, low, high)
        super().__init__({(self._atom,): 1})

    if TYPE_CHECKING:

        def __new__(cls, name: str, *, max: int, min: int = 1) -> "Dim": ...

    @property
    def name(self) -> str:
        return self._atom.text

    @property
    def min(self) -> int:
        return self._atom.low

    @property
    def max(self) -> int:
        return self._atom.high

    def __reduce__(self) -> tuple[Any, ...]:
        return reduced("opslib.Dim", self.name, max=self.max, min=self.min)


def _order(term: tuple[tuple[Atom, ...], Any]) -> tuple[int, list[tuple[Any, ...]]]:
    return len(term[0]), [*map(_atom_order, term[0])]


def _atom_order(atom: Atom) -> tuple[Any, ...]:
    return atom[:4]


def _terms(x: Any) -> Terms:
    return x._terms if isinstance(x, Size) else {(): x}


def _of(terms: Terms) -> Any:
    terms = {atoms: factor for atoms, factor in terms.items() if factor}
    match [*terms.items()]:
        case []:
            return 0
        case [((), factor)]:
            return factor
        case [((Atom(name, low, high, ""),), 1)]:
            return Dim(name, min=low, max=high)
    return Size(terms)


def _sum(a: Terms, b: Terms) -> Terms:
    return a | {atoms: factor + a.get(atoms, 0) for atoms, factor in b.items()}


def _product(a: Terms, b: Terms) -> Terms:
    result: Terms = {}
    for first, x in a.items():
        for second, y in b.items():
            atoms = tuple(sorted(first + second, key=_atom_order))
            result[atoms] = result.get(atoms, 0) + x * y
    return result


def _atom(operation: str, a: int, b: int, low: int, high: int) -> int:
    if low == high:
        return low
    if operation == "//":
        text = " // ".join(f"({x})" if len(_terms(x)) > 1 else repr(x) for x in (a, b))
    else:
        text = f"{operation}({a}, {b})"
    if len(text) > _LONGEST_TEXT:
        text = f"<{hashlib.sha256(text.encode()).hexdigest()[:16]}>"
    return Size({(Atom(text, low, high, operation, (a, b)),): 1})


@lru_cache(maxsize=4096)
def _quotient(a: int, b: int) -> int:
    """Rounds down. A divisor that varies counts as 1 wherever it is 0."""
    if isinstance(b, Size):
        if (exact := exact_quotient(a, b)) is not None:
            return exact
        if smallest(b) < 0:
            raise VaryingSizeError(b)
        ends = [x // max(y, 1) for x in _bounds(a) for y in _bounds(b)]
        return _atom("//", a, b, min(ends), max(ends))
    if b < 0:
        return -a // -b
    whole = _of({k: n // b for k, n in _terms(a).items() if not k or n % b == 0})
    if not isinstance(rest := a - whole * b, Size):
        return int(rest // b) + whole  # type: ignore[no-any-return]
    constant, factors = rest._terms.get((), 0), [n for atoms, n in rest._terms.items() if atoms]
    if factors[0] < 0:
        return whole - (b - 1 - rest) // b  # type: ignore[no-any-return]
    if (common := math.gcd(b, *factors)) > 1:
        return whole + rest // common // (b // common)  # type: ignore[no-any-return]
    match [*_terms(rest - constant).items()]:
        case [((Atom(operation="//", operands=(inner, int(first))),), 1)]:
            return whole + (inner + constant * first) // (first * b)  # type: ignore[no-any-return]
    return whole + _atom("//", rest, b, smallest(rest) // b, largest(rest) // b)  # type: ignore[no-any-return]


def exact_quotient(a: int, b: int) -> int | None:
    """``a / b`` if it is whole whatever the Dims' values, as far as long division can tell."""
    result, (leading, divisor) = 0, next(iter(_terms(b).items()))
    while a != 0:
        atoms, factor = next(iter(_terms(a).items()))
        rest = list(atoms)
        for atom in leading:
            if atom not in rest:
                return None
            rest.remove(atom)
        if not divisor or factor % divisor:
            return None
        part = _of({tuple(rest): factor // divisor})
        result, a = result + part, a - part * b
    return result


@lru_cache(maxsize=4096, typed=True)
def _extreme(pick: Callable[[int, int], int], a: int, b: int) -> int:
    if not isinstance(a, Size) and not isinstance(b, Size):
        return pick(a, b)
    low, high = _bounds(a - b)
    if low >= 0 or high <= 0:
        return a if (low >= 0) == (pick is max) else b
    a, b = sorted((a, b), key=repr, reverse=True)
    return _atom(pick.__name__, a, b, *map(pick, _bounds(a), _bounds(b)))


def size_min(*sizes: int) -> int:
    return reduce(lambda a, b: _extreme(min, a, b), sizes)


def size_max(*sizes: int) -> int:
    return reduce(lambda a, b: _extreme(max, a, b), sizes)


def indicator(size: int) -> int:
    """1 where the size is positive, and 0 elsewhere."""
    return size_min(size_max(size, 0), 1)


def is_within(size: int, low: int, high: int) -> int:
    """1 where the size is from ``low`` to ``high``, and 0 elsewhere."""
    return indicator(size - low + 1) - indicator(size - high)


def _interval(terms: Terms) -> tuple[Any, Any]:
    low = high = 0
    for atoms, factor in terms.items():
        ends = [factor]
        for atom in atoms:
            products = [end * x for end in ends for x in (atom.low, atom.high)]
            ends = [min(products), max(products)]
        low, high = low + min(ends), high + max(ends)
    return low, high


def _shifted(x: int, opens_quotients: bool) -> Terms:
    """The size in atoms that start at 0, and perhaps with ``a // b`` as ``(a - remainder) / b``.

    Terms that rise and fall together then cancel, as in ``m * n - n`` and in ``n - n // 2``.
    """

    def of_atom(atom: Atom) -> Terms:
        is_opened = opens_quotients and atom.operation == "//"
        if not is_opened or isinstance(divisor := atom.operands[1], Size):
            return {(atom._replace(low=0, high=atom.high - atom.low),): 1, (): atom.low}
        remainder: Terms = {(atom._replace(low=0, high=divisor - 1),): -1}
        dividend = _shifted(atom.operands[0], opens_quotients)
        return _product(_sum(dividend, remainder), {(): Fraction(1, divisor)})

    products = (reduce(_product, map(of_atom, k), Terms({(): n})) for k, n in _terms(x).items())
    return reduce(_sum, products)


@lru_cache(maxsize=4096, typed=True)
def _bounds(x: Any) -> tuple[Any, Any]:
    low, high = _interval(terms := _terms(x))
    signs = {factor > 0 for atoms, factor in terms.items() if atoms}
    if len(signs) == 2 and not any(isinstance(factor, float) for factor in terms.values()):
        for least, most in (_interval(_shifted(x, opens)) for opens in (False, True)):
            low, high = max(low, math.ceil(least)), min(high, math.floor(most))
    return low, high


def smallest(x: T) -> T:
    """A lower bound, which nearly always is reached."""
    return _bounds(x)[0] if isinstance(x, Size) else x


def largest(x: T) -> T:
    """An upper bound, which nearly always is reached."""
    return _bounds(x)[1] if isinstance(x, Size) else x


def _is_not_negative(x: int, asked: "Size") -> bool:
    if smallest(x) < 0 <= largest(x):
        raise VaryingSizeError(asked, sign_of=x)
    return smallest(x) >= 0


@lru_cache(maxsize=1024, typed=True)
def rounded(cost: float) -> int:
    """A whole expression that is near one with fractional coefficients."""
    parts = ((_of({atoms: 1}), factor) for atoms, factor in _terms(cost).items())
    return sum(x * round(n) if abs(n) >= 8 or n % 1 == 0 else _scaled(x, n) for x, n in parts)


def _scaled(x: int, factor: float) -> int:
    shift = 3 - math.floor(math.log2(abs(factor)))
    return round(factor * 2**shift) * x // 2**shift  # type: ignore[no-any-return]


def dims_in(*values: object) -> list[Dim]:
    """The Dims in some sizes, or in nested tuples of them, in order of appearance."""
    found: dict[Dim, None] = {}
    for value in values:
        if isinstance(value, Dim):
            found[value] = None
        elif isinstance(value, Size):
            found |= dict.fromkeys(_dims_of(value))
        elif isinstance(value, tuple | list):
            found |= dict.fromkeys(dims_in(*value))
    return list(found)


@lru_cache(maxsize=4096)
def _dims_of(size: Size) -> list[Dim]:
    atoms = (atom for product in size._terms for atom in product)
    return dims_in(*(x.operands if x.operation else _of({(x,): 1}) for x in atoms))


def varies(*values: object) -> bool:
    """Whether there is a Size among the values, or in nested tuples of them."""
    for value in values:
        if isinstance(value, Size) or (isinstance(value, tuple | list) and varies(*value)):
            return True
    return False


def require_fixed(*values: object) -> None:
    for value in values:
        if isinstance(value, Size):
            raise VaryingSizeError(value)
        if isinstance(value, tuple | list):
            require_fixed(*value)


def or_size(parser: Parser[int]) -> Parser[int]:
    """Also takes a Size, if ``parser`` takes its bounds."""

    def parse_size(value: Any) -> int:
        if not isinstance(value, Size):
            return parser(value)
        for factor in value._terms.values():
            integer(factor)
        parser(smallest(value))
        parser(min(largest(value), 2**31 - 1))
        return value

    return parse_size


Operations = Mapping[str, Callable[[Any, Any], Any]]

OPERATIONS: Operations = {
    "+": operator.add,
    "*": operator.mul,
    "//": lambda a, b: a // (b if isinstance(b, Size) else max(b, 1)),
    "min": size_min,
    "max": size_max,
}
_AS_TREE: Operations = {name: lambda a, b, name=name: (name, a, b) for name in OPERATIONS}


def from_tree(tree: Any) -> int:
    """Unpickles a size."""
    if not isinstance(tree, tuple):
        return tree  # type: ignore[no-any-return]
    return OPERATIONS[tree[0]](*map(from_tree, tree[1:]))  # type: ignore[no-any-return]


def evaluated(x: int, known: dict[Any, Any], operations: Operations = OPERATIONS) -> Any:
    """The size, given the value of each Dim in ``known``, to which all that is found is added.

    Other ``operations`` compute with another kind of value, such as code.
    """
    if not isinstance(x, Size):
        return x
    if x in known:
        return known[x]

    def of_atom(atom: Atom) -> Any:
        if atom not in known:
            operands = (known[y] if isinstance(y, Size) else y for y in atom.operands)
            operation = operations.get(atom.operation)
            known[atom] = operation(*operands) if operation else known[_of({(atom,): 1})]
        return known[atom]

    def of_term(atoms: Iterable[Atom], factor: int) -> Any:
        scale = [factor] * (factor != 1 or not atoms)
        return reduce(operations["*"], [*map(of_atom, atoms), *scale])

    # A large model nests maxima more deeply than Python lets calls nest.
    pending = [x]
    while pending:
        size = pending[-1]
        assert size in known or not isinstance(size, Dim)
        operands = (y for atoms in size._terms for atom in atoms for y in atom.operands)
        if missing := [y for y in operands if isinstance(y, Size) and y not in known]:
            pending += missing
        elif pending.pop() not in known:
            known[size] = reduce(operations["+"], (of_term(*term) for term in size._terms.items()))
    return known[x]
