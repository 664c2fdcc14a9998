"""The arithmetic of sizes that vary, against that of ints."""

import operator
import pickle
from itertools import product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opslib import ConfigError, Dim, TensorInfo, ops
from opslib._core.arrays import ceil_div
from opslib._core.sizes import evaluated, largest, size_max, size_min, smallest

M, N = Dim("m", min=0, max=6), Dim("n", min=2, max=9)
PLAIN = {size_min: min, size_max: max}

trees = st.recursive(
    st.sampled_from([M, N]) | st.integers(-7, 7),
    lambda inner: (
        st.tuples(st.sampled_from([operator.add, operator.sub, operator.mul, *PLAIN]), inner, inner)
        | st.tuples(
            st.sampled_from([operator.floordiv, operator.mod]),
            inner,
            st.sampled_from([1, 2, 3, 4, 6, N, N + M]),
        )
    ),
    max_leaves=8,
)


def computed(tree, values=None):
    if not isinstance(tree, tuple):
        return tree if values is None else evaluated(tree, dict(values))
    function, *operands = tree
    return PLAIN.get(values and function, function)(*(computed(x, values) for x in operands))


@settings(max_examples=50 * settings().max_examples)
@given(trees)
def test_an_expression_has_the_values_of_its_steps(tree):
    size = computed(tree)
    assert pickle.loads(pickle.dumps(size)) == size
    for m, n in product(range(7), range(2, 10)):
        value = computed(tree, {M: m, N: n})
        assert evaluated(size, {M: m, N: n}) == value
        assert smallest(size) <= value <= largest(size)


def test_equal_expressions_have_one_form():
    assert (N + 1) * M - M == M * N
    assert ((N - 1) // 2 - 1) // 2 == (N - 3) // 4
    assert ceil_div(N, 3) == -(-N // 3)
    assert (M + 1) * (N + 3) * 4 // (N + 3) == 4 * M + 4
    assert 4 * N % 2 == 0
    assert N + 1 - 1 == N
    assert repr((N - 1) // 2 * M + 3) == "((n + 1) // 2) * m - m + 3"


def test_a_question_is_answered_only_if_it_holds_throughout():
    assert N > 1
    assert N >= N // 2
    assert (M + 1) * N >= N
    for ask in bool, int, operator.index, range, lambda x: x > 3, lambda x: x < N:
        with pytest.raises(ConfigError, match="m cannot vary"):
            ask(M)


@pytest.mark.parametrize(
    "make",
    [
        lambda: Dim("", max=3),
        lambda: Dim("n", max=0),
        lambda: Dim("n", min=-1, max=3),
        lambda: Dim("n", max=2.5),
        lambda: TensorInfo((N - 3,), "f"),
        lambda: TensorInfo((N / 2,), "f"),
        lambda: TensorInfo((Dim("n", max=2**45),), "f"),
        lambda: ops.Conv2d(stride=N),
    ],
)
def test_refusals(make):
    with pytest.raises(ConfigError):
        make()
