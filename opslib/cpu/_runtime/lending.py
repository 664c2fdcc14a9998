"""Kernels that share their steps with the threads of a host's executor.

Those threads join a run as a whole, as the scheduler's workers, since a handover through Python
would cost more than most steps do. The caller never waits for one to arrive, so a busy executor
cannot block a run, even one that was started on its own last thread.
"""

import threading
from array import array
from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from typing import Any

from opslib._core.arrays import Array, address_of
from opslib._core.operator import Infos, Operator
from opslib._core.pack import Snapshot, TensorView
from opslib._core.sizes import largest
from opslib._core.tensor_info import set_fields
from opslib._core.window import Window
from .._plan import CpuPlan
from .kernel import CpuKernel
from .loader import runtime
from .program import Words, address_in
from .scheduler import pool_for_guests


class LentThreads:
    def __init__(self, executor: Executor) -> None:
        self.executor, self.pool = executor, pool_for_guests()

    @contextmanager
    def attending(self, threads: int) -> Iterator[None]:
        wanted: Words = array("q", [1])
        caller, guests = threading.get_ident(), []
        try:
            for seat in range(1, threads):
                guests.append(self.executor.submit(_serve, self.pool, seat, wanted, caller))
            yield
        finally:
            wanted[0] = 0
            for guest in guests:
                guest.cancel()


def _serve(pool: Array, seat: int, wanted: Words, caller: int) -> None:
    # An executor may run a task at once, on the thread that submits it.
    if threading.get_ident() != caller:
        runtime().serve(address_of(pool), seat, address_in(wanted))


class LentKernel(CpuKernel):
    __slots__ = ("_lent", "_most_threads")

    _lent: LentThreads
    _most_threads: int

    def __init__(
        self, op: Operator, infos: Infos, plan: CpuPlan, backend: object, lent: LentThreads
    ) -> None:
        super().__init__(op, infos, plan, backend, address_of(lent.pool))
        most = max((largest(step.threads) for step in plan.steps), default=1)
        set_fields(self, _lent=lent, _most_threads=most)

    def run_op(self, *packs: Any, window: Window | None = None) -> None:
        with self._lent.attending(self._most_threads if window is None else 1):
            super().run_op(*packs, window=window)

    def _snapshot(self, constants: dict[str, TensorView]) -> Snapshot:
        with self._lent.attending(self._most_threads):
            return super()._snapshot(constants)
