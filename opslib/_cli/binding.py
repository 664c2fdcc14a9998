"""What the commands on models share: reading input files, and compiling with a progress bar."""

import argparse
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

import opslib
from opslib._core.arrays import Array
from opslib._core.progress import watcher
from opslib._core.tensor_info import kind_of
from opslib._errors import ConfigError, PackError, listing
from opslib.interop import BoundModel, Model
from opslib.interop._shapes import Shapes
from opslib.interop._source import Port


def backend_for(options: argparse.Namespace) -> Any:
    if options.backend == "cpu":
        return opslib.cpu.Backend(threads=options.threads)
    if options.threads is not None:
        raise ConfigError("--threads is for --backend cpu")
    return opslib.cl.Backend()


def bind(model: Model, backend: Any, shapes: Shapes) -> BoundModel:
    """Binds the model, with a progress bar if this is a terminal and compiling takes a while."""
    watcher.set(partial(tqdm, desc="Compiling", unit="step", delay=0.5, leave=False, disable=None))
    return model.bind(backend, shapes)


def given_shapes(model: Model, texts: Sequence[str]) -> dict[str, list[int]]:
    return dict(_shape(text, model.inputs) for text in texts)


def _shape(text: str, names: Sequence[str]) -> tuple[str, list[int]]:
    name, _, sizes = text.rpartition("=")
    if not re.fullmatch(r"[\[(]?[\d\sxX,]*[\])]?", sizes) or (not name and len(names) != 1):
        raise ConfigError(f"--shape takes NAME=SIZES, such as input=1x3x224x224, got {text!r}")
    return name or names[0], [int(size) for size in re.findall(r"\d+", sizes)]


def read_inputs(model: Model, files: Sequence[Path]) -> dict[str, Array]:
    if len(files) != len(model.inputs):
        wanted = f"a file for each of its inputs, {listing(model.inputs)}"
        raise PackError(f"the model needs {wanted}; got {len(files)}")
    pairs = zip(model._source.inputs, files, strict=True)
    return {port.name: _fitted(_read(file), port, file) for port, file in pairs}


def _read(file: Path) -> Array:
    with file.open("rb") as stream:
        try:
            return np.lib.format.read_array(stream)
        except ValueError as error:
            raise PackError(f"{file}: not an array as numpy.save writes it ({error})") from None


def _fitted(array: Array, port: Port, file: Path) -> Array:
    """Converts an array to the input's dtype if that is safe, and adds a missing batch axis."""
    declared = port.shape or ()
    if array.ndim == len(declared) - 1 and (declared[0] == 1 or isinstance(declared[0], str)):
        array = array[np.newaxis]
    codes = f" codes of {port.quantization}" if port.quantization else ""
    refusal = f"{file}: input {port.name!r} takes {port.dtype}{codes}, got {array.dtype}"
    if kind_of(array.dtype) not in ("biufc" if kind_of(port.dtype) == "c" else "biuf"):
        raise PackError(refusal)
    # Floats could be real values or codes, and codes of the other sign have another zero point.
    has_other_sign = array.itemsize == port.dtype.itemsize and array.dtype.kind != port.dtype.kind
    if port.quantization and (kind_of(array.dtype) in "bf" or has_other_sign):
        raise PackError(refusal)
    with np.errstate(all="ignore"):
        converted = array.astype(port.dtype, order="C")
        changed = _changed(array.real, converted.real)
        if array.dtype.kind == "c":
            changed |= _changed(array.imag, converted.imag)
    if changed.any():
        before, after = array[changed][0], converted[changed][0]
        raise PackError(f"{refusal}, and its {before} would become {after}")
    return converted


def _changed(before: Array, after: Array) -> Array:
    """Marks the elements that a cast changed. Floats may round, but not to zero or infinity."""
    if kind_of(before.dtype) == kind_of(after.dtype) == "f":
        return np.asarray((np.isinf(before) != np.isinf(after)) | ((before == 0) != (after == 0)))
    # NumPy compares an int64 with a float as float64, which rounds. Python's numbers do not.
    is_wide = any(x.dtype.kind in "iu" and x.itemsize == 8 for x in (before, after))
    return np.asarray((before.astype(object) if is_wide else before) != after)
