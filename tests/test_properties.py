"""The public property suite, on every operator and every target that this machine can run."""

import pytest

from opslib import cpu, testing
from opslib.testing._cases import FAMILIES

GROUPS = {
    "float32": ["float32"],
    "8-bit": ["uint8", "int8"],
    "other": [
        "float16",
        "float64",
        "int16",
        "uint16",
        "int32",
        "uint32",
        "int64",
        "uint64",
        "bool",
        "complex64",
        "complex128",
    ],
}


@pytest.mark.usefixtures("eager_threads")
@pytest.mark.parametrize("target", cpu.targets())
@pytest.mark.parametrize(
    ("operator", "dtypes"),
    [
        pytest.param(operator, dtypes, id=f"{operator.__name__}-{group}")
        for operator, family in FAMILIES.items()
        for group, dtypes in GROUPS.items()
        if any(dtype.name in dtypes for dtype in family.dtypes)
    ],
)
def test_cpu(operator, dtypes, target):
    twins = [cpu.Backend(threads=threads, target=target) for threads in (2, 5)]
    testing.check_backend(
        cpu.Backend(threads=1, target=target), operator, dtypes=dtypes, twins=twins
    )
