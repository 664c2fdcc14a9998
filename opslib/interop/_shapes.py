"""The shapes of a model's inputs: those it declares, completed by the caller's."""

from collections.abc import Mapping, Sequence

from opslib._core.arguments import non_negative, parse, several
from opslib._core.tensor_info import TensorInfo
from opslib._errors import ModelError, listing
from ._source import Port

Shapes = Mapping[str, Sequence[int]] | None


def input_infos(ports: Sequence[Port], shapes: Shapes) -> list[TensorInfo]:
    """Returns the inputs' infos. A symbolic size given for one input holds for the others too."""
    if shapes is not None and not isinstance(shapes, Mapping):
        raise ModelError(f"shapes must map input names to shapes, got {shapes!r}")
    names = [port.name for port in ports]
    if unknown := [name for name in shapes or () if name not in names]:
        raise ModelError(f"shapes has {listing(unknown)}, but the inputs are {listing(names)}")
    given = {
        k: parse("shapes", repr(k), several(non_negative), v) for k, v in (shapes or {}).items()
    }

    sizes: dict[int | str, int] = {}
    for port in ports:
        if port.name in given and port.shape is not None:
            shape = given[port.name]
            pairs = list(zip(port.shape, shape, strict=False))
            differs = any(isinstance(declared, int) and declared != n for declared, n in pairs)
            if len(shape) != len(port.shape) or (differs and port.is_strict):
                raise ModelError(f"input {port.name!r} has the shape {port.shape}, not {shape}")
            sizes |= {name: n for name, n in pairs if isinstance(name, str) and name != "?"}

    def shape_of(port: Port) -> Sequence[int]:
        if port.name in given:
            return given[port.name]
        shape = [sizes.get(size, size) for size in port.shape or ()]
        if port.shape is None or any(isinstance(size, str) for size in shape):
            raise ModelError(
                f"input {port.name!r} has the open shape {port.shape}; "
                f"give it one with shapes={{{port.name!r}: ...}}, or --shape on the command line"
            )
        return [int(size) for size in shape]

    return [TensorInfo(shape_of(port), port.dtype, port.quantization) for port in ports]
