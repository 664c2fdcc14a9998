"""The raw constants of a prepared pack, which a pickle or another layout needs.

Most are not stored at all: they are unpacked again from the prepared buffers when asked for.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import partial

from opslib._core.arrays import Array, aligned_copy
from opslib._core.pack import TensorView
from opslib._lowering.ir.tensors import Buffer
from .._plan import CpuPlan

_Maker = Callable[[], Array]


class Originals(Mapping[str, Array]):
    def __init__(
        self, plan: CpuPlan, kept: Mapping[Buffer, TensorView], constants: Mapping[str, TensorView]
    ) -> None:
        found: dict[str | None, _Maker] = {}
        for buffer, view in kept.items():
            make: _Maker = view.array.view
            while buffer in plan.unpackings:
                buffer, unpack = plan.unpackings[buffer]
                make = partial(_unpacked, unpack, make)
            found.setdefault(buffer.slot, make)
        self._makers = {
            slot: partial(_typed, found[slot], view._replace(array=None, torch_tensor=None))
            if slot in found and view.contiguous
            else aligned_copy(view.array).view
            for slot, view in constants.items()
        }

    def __getitem__(self, slot: str) -> Array:
        return self._makers[slot]()

    def __iter__(self) -> Iterator[str]:
        return iter(self._makers)

    def __len__(self) -> int:
        return len(self._makers)


def _unpacked(unpack: Callable[[Array], Array], packed: _Maker) -> Array:
    return unpack(packed()).ravel().view("uint8")


def _typed(data: _Maker, like: TensorView) -> Array:
    return data().view(like.dtype).reshape(like.shape)
