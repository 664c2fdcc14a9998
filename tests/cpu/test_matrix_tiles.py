"""The AMX kernel on any CPU, with each tile instruction spelled out, and on real tiles if any."""

from contextlib import contextmanager

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from opslib import Dim, OutputInfo, QuantizationInfo, TensorInfo, cpu, ops, testing
from opslib._core.tensor_info import BFLOAT16, FLOAT32, INT8, INT32, UINT8
from opslib.cpu._codegen import Ptr, Strip, Target, amx, loop
from opslib.cpu._codegen.dot import dot
from opslib.cpu._codegen.target import baseline_target
from opslib.testing._families.products import product_case
from ..support.cases import check, random_case
from ..support.cpu_samples import plan_of
from ..support.helpers import noise

pytestmark = pytest.mark.slow

ROW = Strip.whole(0, amx.WORDS)


class WithModelledTiles(Target):
    has_bfloat_dot = has_byte_dot = has_matrix_tiles = True


class Tiles:
    @contextmanager
    def configured(self, shapes):
        self.shapes = shapes
        self.memory = [Ptr.on_stack(INT32, amx.ROWS * amx.WORDS) for _ in shapes]
        yield

    def rows(self, tile):
        rows, words = self.shapes[tile]
        with loop(rows) as row:
            yield row, self.memory[tile] + row * amx.WORDS, Strip(0, words, amx.WORDS)

    def clear(self, tile):
        for _, own, _ in self.rows(tile):
            own.store(ROW, 0)

    def load(self, tile, start, pitch, once=False):
        for row, own, strip in self.rows(tile):
            own.store(ROW, (start + row * pitch).as_type(INT32).load(strip))

    def store(self, tile, start, pitch):
        for row, own, strip in self.rows(tile):
            (start + row * pitch).as_type(INT32).store(strip, own.load(ROW))

    def add_products(self, sums, cells, weights, cell_type):
        assert cell_type in (INT8, UINT8, BFLOAT16)
        weight_type, total = (cell_type, FLOAT32) if cell_type == BFLOAT16 else (INT8, INT32)
        assert self.shapes[cells] == (self.shapes[sums][0], self.shapes[weights][0])
        for row, totals, _ in self.rows(sums):
            for word, columns, _ in self.rows(weights):
                cell = self.memory[cells][row * amx.WORDS + word].broadcast(amx.WORDS)
                sides = cell.bits_as(cell_type), columns.load(ROW).bits_as(weight_type)
                totals.store(ROW, dot(totals.load(ROW).bits_as(total), *sides).bits_as(INT32))


@pytest.fixture(params=["modelled", *{"amx"}.intersection(cpu.targets())])
def backends(request, monkeypatch, eager_threads):
    if request.param == "amx":
        return [cpu.Backend(threads=threads, target="amx") for threads in (1, 3)]
    tiles = Tiles()
    for name in ("configured", "clear", "load", "store", "add_products"):
        monkeypatch.setattr(amx, name, getattr(tiles, name))
    changes = {"vector_bytes": 64, "registers": 32, "is_stand_in": True}
    backends = [cpu.Backend(threads=threads) for threads in (1, 3)]
    for backend in backends:
        backend._target = WithModelledTiles(**vars(baseline_target()) | changes)
    return backends


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
@pytest.mark.parametrize(
    ("op", "src", "weights"),
    [
        (ops.FullyConnected(), (77, 1024), (72, 1024)),
        (ops.FullyConnected(), (301, 64), (128, 64)),
        (ops.FullyConnected(), (5, 130), (9, 130)),
        (ops.Conv2d(), (2, 9, 17, 192), (16, 1, 1, 192)),
        (ops.Conv2d(2, padding=1), (2, 13, 39, 21), (53, 3, 3, 21)),
        (ops.Conv2d(padding=2, dilation=2), (1, 7, 7, 24), (35, 3, 3, 24)),
        (ops.Conv2d(2), (2, 14, 14, 512), (520, 1, 1, 512)),
        (ops.Conv2d(padding=(2, 0)), (1, 301, 1, 40), (70, 5, 1, 40)),
        (ops.FullyConnected(activation="gelu"), (150, 256), (520, 256)),
    ],
)
def test_layers(op, src, weights, dtype, backends):
    dst = OutputInfo(dtype, QuantizationInfo(0.1 * np.prod(weights[1:]) ** 0.5, 20))
    case = random_case(op, dtype, dst, src=src, weights=weights)
    assert "AMX" in backends[0].configure(op, **case.infos).algorithm
    check(backends, case)


@pytest.mark.parametrize("depths", [(1, 128), (129, 300)], ids=["in turn", "overlapped"])
@pytest.mark.parametrize("operator", [ops.Conv2d, ops.FullyConnected, ops.MatMul])
@settings(max_examples=settings().max_examples // 3)
@given(data=st.data())
def test_properties(operator, depths, backends, data):
    dtype = np.dtype(data.draw(st.sampled_from(["int8", "uint8"])))
    depth, pixels = data.draw(st.integers(*depths)), data.draw(st.integers(4, 40))
    # From 512 filters on, the input is packed for the sake of its alignment.
    filters = data.draw(st.sampled_from([0, 0, 512])) + data.draw(
        st.integers(1024 // depth + 1, 1024 // depth + 70)
    )
    op, *shapes = {
        ops.Conv2d: (ops.Conv2d(padding=(1, 0)), (2, 3, pixels, depth), (filters, 2, 1, depth), 0),
        ops.FullyConnected: (ops.FullyConnected(), (pixels, depth), (filters, depth), 0),
        ops.MatMul: (ops.MatMul(), (2, pixels, depth), (2, depth, filters), 2),
    }[operator]
    case = product_case(data.draw, op, dtype, *shapes)
    assert "AMX" in backends[0].configure(case.op, **case.infos).algorithm
    check(backends, case)


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
@given(
    images=st.integers(1, 2),
    size=st.tuples(st.integers(22, 40), st.integers(1, 20)),
    taps=st.tuples(st.integers(2, 4), st.integers(1, 4)),
    stride=st.tuples(st.integers(1, 3), st.integers(1, 3)),
    dilation=st.sampled_from([1, (1, 2), (9, 1)]),
    groups=st.sampled_from([1, 1, 2]),
    per_group=st.tuples(st.integers(8, 70), st.integers(8, 70)),
)
def test_convolutions_on_flattened_input(
    images, size, taps, stride, dilation, groups, per_group, dtype, backends
):
    op = ops.Conv2d(stride, padding="same", dilation=dilation, groups=groups)
    channels, filters = (groups * n for n in per_group)
    # Grouped layers whose weights have a zero point stay off the matrix unit.
    dtype = "int8" if groups > 1 else dtype
    dst = OutputInfo(dtype, QuantizationInfo(1.1, 20))
    shapes = {"src": (images, *size, channels), "weights": (filters, *taps, per_group[0])}
    case = random_case(op, dtype, dst, **shapes)
    assume("on flattened input" in backends[0]._plan(op, case.infos).algorithm)
    check(backends, case)


@pytest.mark.parametrize(
    ("side", "channels", "stride", "expected"),
    [(7, 512, 1, True), (14, 512, 2, True), (32, 512, 1, False), (56, 3, 2, False)],
)
def test_flattened_inputs_are_for_rows_that_leave_tiles_empty(
    side, channels, stride, expected, backends
):
    op, codes = ops.Conv2d(stride, padding=1), QuantizationInfo(0.02, 0)
    shapes = {"src": (1, side, side, channels), "weights": (64, 3, 3, channels)}
    infos = {slot: TensorInfo(shape, "int8", codes) for slot, shape in shapes.items()}
    kernel = backends[0].configure(op, **infos, dst=OutputInfo("int32"))
    assert ("on flattened input" in kernel.algorithm) == expected


@pytest.mark.parametrize(
    ("op", "src", "weights"),
    [
        (ops.FullyConnected(), (77, 1000), (72, 1000)),
        (ops.FullyConnected(activation="gelu"), (37, 64), (520, 64)),
        (ops.Conv2d(2, padding=1), (2, 13, 39, 20), (53, 3, 3, 20)),
        (ops.Conv2d(padding=2, dilation=2), (1, 7, 7, 24), (35, 3, 3, 24)),
    ],
)
def test_bfloat16_layers(op, src, weights, backends):
    arrays = {"src": noise(*src), "weights": noise(*weights), "bias": noise(weights[0])}
    # No other pixel's sums may meet this cell, not even through a weight of zero.
    arrays["src"].flat[src[-1]] = np.inf
    case = testing.Case(op, {slot: x.astype(BFLOAT16) for slot, x in arrays.items()})
    assert "AMX bfloat16" in backends[0].configure(op, **case.infos).algorithm
    check(backends, case)


@pytest.mark.parametrize(
    ("bits", "block", "rows", "depth", "has_zero_points"),
    [
        (4, 64, 29, 1600, False),
        (8, 64, 25, 64, False),
        (4, 80, 37, 175, True),
        (8, None, 250, 700, True),
    ],
)
def test_weights_in_blocks(bits, block, rows, depth, has_zero_points, backends):
    rng, blocks = np.random.default_rng(0), -(-depth // (block or depth))
    inputs = {"src": noise(rows, depth), "scales": noise(45, blocks)}
    inputs["weights"] = rng.integers(0, 256, (45, -(-depth * bits // 8)), np.uint8)
    if has_zero_points:
        inputs["zero_points"] = rng.integers(0, 2**bits, (45, blocks), np.uint8)
    case = testing.Case(ops.BlockFullyConnected(bits=bits, block=block, quantize_src=True), inputs)
    assert "AMX" in backends[0].configure(case.op, **case.infos).algorithm
    check(backends, case)


def test_one_kernel_of_blocks_serves_rows_vectors_and_tiles(backends):
    weights = np.random.default_rng(0).integers(0, 256, (45, 96), np.uint8)
    op, inputs = ops.BlockFullyConnected(block=64, quantize_src=True), {"weights": weights}
    inputs["scales"] = noise(45, 3)
    infos = {slot: TensorInfo.of(x) for slot, x in inputs.items()}
    kernel = backends[1].configure(op, src=TensorInfo((Dim("rows", max=50), 192), "f4"), **infos)
    for rows in 1, 3, 4, 24, 25, 50:
        case = testing.Case(op, inputs | {"src": noise(rows, 192)})
        testing.check_outputs(case, kernel(case.inputs))


def amx_plan(op, src, weights, threads):
    infos = {"src": TensorInfo(src, "int8"), "weights": TensorInfo(weights, "int8")}
    return plan_of(op, infos, "amx", threads=threads)


@pytest.mark.parametrize("threads", [1, 16, 64])
def test_no_thread_count_cuts_a_narrow_layer_into_single_pixels(threads):
    plan = amx_plan(ops.Conv2d(padding="same"), (1, 8, 1, 256), (32, 3, 1, 256), threads)
    assert "on flattened input" in plan.algorithm


def test_a_flattened_input_fits_the_l2_cache():
    plan = amx_plan(ops.Conv2d(), (1, 29, 56, 2048), (512, 7, 7, 2048), 1)
    assert plan.steps[-1].scratch.nbytes < plan.machine.l2_bytes
