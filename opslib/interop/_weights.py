"""Preparing a model's constants, so that equal ones take their memory only once."""

import hashlib
from dataclasses import replace
from itertools import accumulate, groupby
from typing import Any
from weakref import WeakValueDictionary

from opslib._core.arrays import bytes_of
from opslib._core.kernel import Kernel
from opslib._core.pack import Prepared, TensorPack, read_entry
from ._ir.network import Network
from ._mapping import release_pages
from ._source import reading

_BATCH_BYTES = 2**22


class SharedBuffers(WeakValueDictionary[str, Any]):
    """The prepared buffers that a binding of a model still uses, by the tags of their origins."""

    def __reduce__(self) -> tuple[Any, ...]:
        return SharedBuffers, ()


def prepared_for(kernel: Kernel, network: Network, shared: SharedBuffers, place: str) -> TensorPack:
    prepared: dict[str, Any] = {}
    for slots in _batches(network):
        release_pages()
        with reading(place):
            constants = {slot: network.constants[slot] for slot in slots}
        # Each binding converts the model anew, so only its bytes tell that a weight is the same.
        digests = {
            slot: hashlib.sha256(bytes_of(x).data).hexdigest() for slot, x in constants.items()
        }
        made = kernel._snapshot(kernel._signature.constants(constants))
        buffers: Any = tuple(
            read_entry(place, tag, shared.setdefault(tag, view.array))
            for tag, view in zip(kernel._origins(digests), made.buffers, strict=True)
        )
        # The model can give its constants again, so the snapshot need not keep a copy of them.
        snapshot = replace(made, buffers=buffers, originals=network.constants)
        prepared |= {slot: Prepared(slot, kernel.infos[slot], snapshot) for slot in slots}
    release_pages()
    return TensorPack(prepared)


def _batches(network: Network) -> list[list[str]]:
    """Groups the constants' slots, so that preparing them copies only a few weights at a time."""
    slots = list(network.constants)
    ends = accumulate(network.infos[slot].nbytes for slot in slots)
    numbers = {slot: end // _BATCH_BYTES for slot, end in zip(slots, ends, strict=True)}
    batches = (list(batch) for _, batch in groupby(slots, key=numbers.get))
    # The largest go first, so that later results fill the memory that their copies leave behind.
    return sorted(batches, key=lambda batch: -max(network.infos[slot].nbytes for slot in batch))
