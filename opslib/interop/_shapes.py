"""A model's inputs: what it declares, completed by the caller's shapes and values."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from opslib._core.arguments import non_negative, parse, several
from opslib._core.sizes import or_size
from opslib._core.tensor_info import TensorInfo, kind_of
from opslib._errors import ModelError, listing
from ._ir.values import Value, constant, placeholder
from ._source import Port

Shapes = Mapping[str, Sequence[int] | int] | None


def completed(ports: Sequence[Port], shapes: Shapes, fixed: Mapping[str, Value]) -> list[Port]:
    """Fills in the sizes that are known. One that is given for one input holds for the others."""
    if shapes is not None and not isinstance(shapes, Mapping):
        raise ModelError(f"shapes must map input names to shapes, got {shapes!r}")
    names = [port.name for port in ports]
    labels = [x for port in ports for x in port.shape or () if isinstance(x, str) and x != "?"]
    named: dict[int | str, int] = {}
    given = {name: value.shape for name, value in fixed.items()}
    for key, value in (shapes or {}).items():
        if key in names:
            shape = parse("shapes", repr(key), several(or_size(non_negative)), value)
            if given.setdefault(key, shape) != shape:
                raise ModelError(f"the value of {key!r} has the shape {given[key]}, not {shape}")
        elif key in labels:
            named[key] = parse("shapes", repr(key), or_size(non_negative), value)
        else:
            also = f", and the open sizes {listing([*dict.fromkeys(labels)])}" if labels else ""
            raise ModelError(f"shapes has {key!r}, but the inputs are {listing(names)}{also}")

    def filled(port: Port, sizes: Mapping[int | str, int]) -> Port:
        return port._replace(shape=port.shape and tuple(sizes.get(x, x) for x in port.shape))

    ports, implied = [filled(port, named) for port in ports], dict[int | str, int]()
    for port in ports:
        if port.name in given:
            if not port.allows(shape := given[port.name]):
                raise ModelError(f"input {port.name!r} has the shape {port.shape}, not {shape}")
            pairs = zip(port.shape or (), shape, strict=False)
            implied |= {label: n for label, n in pairs if label in labels}
    return [
        x._replace(shape=given[x.name], is_strict=True) if x.name in given else filled(x, implied)
        for x in ports
    ]


def open_shape(port: Port) -> str:
    return (
        f"input {port.name!r} has the open shape {port.shape}; "
        f"give it one with shapes={{{port.name!r}: ...}}, or --shape on the command line"
    )


def placeholder_for(port: Port) -> Value:
    if port.is_open:
        raise ModelError(open_shape(port))
    shape = [size for size in port.shape or () if not isinstance(size, str)]
    return placeholder(port.name, TensorInfo(shape, port.dtype, port.quantization))


def fixed_inputs(ports: Sequence[Port], values: Mapping[str, Any] | None) -> dict[str, Value]:
    if values is not None and not isinstance(values, Mapping):
        raise ModelError(f"values must map input names to values, got {type(values).__name__}")
    by_name = {port.name: port for port in ports}
    if unknown := [name for name in values or () if name not in by_name]:
        raise ModelError(f"values has {unknown[0]!r}, but the inputs are {listing([*by_name])}")
    return {name: _fixed(by_name[name], value) for name, value in (values or {}).items()}


def _fixed(port: Port, value: Any) -> Value:
    """Copies the value into the input's dtype, which may round a float but change nothing else."""
    subject = f"the value of {port.name!r} must be {port.dtype}"
    try:
        given = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ModelError(f"{subject}, but is not an array: {error}") from None
    # A float for a quantized input could be either a code or a real value.
    kinds = "iu" if port.quantization else "biufc" if kind_of(port.dtype) == "c" else "biuf"
    if kind_of(given.dtype) not in kinds:
        raise ModelError(f"{subject}, got {given.dtype}")
    with np.errstate(all="ignore"):
        array = given.astype(port.dtype)
    holds = np.isinf(array) == np.isinf(given) if kind_of(port.dtype) in "fc" else array == given
    if not holds.all():
        raise ModelError(f"{subject}, which cannot hold {given[~holds].flat[0]}")
    # A lone number also serves for an input of one element, as many flags are declared.
    if not array.ndim and port.shape and set(port.shape) == {1}:
        array = array.reshape((1,) * len(port.shape))
    return constant(array, quantization=port.quantization)
