"""From a file to the reader of its format."""

import os
from pathlib import Path

from opslib._core.arguments import file_path, parse, refusal
from opslib._errors import ModelError
from ._mapping import contents
from ._model import Model
from ._own_operators import OwnOperators, own_operators
from ._source import Source, reading

# ONNX has no signature, but a file starts with the tag of one of a model's first eight fields.
_FIRST_ONNX_FIELDS = [bytes([tag]) for tag in b"\x08\x12\x1a\x22\x28\x32\x3a\x42"]


def load(
    path: str | os.PathLike[str] | bytes | bytearray | memoryview,
    *,
    operators: OwnOperators | None = None,
    signature: str | None = None,
) -> Model:
    """Reads a TFLite or ONNX model from a file or its bytes. The contents tell which it is.

    ``operators`` maps the names of the file's own operators to what stands for them: an operator,
    or a class or a function that makes one from a node's attributes.
    ``signature`` picks one of a TFLite file's, and gives the inputs and outputs its names.
    """
    if not isinstance(signature, str | None):
        raise refusal("load", "signature", "a name", signature)
    own = parse("load", "operators", own_operators, operators)
    if isinstance(path, bytes | bytearray | memoryview):
        with reading(place := "from bytes"):
            return Model(_source(bytes(path), signature, own), place)
    file = parse("load", "path", file_path, path)
    with reading(str(file)):
        try:
            return Model(_source(file, signature, own), str(file))
        except OSError as error:
            raise ModelError(error.strerror or str(error)) from error


def _source(file: Path | bytes, signature: str | None, own: OwnOperators) -> Source:
    if isinstance(file, bytes):
        start = file[:64]
    else:
        with file.open("rb") as stream:
            start = stream.read(64)
    try:
        if start[4:8] == b"TFL3":
            from ._tflite.reader import TfliteSource

            return TfliteSource(file if isinstance(file, bytes) else contents(file), signature, own)
        if start[:1] in _FIRST_ONNX_FIELDS:
            from .onnx._reader import OnnxSource

            if signature is not None:
                raise ModelError(f"an ONNX model has no signatures, got {signature!r}")
            return OnnxSource.read(file, own)
    except ModuleNotFoundError as error:
        if (error.name or "").startswith("opslib."):
            raise
        extra = "tflite" if start[4:8] == b"TFL3" else "onnx"
        raise ModelError(f"{error}; install opslib with its extra, opslib[{extra}]") from None
    if start.startswith(b"version https://git-lfs"):
        raise ModelError("this is a Git LFS pointer, not a model; fetch it with git lfs pull")
    raise ModelError(f"not a TFLite or ONNX model{'' if start else ': the file is empty'}")
