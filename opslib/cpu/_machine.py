"""What the planners know of a CPU besides its instructions: caches, speeds and prefetchers.

All of it only steers choices between equally right ways. A run uses the host's machine. An export
uses its target's typical one, so that it is the same wherever it is built.
"""

import math
from dataclasses import dataclass, replace
from functools import cache
from typing import Literal

from opslib._core.arrays import CACHE_LINE, PAGE
from opslib._core.sizes import indicator, largest, varies
from ._codegen.operating_system import cache_sizes
from ._codegen.target import Target, host_features

KIB, MIB = 2**10, 2**20

Level = Literal["l2", "l3", "memory"]


@dataclass(frozen=True)
class Machine:
    l1_bytes: int = 32 * KIB
    l1_ways: int = 8
    l2_bytes: int = 512 * KIB
    # How much of the shared cache one step can count on.
    l3_bytes: int = 16 * MIB
    # Whether the hardware prefetchers hide the latency of L3, as on AMD's cores. A Xeon's L3 is so
    # slow that it must be fetched from in software, like memory.
    has_fast_l3: bool = False

    # The bytes that one core moves in a cycle.
    l2_bandwidth: float = 32
    l3_bandwidth: float = 8
    memory_bandwidth: float = 4
    copy_bandwidth: float = 12

    # What a step pays, in cycles, for each thread that it is handed to.
    handover_cycles: float = 1_000
    # Threads that finish early take chunks from the others, so a step is cut into chunks of this
    # many cycles, finer than its threads.
    chunk_cycles: float = 3_000

    # With fewer steps than this in a k-block, spilling a tile's sums costs more than L1 saves.
    least_k_block: int = 128
    # The sides of the Winograd patches that compete for a convolution. None is the plain GEMM.
    winograd_sides: tuple[int | None, ...] = (None, 2, 4)

    def level_of(self, nbytes: int) -> Level:
        """Where a step finds tensors that are this large together."""
        nbytes = largest(nbytes)
        return "l2" if nbytes <= self.l2_bytes else "l3" if nbytes < self.l3_bytes else "memory"

    def l1_lines(self, stride_bytes: int) -> int:
        """How many lines that are so far apart L1 can hold. Powers of two share a few sets."""
        period = 1 if varies(stride_bytes) else math.gcd(stride_bytes, PAGE)
        return PAGE // max(period, CACHE_LINE) * self.l1_ways

    def prefetches_input(self, nbytes: int) -> bool:
        return self.level_of(nbytes) in (("memory",) if self.has_fast_l3 else ("l3", "memory"))

    def prefetches_output(self, nbytes: int) -> bool:
        """A Xeon's stores wait for their lines, one after another. AMD's only lose by it."""
        return self.level_of(nbytes) != "l2" and not self.has_fast_l3

    def streaming(self, nbytes: int) -> int:
        """1 if the output would leave the caches before it is read, and so may bypass them."""
        return indicator(nbytes + 1 - max(self.l3_bytes, self.l2_bytes + 1))


def typical_machine(target: Target) -> Machine:
    if target.has_matrix_tiles:
        return Machine(l1_bytes=48 * KIB, l2_bytes=2 * MIB)
    return Machine(l2_bytes=MIB) if target.has_masks else Machine()


@cache
def host_machine(target: Target) -> Machine:
    machine, sizes = typical_machine(target), cache_sizes()
    # Only AMD's cores have SSE4a.
    if host_features().get("sse4a"):
        machine = replace(machine, l3_bytes=28 * MIB, has_fast_l3=True)
    # A cache far larger than is typical is shared among cores, or made up by a hypervisor.
    return replace(
        machine,
        l1_bytes=min(sizes.get(1) or machine.l1_bytes, 2 * machine.l1_bytes),
        l2_bytes=min(sizes.get(2) or machine.l2_bytes, 2 * machine.l2_bytes),
    )
