"""What the machine can do at best: multiply-adds from registers, and a plain copy."""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from timeit import repeat

import numpy as np

from opslib import TensorInfo, TensorPack, cpu, ops
from opslib.cpu._codegen import Ptr, Strip, Var, Vec, compiler, loop, multiply_add, system
from opslib.cpu._codegen.target import host_target

_CHAINS = 12
_PASSES = 5_000_000


def _emit_multiply_adds() -> None:
    with system.function("spin", 1) as (address,):
        memory = Ptr.at(address, np.dtype("float32"))
        factor = Vec.full(memory[_CHAINS])
        chains = [Var(Vec.full(memory[n])) for n in range(_CHAINS)]
        with loop(_PASSES):
            for chain in chains:
                chain.value = multiply_add(chain.value, factor, factor)
        for n, chain in enumerate(chains):
            memory.store(Strip.whole(n * factor.lanes, factor.lanes), chain.value)


@cache
def flops_per_second(threads: int, target_name: str | None) -> float:
    target = host_target(target_name)
    code = compiler.load(f"multiply-add ceiling {_CHAINS} {_PASSES}", _emit_multiply_adds, target)
    spin = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(code.address("spin"))
    memory = np.zeros((threads, _CHAINS * target.lanes), np.float32)
    addresses = [row.ctypes.data for row in memory]
    with ThreadPoolExecutor(threads) as pool:
        seconds = min(repeat(lambda: list(pool.map(spin, addresses)), number=1, repeat=9))
    return 2 * threads * _PASSES * _CHAINS * target.lanes / seconds


@cache
def bytes_per_second(threads: int, target_name: str | None, nbytes: int) -> float:
    """Bytes read and written by a copy that touches ``nbytes``, and so meets the same caches."""
    src = np.ones(nbytes // 2, np.uint8)
    backend = cpu.Backend(threads=threads, target=target_name)
    copy = backend.configure(ops.Reshape(src.shape), src=TensorInfo.of(src))
    pack = TensorPack(src=src, dst=copy(src=src))
    return 2 * src.nbytes / min(repeat(lambda: copy.run_op(pack), number=1, repeat=20))
