"""``opslib run``."""

import argparse
import io
import zipfile
from pathlib import Path

import numpy as np

from opslib._core.arrays import Array
from opslib._errors import ConfigError
from opslib.interop import load
from .binding import backend_for, bind, read_inputs

_BEST_SHOWN = 5


def run(options: argparse.Namespace) -> None:
    model, backend = load(options.model), backend_for(options)
    inputs = read_inputs(model, options.inputs)
    is_single = options.output is not None and options.output.suffix.lower() == ".npy"
    if is_single and len(model.outputs) > 1:
        raise ConfigError(f"the model has {len(model.outputs)} outputs; save them as .npz")
    bound = bind(model, backend, {name: array.shape for name, array in inputs.items()})
    outputs = dict(zip(bound.outputs, bound(*inputs.values()), strict=True))
    for name, array in outputs.items():
        print(f"{name}: {array.dtype}{list(array.shape)}{_summary(array)}")
    if options.output is not None:
        _save(options.output, outputs, is_single)


def _summary(array: Array) -> str:
    if array.size <= _BEST_SHOWN:
        return f" = {np.array2string(array.ravel(), precision=6, separator=', ')}"
    text = f", from {array.min():.6g} to {array.max():.6g}"
    if (scores := array.squeeze()).ndim > 1:
        return text
    best = np.argsort(-scores.astype(np.float64), kind="stable")[:_BEST_SHOWN]
    return f"{text}; largest at {', '.join(f'{n} ({scores[n]:.6g})' for n in best)}"


def _save(file: Path, outputs: dict[str, Array], is_single: bool) -> None:
    def stored(array: Array) -> bytes:
        np.save(stream := io.BytesIO(), array)
        return stream.getvalue()

    if is_single:
        file.write_bytes(stored(*outputs.values()))
        return
    # numpy.savez takes names as keywords, so an output called "file" would break it.
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in outputs.items():
            archive.writestr(f"{name}.npy", stored(array))
