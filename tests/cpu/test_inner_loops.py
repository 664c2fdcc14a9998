"""The assembly of kernels, for every target whether or not this machine can run it."""

import re

import pytest

from benchmarks.modelled import hot_loop, innermost_loops, layers, spills
from opslib import Dim, QuantizationInfo, TensorInfo, ops
from opslib.cpu._codegen import compiler
from opslib.cpu._codegen.target import TARGETS
from ..support.cpu_samples import plan_of

LAYERS = [
    (ops.Conv2d(), (1, 28, 28, 128), (512, 1, 1, 128)),
    (ops.Conv2d(padding=1), (1, 28, 28, 128), (128, 3, 3, 128)),
    (ops.Conv2d(2, padding=1), (1, 28, 28, 256), (256, 3, 3, 256)),
    (ops.Conv2d(), (1, 56, 56, 144), (24, 1, 1, 144)),
    (ops.Conv2d(), (1, 14, 14, 64), (8, 1, 1, 64)),
    (ops.FullyConnected(), (1, 2048), (1000, 2048)),
    (ops.FullyConnected(), (128, 384), (1536, 384)),
]


def assembly_of(op, src, weights, target, dtype, zero_point=0):
    quantization = QuantizationInfo(1, zero_point) if zero_point else None
    infos = {"src": TensorInfo(src, dtype), "weights": TensorInfo(weights, dtype, quantization)}
    # Winograd's algorithm would have bytes multiplied as int16.
    plan = plan_of(
        op, infos, target, winograd=dtype == "float32" or not TARGETS[target].has_byte_dot
    )
    return compiler.assembly(plan.steps[-1].routine.emit, plan.target)


@pytest.mark.parametrize(
    ("target", "dtype", "instruction"),
    [
        ("avx2", "float32", r"vfmadd\d+ps.*ymm"),
        ("avx512", "float32", r"vfmadd\d+ps.*zmm"),
        ("neon", "float32", r"fmla\s+v\d+\.4s"),
        ("avx2", "int8", r"vpmaddwd.*ymm"),
        ("avx512_vnni", "int8", r"vpdpbusd.*zmm"),
        ("neon", "int8", r"smlal"),
        ("neon_dot", "int8", r"sdot\s+v\d+\.4s"),
        ("neon_i8mm", "int8", r"smmla"),
        ("neon_bf16", "bfloat16", r"bfmmla"),
    ],
)
@pytest.mark.parametrize(("op", "src", "weights"), LAYERS)
def test_inner_loops_multiply_in_registers(op, src, weights, target, dtype, instruction):
    loops = innermost_loops(assembly_of(op, src, weights, target, dtype))
    # Winograd's transforms multiply too, and are told apart by their plain additions.
    products = [x for x in loops if re.search(instruction, x) and not re.search("fadd|vaddps", x)]
    assert products
    for loop in products:
        assert not re.search(r"\s[qd]\d+, .*\[sp|mm\d+, \S*\(%rsp\)", loop)


@pytest.mark.parametrize(
    ("target", "instruction"),
    [("avx2_vnni", "vpdpbusd.*ymm"), ("amx", "tdpb[su]sd"), ("neon_dot", "sdot")],
)
@pytest.mark.parametrize("zero_point", [0, 3])
def test_bytes_are_multiplied_as_bytes_whatever_their_zero_point(target, instruction, zero_point):
    assembly = assembly_of(*LAYERS[1], target, "int8", zero_point)
    assert len(re.findall(instruction, assembly)) >= 4
    assert not re.search("vpdpwssd|vpmaddwd|smlal", assembly)


@pytest.mark.parametrize("zero_point", [0, 3])
def test_one_row_reads_its_weights_as_bytes_whatever_their_zero_point(zero_point):
    assembly = assembly_of(ops.FullyConnected(), (1, 2048), (64, 2048), "avx2", "int8", zero_point)
    assert any("vpmovsxbw" in loop and "vpmaddwd" in loop for loop in innermost_loops(assembly))


@pytest.mark.parametrize("target", ["avx2_vnni", "avx512_vnni"])
def test_pairs_are_multiplied_and_added_by_one_instruction(target):
    layer = ops.Conv2d(groups=2), (1, 14, 14, 64), (64, 1, 1, 32)
    assembly = assembly_of(*layer, target, "int8", zero_point=3)
    assert "vpdpwssd" in assembly
    assert "vpmaddwd" not in assembly


def test_sse4_multiplies_vectors():
    assert assembly_of(*LAYERS[0], "sse4", "float32").count("mulps") >= 8


@pytest.mark.parametrize("target", ["avx2", "avx512"])
@pytest.mark.parametrize(
    ("op", "shape"), [(ops.Activation("log1p"), (4096,)), (ops.Softmax(), (512, 5))]
)
def test_vectors_on_the_stack_do_not_span_cache_lines(op, shape, target):
    plan = plan_of(op, {"src": TensorInfo(shape, "float32")}, target)
    assembly = compiler.assembly(plan.steps[-1].routine.emit, plan.target)
    width = plan.target.vector_bytes
    assert int(re.search(r"andq\s+\$-(\d+), %rsp", assembly)[1]) >= width
    whole = f"%{'y' if width == 32 else 'z'}mm"
    moves = (line for line in assembly.splitlines() if "vmov" in line and whole in line)
    for offset in re.findall(r"(\d+)\(%rsp", "".join(moves)):
        assert int(offset) % width == 0


@pytest.mark.parametrize("dtype", ["int16", "uint16"])
@pytest.mark.parametrize("kind", ["min", "max"])
def test_the_load_at_the_end_of_a_row_keeps_its_mask(kind, dtype):
    src = TensorInfo((Dim("length", max=561),), dtype, QuantizationInfo(1))
    plan = plan_of(ops.Reduce(kind), {"src": src}, "avx512")
    assembly = compiler.assembly(plan.steps[0].routine.emit, plan.target)
    assert re.search(r"vmovdqu16\s+\S*\(%r.*\{%k\d\}", assembly)


@pytest.mark.parametrize(
    ("target", "instruction"),
    [("avx2", "vpmaddubsw"), ("avx512_vnni", "vpdpbusd"), ("neon_dot", "sdot")],
)
@pytest.mark.parametrize("rows", [1, 64])
@pytest.mark.parametrize("bits", [4, 8])
def test_blocks_are_multiplied_as_bytes(target, instruction, rows, bits):
    infos = {
        "src": TensorInfo((rows, 256), "float32"),
        "weights": TensorInfo((64, 32 * bits), "uint8"),
        "scales": TensorInfo((64, 8), "float16"),
    }
    plan = plan_of(ops.BlockFullyConnected(bits=bits, quantize_src=True), infos, target)
    loops = innermost_loops(compiler.assembly(plan.steps[-1].routine.emit, plan.target))
    assert max(x.count(instruction) for x in loops) >= 16


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "target"), [(name, target) for name, x in layers().items() for target in x.targets]
)
def test_arm_multiplies_without_spills_or_broadcasts(name, target):
    loop = hot_loop(layers()[name], target)
    assert spills(loop) == 0
    # The products of bytes that plain NEON has cannot take a factor from a lane.
    assert ("blocks" in name and target == "neon") or not re.search(r"ld1r|\sdup\s.*\]", loop)
