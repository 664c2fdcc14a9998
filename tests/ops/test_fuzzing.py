"""A short run of the fuzzers, in a process of its own since a fault may end it."""

import ast

import pytest
from hypothesis import settings

from ..support.helpers import python

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("kind", ["operators", "models"])
def test_every_trial_is_right_or_refused(kind):
    trials = 50 * settings().max_examples
    report = python(f"from tests.support import fuzzing; fuzzing.main({kind!r}, 0, {trials})")
    assert "FAULT" not in report, report
    outcomes = ast.literal_eval(report)
    assert min(outcomes["right"], outcomes["refused"]) > trials / 10
