"""Tile choices that were measured on a device, in a file of the cache folder."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from opslib._core.files import cache_folder, write_whole

VERSION = 1

# Maps a product's signature to its fastest cut (tile and split of the depth), in JSON form.
Choices = Mapping[str, Any]


def file_for(device: str) -> Path:
    return cache_folder() / "tuning" / f"{hashlib.sha256(device.encode()).hexdigest()[:16]}.json"


def as_stored(cut: object) -> Any:
    return json.loads(json.dumps(cut))


def read(device: str) -> dict[str, Any]:
    """The stored choices. A missing, damaged or newer file gives none, so the defaults apply."""
    try:
        stored = json.loads(file_for(device).read_bytes())
        return dict(stored["choices"]) if stored["version"] == VERSION else {}
    except (OSError, ValueError, LookupError, TypeError):
        return {}


def add(device: str, choices: Choices) -> Path:
    content = {"version": VERSION, "device": device, "choices": {**read(device), **choices}}
    write_whole(file_for(device), json.dumps(content).encode())
    return file_for(device)
