"""The public property suite, on every operator and every target that this machine can run."""

import pytest
from hypothesis import settings

from opslib import cl, cpu, ops, testing
from opslib.testing._case import STRATEGIES

GROUPS = {
    "float32": ["float32"],
    "8-bit": ["uint8", "int8"],
    "other": [
        "float16",
        "bfloat16",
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


PRODUCTS = ops.Conv2d, ops.ConvTranspose2d, ops.FullyConnected, ops.MatMul


def each_family(quick_in_8_bits):
    """The quick tier has an operator's first group of dtypes, and 8 bits of those named here."""
    cases = []
    for operator, family in STRATEGIES.items():
        groups = [x for x in GROUPS if any(dtype.name in GROUPS[x] for dtype in family.dtypes)]
        for group in groups:
            is_quick = group == groups[0] or (group == "8-bit" and operator in quick_in_8_bits)
            marks = [] if is_quick else [pytest.mark.slow]
            name = f"{operator.__name__}-{group}"
            cases.append(pytest.param(operator, GROUPS[group], id=name, marks=marks))
    return pytest.mark.parametrize(("operator", "dtypes"), cases)


@pytest.mark.usefixtures("eager_threads")
@pytest.mark.parametrize("target", cpu.targets())
@each_family(PRODUCTS)
def test_cpu(operator, dtypes, target):
    first, *twins = (cpu.Backend(threads=threads, target=target) for threads in (1, 2, 5))
    # The lesser targets share one allowance, so that a CPU with many takes no longer.
    sharers = 1 if target == cpu.targets()[-1] else len(cpu.targets()) - 1
    examples = settings().max_examples // sharers
    testing.check_backend(first, operator, dtypes=dtypes, twins=twins, examples=examples)


@each_family([])
def test_cl(operator, dtypes, cl_backend, request):
    # A program takes PoCL far longer to build than LLVM takes for a CPU kernel.
    examples = settings().max_examples // 4
    varies = request.config.getoption("--all")
    testing.check_backend(cl_backend, operator, dtypes=dtypes, examples=examples, varies=varies)


@pytest.mark.parametrize("portable", [False, True])
@pytest.mark.parametrize(
    "dtypes", [["float32"], ["float16"], ["bfloat16"], ["int8", "uint8"]], ids=str
)
@pytest.mark.parametrize(
    "operator",
    [*PRODUCTS, ops.Attention, ops.BlockFullyConnected, ops.Softmax, ops.LayerNorm, ops.Graph],
)
def test_cl_with_vendor_kernels_on_and_off(operator, dtypes, portable, tensor_cores):
    if not any(dtype.name in dtypes for dtype in STRATEGIES[operator].dtypes):
        pytest.skip("the operator has no such form")
    backend = cl.Backend(queue=tensor_cores.queue, portable=portable)
    testing.check_backend(backend, operator, dtypes=dtypes)
