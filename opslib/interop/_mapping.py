"""Large weights stay on disk, and are mapped, so that only their prepared form takes memory.

What is mapped is a private copy without a name. Mapping the user's own file would turn a later
save over it into changed weights, or into a crash.
"""

import mmap
import tempfile
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from weakref import ref

import numpy as np

from opslib._core.arrays import Array

LARGE_BYTES = 2**24
_CHUNK_BYTES = 2**20

_mappings: set["ref[mmap.mmap]"] = set()


def mapped(chunks: Callable[[], Iterable[bytes]]) -> Array:
    """The bytes that ``chunks`` gives. Where no temporary file can hold them, memory does."""
    try:
        with tempfile.TemporaryFile() as copy:
            copy.writelines(chunks())
            copy.flush()
            memory = mmap.mmap(copy.fileno(), 0, access=mmap.ACCESS_READ)
    except (OSError, ValueError):
        return np.frombuffer(b"".join(chunks()), np.uint8)
    _mappings.add(ref(memory, _mappings.discard))
    return np.frombuffer(memory, np.uint8)


def contents(file: Path) -> bytes | Array:
    def chunks() -> Iterator[bytes]:
        with file.open("rb") as stream:
            yield from iter(partial(stream.read, _CHUNK_BYTES), b"")

    return mapped(chunks) if file.stat().st_size >= LARGE_BYTES else file.read_bytes()


def release_pages() -> None:
    """Hands back the pages that have been read. They are read again if they are needed."""
    for reference in _mappings.copy():
        if (memory := reference()) is not None:
            memory.madvise(mmap.MADV_DONTNEED)
