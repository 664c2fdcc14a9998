"""docs/acl.md has an operator of ours for each of Arm Compute Library's."""

import re

from opslib import ops
from opslib.testing._case import STRATEGIES
from ..support.helpers import ROOT, shared_file

TABLE = (ROOT / "docs/acl.md").read_text().split("<!-- operators -->")[1].split("<!-- /")[0]
ROWS = [
    [re.findall("`(.+?)`", x) for x in row.split("|")[1:3]]
    for row in TABLE.strip().splitlines()[2:]
]
NAMES = sorted(name for names, _ in ROWS for name in names)


def test_each_of_the_97_has_an_operator_that_the_property_tests_cover():
    assert len(NAMES) == len(set(NAMES)) == 97
    for names, forms in ROWS:
        assert forms, names
        assert all(type(eval(form, vars(ops))) in STRATEGIES for form in forms)


def test_the_names_are_those_of_acls_own_list():
    rows = re.findall(
        r"^\| [\w -]+ \| (\w+)", shared_file("acl_operators.md").read_text(), re.MULTILINE
    )
    assert sorted(rows[1:]) == NAMES
