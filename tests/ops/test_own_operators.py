"""Operators that a user writes are full citizens."""

import pickle
from dataclasses import dataclass, field

import numba
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from opslib import ConfigError, Dim, KernelError, TensorInfo, cl, cpu, ops, reference, testing
from ..support.exports import check_exported
from ..support.helpers import floats, noise, python
from ..support.own_operators import ByAddress, Expanded, InC, Native, Sums, sums_cases

pytestmark = pytest.mark.slow


@pytest.mark.usefixtures("eager_threads")
@pytest.mark.parametrize("kind", [Native, Expanded, InC])
def test_every_property_on_cpu(kind):
    backend, twin = (cpu.Backend(threads=threads) for threads in (1, 3))
    testing.check_backend(backend, sums_cases(kind), twins=[twin], examples=10)


@pytest.mark.parametrize("kind", [Native, InC])
def test_every_property_on_cl(kind, cl_backend):
    testing.check_backend(cl_backend, sums_cases(kind), examples=4)


def test_the_properties_catch_a_wrong_kernel():
    with pytest.raises(AssertionError, match="elements are wrong"):
        testing.check_backend(cpu, sums_cases(ByAddress), examples=30)


def chain(op):
    net = ops.GraphBuilder()
    hidden = net.add(op, src=net.add(ops.Activation("tanh"), src="x"), bias="b")
    return net.build(y=net.add(op, src=hidden))


@pytest.mark.parametrize("kind", [Native, Expanded, InC])
def test_in_a_graph_with_a_dim_and_in_a_loop(kind, backend):
    graph, x, b = chain(kind(0.5)), noise(3, 9, 5), noise(5)
    kernel = backend.configure(graph, x=floats(Dim("n", max=9), 5), b=floats(5))
    for rows in 1, 9:
        case = testing.Case(graph, {"x": x[0, :rows], "b": b})
        testing.check_outputs(case, kernel(kernel.prepare(b=b), x=x[0, :rows]))
    case = testing.Case(ops.Loop(graph, 3, scanned=["x"]), {"x": x, "b": b})
    testing.check_kernel(backend.configure(case.op, **case.infos), case)


def test_a_chain_runs_in_the_memory_of_one_tensor():
    net, name = ops.GraphBuilder(), "x"
    for _ in range(5):
        name = net.add(Native(), src=name)
    kernel = cpu.Backend(threads=1).configure(net.build(y=name), x=floats(1000, 100))
    assert kernel.workspace_size < 410_000
    assert kernel.in_place == (("x", "y"),)


def test_an_expansion_is_fused_with_its_neighbours():
    class Twice(ops.CustomOperator):
        def infer(self, src):
            return src

        def expand(self, src, dst):
            return ops.Formula(lambda src: 2 * src)

    net = ops.GraphBuilder()
    graph = net.build(y=net.add(Twice(), src=net.add(ops.FullyConnected(), src="x", weights="w")))
    assert "element-wise" not in cpu.configure(graph, x=floats(9, 8), w=floats(7, 8)).algorithm
    assert reference.run(Twice(), {"src": np.float32([3])})["dst"] == 6


def test_an_expansion_that_reads_its_input_late_still_runs_in_place(backend):
    class Flipped(ops.CustomOperator):
        in_place = (("src", "dst"),)

        def infer(self, src):
            return src

        def expand(self, src, dst):
            return ops.Permute((1, 0))

    x = noise(40, 40)
    expected = x.T.copy()
    backend.configure(Flipped(), src=TensorInfo.of(x)).run_op({"src": x, "dst": x})
    assert_array_equal(x, expected)


@numba.njit
def _extremes(src, low, high, begin, end):
    for row in range(begin, end):
        low[row], high[row] = src[row].min(), src[row].max()


def test_several_outputs_of_other_types():
    class Extremes(ops.CustomOperator):
        outputs = "low", "high"

        def infer(self, src, high):
            return TensorInfo(src.shape[:1], src.dtype), TensorInfo(src.shape[:1], high.dtype)

        def on_cpu(self, src, low, high):
            return cpu.NumbaKernel(_extremes, units=src.shape[0])

    x = np.int8([[1, -2, 3], [7, 7, 9]])
    kernel = cpu.configure(Extremes(), src=TensorInfo.of(x), high=TensorInfo((2,), "float64"))
    assert [y.tolist() for y in kernel(src=x)] == [[-2, 7], [3.0, 9.0]]


def test_pickles_run_in_another_process(tmp_path):
    kernel = cpu.configure(chain(Native(2.0)), x=floats(1, 2), b=floats(2))
    (tmp_path / "kernel").write_bytes(pickle.dumps(kernel))
    code = """
        import pickle, sys, numpy as np
        kernel = pickle.load(open(sys.argv[1], "rb"))
        print(kernel(x=np.zeros((1, 2), "f"), b=np.float32([1, 2])))
    """
    assert python(code, tmp_path / "kernel") == "[[2. 6.]]\n"


def calling(function, **options):
    class Calling(ops.CustomOperator):
        def infer(self, src):
            return src

        def on_cpu(self, src, dst):
            return cpu.NumbaKernel(function, units=src.shape[0], cycles=1e6, **options)

    return Calling()


def test_an_edited_kernel_never_runs_stale():
    x = np.float32([1, 2])
    for factor in 2, 3:
        scope = {}
        exec(f"def scale(src, dst, a, b): dst[a:b] = src[a:b] * {factor}", scope)
        kernel = cpu.configure(calling(numba.njit(scope["scale"])), src=floats(2))
        assert_array_equal(kernel(src=x), x * factor)


def test_a_signature_that_is_spelled_out_gets_its_own_types():
    @numba.njit("void(f4[:], f4[::1], f8, i4, i4)")
    def shift(src, dst, amount, begin, end):
        dst[begin:end] = src[begin:end] + amount

    kernel = cpu.configure(calling(shift, arguments=[0.5]), src=floats(2))
    assert kernel(src=np.float32([1, 2])).tolist() == [1.5, 2.5]


class NegativeError(Exception):
    """Raised by a kernel."""


@numba.njit
def _roots(src, dst, begin, end):
    for n in range(begin, end):
        if src[n] < 0:
            raise NegativeError("negative at", n)
        dst[n] = 1 // int(src[n])


@pytest.mark.parametrize("threads", [1, 4])
def test_an_exception_reaches_the_caller_from_any_thread(threads):
    net = ops.GraphBuilder()
    graph = net.build(y=net.add(ops.Softmax(), src=net.add(calling(_roots), src="x")))
    kernel = cpu.Backend(threads=threads).configure(graph, x=floats(1000))
    for position in range(0, 1000, 37):
        x = np.ones(1000, np.float32)
        x[position] = -1
        with pytest.raises(NegativeError) as raised:
            kernel(x=x)
        assert raised.value.args == ("negative at", position)
        assert_allclose(kernel(x=abs(x)), 0.001)
    with pytest.raises(ZeroDivisionError):
        kernel(x=np.zeros(1000, np.float32))


@pytest.mark.usefixtures("eager_threads")
@pytest.mark.parametrize("threads", [1, 4])
def test_a_status_of_c_reaches_python_and_numba(threads):
    kernel, x = cpu.Backend(threads=threads).configure(InC(13.0), src=floats(40, 3)), noise(40, 3)
    with pytest.raises(KernelError, match="InC: its function returned -7"):
        kernel(src=x)
    with pytest.raises(KernelError):
        numba.njit(lambda entry, x, workspace: entry.run(x, x, workspace))(
            cpu.EntryPoint(kernel), x, np.empty(kernel.workspace_size, np.uint8)
        )


def test_an_export_takes_the_expansion_or_is_refused_by_name(tmp_path):
    check_exported(testing.Case(InC(2.0), {"src": noise(4, 5)}), tmp_path, cpu.targets()[-1])
    kernel = cpu.configure(chain(Native()), x=floats(1, 2), b=floats(2))
    with pytest.raises(ConfigError, match=r"Native: .* cannot be exported"):
        cpu.export(kernel, tmp_path / "refused")
    assert not (tmp_path / "refused").exists()


@dataclass(frozen=True)
class Bare(ops.Operator):
    limit: float = 1


class Undecorated(Sums):
    def __init__(self, factor):
        self.factor = factor


@dataclass(frozen=True)
class Uncompared(Sums):
    factor: float = field(default=1, compare=False)


def variant(**members):
    return type("Variant", (Sums,), members)()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (Bare, "subclasses CustomOperator"),
        (ops.CustomOperator, "must define infer"),
        (Sums, "Sums: it has no expand"),
        (lambda: Undecorated(2), "must be a @dataclass"),
        (Uncompared, "fields that are compared"),
        (lambda: Sums(np.ones(2)), "must be hashable"),
        (lambda: variant(outputs=("src",)), "unlike each other"),
        (lambda: variant(in_place=("src", "dst")), "pairs of an input and an output"),
        (lambda: variant(infer=lambda self, src, bias: src.shape), "a result for 'dst'"),
        (lambda: variant(infer=lambda self, src, bias: src.shape[5]), "infer raised IndexError"),
        (lambda: variant(expand=lambda self, **_: ops.Flatten(0)), "in its expansion"),
        (lambda: variant(expand=lambda self, **_: self), "a Graph or another operator"),
        (lambda: variant(on_cpu=lambda self, **_: print), "a cpu.NumbaKernel"),
        (lambda: variant(on_cpu=lambda self, **_: cpu.CKernel(0)), "or an address"),
        (lambda: calling(print), "decorated with @numba.njit"),
        (lambda: calling(numba.njit(lambda src, dst: None)), "Calling: "),
        (lambda: calling(numba.njit(lambda src, dst, a, b: 1)), "must return nothing"),
        (lambda: calling(numba.njit(lambda src, dst, a, b: src.fill(0))), "cannot compile"),
        (lambda: calling(_roots, arguments=["text"]), "a sequence of numbers"),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises(ConfigError, match=message):
        cpu.configure(make(), src=floats(2, 3))


def test_an_exception_in_a_cfunc_reaches_the_caller():
    @numba.cfunc("void(CPointer(f4), CPointer(f4), int64, int64)")
    def checked(src, dst, begin, end):
        if src[0] < 0:
            raise KeyError("negative")
        dst[0] = src[0]

    class Checked(ops.CustomOperator):
        def infer(self, src):
            return src

        def on_cpu(self, src, dst):
            return cpu.CKernel(checked)

    kernel = cpu.configure(Checked(), src=floats(1))
    assert kernel(src=np.float32([3])) == 3
    with pytest.raises(KeyError, match="negative"):
        kernel(src=np.float32([-3]))


def test_an_edited_header_of_an_opencl_kernel_is_read_again(cl_backend, tmp_path):
    source = f"""#include "{tmp_path}/gain.h"
    __kernel void params(__global const float *src, __global float *dst) {{ *dst = *src * items; }}
    """

    class Scaled(ops.CustomOperator):
        def infer(self, src):
            return src

        def on_cl(self, src, dst):
            return cl.SourceKernel(source, "params", items=1)

    for gain in 2, 3:
        (tmp_path / "gain.h").write_text(f"#define items {gain}\n")
        assert cl_backend.configure(Scaled(), src=floats(1))(src=np.float32([5])) == 5 * gain


def test_a_default_that_python_would_ignore_is_refused():
    class Louder(Native):
        gain: float = 2.0

    with pytest.raises(ConfigError, match="must be a @dataclass"):
        cpu.configure(Louder(), src=floats(2, 3))
