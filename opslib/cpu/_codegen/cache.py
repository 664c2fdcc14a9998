"""The code cache on disk. It is disposable: any fault in it only costs a compilation."""

import hashlib
import os
import stat
from contextlib import suppress
from importlib import resources
from pathlib import Path

import llvmlite
from llvmlite import binding

from opslib._core.files import cache_folder, files_in, write_whole

MAX_BYTES = 256 * 2**20
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def folder() -> Path:
    return cache_folder() / "cpu"


def _generator_digest() -> bytes:
    """Covers every file of the package, in a folder or in an archive, and LLVM's version."""
    files = {}
    with suppress(OSError):
        files = dict(files_in(resources.files(__name__.partition(".")[0])))
    if files.keys().isdisjoint(("/__init__.py", "/__init__.pyc")):
        # A frozen program may hide its modules. It then shares code with no other process.
        return os.urandom(_CHECKSUM_BYTES)
    digest = hashlib.sha256(f"{llvmlite.__version__} {binding.llvm_version_info}".encode())
    for name, content in files.items():
        digest.update(f"{name!a} {len(content)} ".encode() + content)
    return digest.digest()


# Taken now, so that it describes the code that is running even if the files change later.
_GENERATOR = _generator_digest()


def key_for(description: str) -> str:
    return hashlib.sha256(_GENERATOR + description.encode()).hexdigest()


def _checksum(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


def read(key: str) -> bytes | None:
    try:
        with (folder() / key).open("rb") as file:
            status = os.fstat(file.fileno())
            # An entry will be executed, so nobody else may have had a hand in it.
            if status.st_uid != os.geteuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
                return None
            entry = file.read()
    except OSError:
        return None
    checksum, code = entry[:_CHECKSUM_BYTES], entry[_CHECKSUM_BYTES:]
    return code if checksum == _checksum(key, code) else None


def write(key: str, code: bytes) -> None:
    with suppress(OSError):
        write_whole(folder() / key, _checksum(key, code) + code)
        # Keys are random, so this lists the folder on one write in 256.
        if key.startswith("00"):
            trim()


def trim() -> None:
    """Removes the oldest entries beyond `MAX_BYTES`."""
    entries = [(path.stat(), path) for path in folder().glob("[0-9a-f]" * 64)]
    total = 0
    for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
        total += status.st_size
        if total > MAX_BYTES:
            path.unlink(missing_ok=True)
