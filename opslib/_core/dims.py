"""The Dims of a kernel: that its packs can tell their values, and how those are read."""

from collections.abc import Callable, Mapping
from dataclasses import fields, replace
from typing import Any

from opslib._errors import ConfigError
from .operator import Infos, Operator, Request, Resolved, name_of, resolve
from .sizes import Dim, Size, dims_in, evaluated, largest, smallest
from .tensor_info import TensorInfo

# The value of each Dim. `evaluated` adds those of expressions.
Sizes = dict[Any, int]


def dims_of(infos: Mapping[str, Request]) -> list[Dim]:
    return dims_in(*((x.shape, x.strides) for x in infos.values() if isinstance(x, TensorInfo)))


def _readable(infos: Mapping[str, Request]) -> set[Dim]:
    shapes = (x.shape for x in infos.values() if isinstance(x, TensorInfo))
    return {size for shape in shapes for size in shape if isinstance(size, Dim)}


def sizes_in(value: object) -> list[Size]:
    """Those among an operator's parameters, or a graph's."""
    if isinstance(value, tuple):
        return [size for item in value for size in sizes_in(item)]
    if hasattr(type(value), "__dataclass_fields__"):
        return sizes_in(tuple(getattr(value, field.name) for field in fields(value)))  # type: ignore[arg-type]
    return [value] if isinstance(value, Size) else []


def with_sizes(value: Any, change: Callable[[Size], object]) -> Any:
    """A copy of nested tuples and dataclasses, operators included, with each Size replaced."""
    if isinstance(value, Size):
        return change(value)
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)([with_sizes(item, change) for item in value])
    if not sizes_in(value):
        return value
    args, keywords = getattr(value, "_constructor_arguments", lambda: ((), vars(value)))()
    keywords = {name: with_sizes(x, change) for name, x in keywords.items()}
    return type(value)(*with_sizes(args, change), **keywords)


def resolve_kernel(op: Operator, given: Mapping[str, Request]) -> Resolved:
    """As `resolve`, for a kernel's own slots, from whose shapes a run must read every Dim."""
    infos = resolve(op, given)
    dims = dims_in(dims_of(infos), sizes_in(op))
    if not dims:
        return infos
    by_name: dict[str, Dim] = {}
    for dim in dims:
        if (other := by_name.setdefault(dim.name, dim)) != dim:
            ranges = " and ".join(f"from {x.min} to {x.max}" for x in (other, dim))
            raise ConfigError(f"{name_of(op)}: two Dims are named {dim.name!r}, {ranges}")
    if unread := set(dims) - _readable(infos):
        renamed = {slot: _with_own_dims(info, unread) for slot, info in given.items()}
        if renamed != given:
            return resolve_kernel(op, renamed)
        name = next(dim.name for dim in dims if dim in unread)
        raise ConfigError(f"{name_of(op)}: the Dim {name!r} must be the size of some slot's axis")
    return infos


def _with_own_dims(info: Request, unread: set[Dim]) -> Request:
    """Makes a Dim of each expression that a pack cannot tell, as another kernel's outputs have."""

    def own(size: Size) -> int:
        if unread.isdisjoint(dims_in(size)):
            return size
        return Dim(repr(size), min=max(smallest(size), 0), max=largest(size))

    if not isinstance(info, TensorInfo):
        return info
    return replace(info, shape=with_sizes(info.shape, own))


def shape_at(info: TensorInfo, sizes: Sizes) -> tuple[int, ...]:
    return tuple(evaluated(size, sizes) for size in info.shape)


def axes_of_dims(infos: Infos) -> list[tuple[str, int, Dim]]:
    """Each slot and axis whose size is a Dim."""
    axes = ((slot, n, size) for slot, info in infos.items() for n, size in enumerate(info.shape))
    return [(slot, n, size) for slot, n, size in axes if isinstance(size, Dim)]
