"""Made-up machines, on which small tensors take the paths that are meant for large ones."""

from dataclasses import replace

from opslib import cpu
from opslib.cpu._machine import Machine

# Even the smallest step is shared among threads.
EAGER = Machine(handover_cycles=1e-3, chunk_cycles=1e-3)
TINY = replace(EAGER, l1_bytes=512, l1_ways=2, l2_bytes=64, l3_bytes=128, least_k_block=4)
# Tensors come from L3, and are prefetched but not streamed.
SLOW_L3 = replace(TINY, l3_bytes=2**40)


def backend_on(machine, **options):
    backend = cpu.Backend(**options)
    backend._machine = machine
    return backend


def winograd_only(side):
    return replace(EAGER, winograd_sides=(side,))
