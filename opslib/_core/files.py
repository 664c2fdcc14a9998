"""The package's own files, and the folder in which compiled code and tuning results are kept."""

import os
import tempfile
from collections.abc import Iterator
from importlib.resources.abc import Traversable
from pathlib import Path

from platformdirs import user_cache_path

from .arguments import file_path


def cache_folder() -> Path:
    if root := os.environ.get("OPSLIB_CACHE_DIR"):
        return file_path(root)
    try:
        return user_cache_path("opslib").expanduser()
    except RuntimeError:
        raise FileNotFoundError("this user has no home folder; set OPSLIB_CACHE_DIR") from None


def write_whole(file: Path, content: bytes) -> None:
    """Writes a temporary file and renames it, so that no process reads half of it."""
    file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=file.parent) as staging:
        draft = Path(staging, file.name)
        draft.write_bytes(content)
        draft.chmod(0o600)
        draft.replace(file)


def files_in(folder: Traversable, path: str = "") -> Iterator[tuple[str, bytes]]:
    """The path and the content of each file below a folder, which may be in an archive."""
    for entry in sorted(folder.iterdir(), key=lambda entry: entry.name):
        if entry.is_file():
            yield f"{path}/{entry.name}", entry.read_bytes()
        elif entry.is_dir() and entry.name != "__pycache__":
            yield from files_in(entry, f"{path}/{entry.name}")
