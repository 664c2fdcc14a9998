"""The hot loops of layers exported for Arm, on llvm-mca's models of four cores.

A model knows a core's pipelines, but not its caches. Its figures are no measurements.
"""

import argparse
import json
import re
import subprocess
from collections import Counter
from functools import cache
from typing import NamedTuple

from opslib import OutputInfo, QuantizationInfo, TensorInfo, ops
from opslib._core.operator import resolve
from opslib.cpu._codegen import compiler
from opslib.cpu._codegen.target import TARGETS
from opslib.cpu._embedding.variants import Variant

# Each core's name in LLVM, and how many of the Arm targets it can run.
CORES = {
    "A55": ("cortex-a55", 2),
    "A510": ("cortex-a510", 4),
    "N1": ("neoverse-n1", 2),
    "V2": ("neoverse-v2", 4),
}
ARM_TARGETS = [name for name, target in TARGETS.items() if not target.is_x86]
ITERATIONS = 100


class Instruction(NamedTuple):
    pattern: str
    multiply_adds: int
    # What follows the number of the register that it adds to.
    operands: str


# A loop's work is done by the first of these that it has.
INSTRUCTIONS = {
    "smmla": Instruction(r"smmla\s", 32, ".4s, v30.16b, v31.16b"),
    "bfmmla": Instruction(r"bfmmla\s", 16, ".4s, v30.8h, v31.8h"),
    "sdot": Instruction(r"sdot\s", 16, ".4s, v30.16b, v31.16b"),
    "smlal.8h": Instruction(r"sm(lal|ull)2?\s+v\d+\.8h", 8, ".8h, v30.8b, v31.8b"),
    "smlal": Instruction(r"\b(sm(lal|ull)2?|mla)\s+v\d+\.4s", 4, ".4s, v30.4h, v31.4h"),
    "fmla": Instruction(r"fmla\s+v\d+\.4s", 4, ".4s, v30.4s, v31.4s"),
}


class Layer(NamedTuple):
    op: ops.Operator
    infos: dict[str, TensorInfo | OutputInfo]
    targets: list[str]


def product(op: ops.Operator, dtype: str, src: tuple, weights: tuple, targets: list[str]) -> Layer:
    scale = QuantizationInfo(0.1) if dtype == "int8" else None
    shapes = {"src": src, "weights": weights}
    infos = {slot: TensorInfo(x, dtype, scale) for slot, x in shapes.items()}
    return Layer(op, infos | {"dst": OutputInfo(dtype, scale)}, targets)


def blocks(rows: int, bits: int) -> Layer:
    infos = {
        "src": TensorInfo((rows, 576), "float32"),
        "weights": TensorInfo((1536, 576 * bits // 8), "uint8"),
        "scales": TensorInfo((1536, 18), "float16"),
    }
    return Layer(ops.BlockFullyConnected(bits=bits, quantize_src=True), infos, ARM_TARGETS[:3])


def layers() -> dict[str, Layer]:
    """Those of ResNet-50, MobileNetV2, MiniLM and SmolLM2-135M."""
    found = {}
    for dtype, targets in ("float32", ARM_TARGETS[:1]), ("int8", ARM_TARGETS[:3]):
        for name, (op, *shapes) in {
            "1x1 convolution": (ops.Conv2d(), (1, 28, 28, 128), (512, 1, 1, 128)),
            "3x3 convolution": (ops.Conv2d(2, padding=1), (1, 28, 28, 256), (256, 3, 3, 256)),
            "dense": (ops.FullyConnected(), (128, 384), (1536, 384)),
        }.items():
            found[f"{name}, {dtype}"] = product(op, dtype, *shapes, targets)
        depthwise = ops.Conv2d(padding=1, groups=144), dtype, (1, 56, 56, 144), (144, 3, 3, 1)
        found[f"depthwise, {dtype}"] = product(*depthwise, targets[:1])
    dense = ops.FullyConnected(), "bfloat16", (128, 384), (1536, 384)
    found["dense, bfloat16"] = product(*dense, ["neon", "neon_bf16"])
    for bits, rows in (4, 512), (4, 1), (8, 512):
        found[f"{bits}-bit blocks, {rows} row{'s' * (rows > 1)}"] = blocks(rows, bits)
    heads = dict.fromkeys(("query", "key", "value"), TensorInfo((1, 12, 128, 32), "float32"))
    return found | {"attention, float32": Layer(ops.Attention(), heads, ARM_TARGETS[:1])}


def innermost_loops(assembly: str) -> list[str]:
    """The blocks that end with a branch to their own start."""
    parts = re.split(r"^(?=\.?LBB\w+:)", assembly, flags=re.MULTILINE)
    ends = (re.search(rf"\s{re.escape(part.partition(':')[0])}$", part, re.M) for part in parts)
    return [part[: end.end()] for part, end in zip(parts, ends, strict=True) if end]


def work_of(loop: str) -> tuple[str, int]:
    """The loop's multiplying instruction, and the multiply-adds of one pass."""
    counts = Counter({name: len(re.findall(x.pattern, loop)) for name, x in INSTRUCTIONS.items()})
    name = next(iter(+counts), "fmla")
    return name, counts[name] * INSTRUCTIONS[name].multiply_adds


def hot_loop(layer: Layer, target: str) -> str:
    """The loop with the most multiply-adds, in the code that an export has for the layer."""
    prepared = frozenset(layer.infos.keys() & {"weights", "scales"})
    infos = resolve(layer.op, layer.infos)
    plan = Variant.of(layer.op, infos, prepared, TARGETS[target], threads=1, winograd=False).plan
    texts = (compiler.assembly(step.routine.emit, plan.target) for step in plan.steps)
    loops = [loop for text in texts for loop in innermost_loops(text)]
    # Exponentials and requantization multiply too, and are told apart by their comparisons.
    products = [loop for loop in loops if not re.search(r"fmax|fcmgt|frint", loop)] or loops
    return max(products, key=lambda loop: work_of(loop)[1])


def spills(loop: str) -> int:
    return len(re.findall(r"\sst[rp]\s+[qds]\d+, .*\[sp", loop))


def cycles(loop: str, core: str, program: str) -> float:
    command = [program, "-mtriple=aarch64", f"-mcpu={core}", f"-iterations={ITERATIONS}", "-json"]
    report = subprocess.run(command, input=loop, capture_output=True, text=True, check=True)
    return json.loads(report.stdout)["CodeRegions"][0]["SummaryView"]["TotalCycles"] / ITERATIONS


@cache
def peak(name: str, core: str, program: str) -> float:
    """The multiply-adds a cycle of a loop with nothing but that instruction."""
    _, each, operands = INSTRUCTIONS[name]
    loop = "".join(f"{name.partition('.')[0]} v{n % 24}{operands}\n" for n in range(96))
    return round(96 / cycles(loop, core, program), 1) * each


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.modelled", description=__doc__)
    parser.add_argument("--mca", default="llvm-mca-19", help="llvm-mca, of version 19 or later")
    parser.add_argument("--layers", default="", help="only those whose name has this text")
    parser.add_argument("--show", action="store_true", help="print each loop")
    options = parser.parse_args()
    print("Modelled multiply-adds a cycle / the core's peak with that instruction")
    print(f"{'':47}", *(f"{core:>17}" for core in CORES), " spills")
    for name, layer in layers().items():
        for target in layer.targets if options.layers in name else ():
            loop = hot_loop(layer, target)
            instruction, work = work_of(loop)
            cells = []
            for core, runnable in CORES.values():
                if target not in ARM_TARGETS[:runnable]:
                    cells.append("")
                    continue
                rate = work / cycles(loop, core, options.mca)
                most = peak(instruction, core, options.mca)
                cells.append(f"{rate:.1f} /{most:3.0f} {rate / most:4.0%}")
            label = f"{name:27}{target:11}{instruction:9}"
            print(label, *(f"{x:>17}" for x in cells), f"{spills(loop):7}", flush=True)
            if options.show:
                print(loop)


if __name__ == "__main__":
    main()
