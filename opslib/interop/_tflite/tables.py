"""Flatbuffer tables that check every offset, and refuse the fields that nobody has read.

A field that is skipped would silently change what a model means. So a table notes each field that
is asked for, and `require_all_read` refuses any other that is not at its default.
"""

import struct
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
from flatbuffers import flexbuffers

from opslib._core.arrays import Array
from opslib._errors import ModelError, listing
from .schema import TABLES, Field

T = TypeVar("T")


def damaged(reason: str) -> ModelError:
    return ModelError(f"the model is truncated or damaged: {reason}")


def span(file: bytes | Array, start: int, size: int) -> memoryview:
    if not 0 <= start <= len(file) - size:
        raise damaged(f"it refers to {size} bytes at {start}, but has {len(file)} in all")
    return (memoryview(file) if isinstance(file, bytes) else file.data)[start : start + size]


def _scalar(file: bytes | Array, position: int, letter: str) -> Any:
    return struct.unpack(f"<{letter}", span(file, position, struct.calcsize(f"<{letter}")))[0]


def _target(file: bytes | Array, position: int) -> int:
    return int(position + _scalar(file, position, "I"))


class Table:
    """``table[name]`` is a number, a string, an array, a list of tables, or a table or None."""

    def __init__(self, kind: str, file: bytes | Array = b"", pointer: int | None = None) -> None:
        """``pointer`` is where the table's offset is stored. Without it, every field is absent."""
        self.kind, self._file, self._pointer = kind, file, pointer
        self._fields = TABLES.get(kind, {})
        self._read: dict[str, Any] = {}
        # Where the field of each slot lies in the file, if it is present.
        self._positions: dict[int, int] = {}
        if pointer is not None:
            start = _target(file, pointer)
            vtable = start - _scalar(file, start, "i")
            if (size := _scalar(file, vtable, "H")) < 4 or size % 2:
                raise damaged(f"the vtable of a {kind} is {size} bytes long")
            offsets = struct.iter_unpack("<H", span(file, vtable + 4, size - 4))
            self._positions = {slot: start + x for slot, (x,) in enumerate(offsets) if x}

    def __getitem__(self, name: str) -> Any:
        if name not in self._read:
            self._read[name] = self._value(self._fields[name])
        return self._read[name]

    def union(self, name: str, kind: str) -> "Table":
        """Returns a union's member as a table of this kind, for the caller to check."""
        self._read[name] = None
        return Table(kind, self._file, self._positions.get(self._fields[name].slot))

    @property
    def is_empty(self) -> bool:
        return not self._positions

    def unread(self) -> "Table":
        """Returns a copy of the table with no field marked as read."""
        return Table(self.kind, self._file, self._pointer)

    def require_all_read(self) -> None:
        """Refuses unread fields that are not at their defaults, here and in nested tables."""
        names = list(self._fields)
        for slot in self._positions:
            if slot >= len(names):
                raise ModelError(
                    f"field {slot} of {self.kind}, of a newer schema, is not supported"
                )
            name, field = names[slot], self._fields[names[slot]]
            if name not in self._read and field.type != "-" and not self._is_default(field):
                value = f" = {self._value(field)}" if len(field.type) == 1 else ""
                raise ModelError(f"{self.kind}.{name}{value} is not supported")
        for child in self._read.values():
            for table in child if isinstance(child, list) else [child]:
                # A list's element that was never read is unused, like a spare buffer, so skip it.
                if isinstance(table, Table) and (table._read or table is child):
                    table.require_all_read()

    def _is_default(self, field: Field) -> bool:
        value = self._value(field)
        if len(field.type) == 1:
            return bool(value == field.default)
        return not isinstance(value, Table) and not len(value)

    def _value(self, field: Field) -> Any:
        file, position, kind = self._file, self._positions.get(field.slot), field.type
        if len(kind) == 1:
            default = bool(field.default) if kind == "?" else field.default
            return default if position is None else _scalar(file, position, kind)
        if kind != "text" and not kind.startswith("["):
            return None if position is None else Table(kind, file, position)
        start = 0 if position is None else _target(file, position) + 4
        count = 0 if position is None else _scalar(file, start - 4, "I")
        if kind == "text":
            return str(span(file, start, count), errors="replace")
        if len(element := kind[1:-1]) == 1:
            dtype = np.dtype(f"<{element}")
            return np.frombuffer(span(file, start, count * dtype.itemsize), dtype)
        pointers = range(start, start + len(span(file, start, 4 * count)), 4)
        return [Table(element, file, pointer) for pointer in pointers]


class CustomOptions:
    """A custom operator's flexbuffer map of numbers. Like a `Table`, it refuses unread keys."""

    def __init__(self, data: bytes) -> None:
        self._data, self._read = data, set[str]()
        try:
            entries = flexbuffers.GetRoot(data).AsMap
            pairs = zip(entries.Keys, entries.Values, strict=True)
            self._values = {k.AsKey: x.Value if _is_scalar(x) else x for k, x in pairs}
        except (ArithmeticError, LookupError, TypeError, ValueError, struct.error) as error:
            # The flatbuffers package has no verifier, and no exception of its own.
            raise damaged("its custom options are not a flexbuffer map") from error

    def __getitem__(self, name: str) -> Any:
        return self.get(name)

    def get(self, name: str, default: float | None = None) -> float:
        self._read.add(name)
        value = default if self._values.get(name) is None else self._values[name]
        if not isinstance(value, int | float):
            raise ModelError(f"the custom option {name!r} is missing, or is not a number")
        return value

    def count(self, name: str, default: int | None = None) -> int:
        if (value := self.get(name, default)) % 1:
            raise ModelError(f"the custom option {name!r} must be a whole number, got {value}")
        return int(value)

    def unread(self) -> "CustomOptions":
        return CustomOptions(self._data)

    def require_all_read(self) -> None:
        # TensorFlow starts the names of its own annotations, which no kernel reads, with "_".
        if names := [x for x in self._values if x not in self._read and not x.startswith("_")]:
            raise ModelError(f"the custom option {listing(names)} is not supported")


def _is_scalar(entry: Any) -> bool:
    return bool(entry.IsNull or entry.IsBool or entry.IsNumeric)


class RawOptions(dict[str, Any]):
    """The C struct with which MediaPipe describes a transposed convolution."""

    def __init__(self, data: bytes) -> None:
        if len(data) < 12 or any(data[12:]):
            raise damaged("its custom options are not a padding and two strides")
        super().__init__(
            zip(("padding", "stride_w", "stride_h"), struct.unpack("<3i", data[:12]), strict=True)
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return RawOptions, (struct.pack("<3i", *self.values()),)

    def unread(self) -> "RawOptions":
        return self

    def require_all_read(self) -> None:
        """Its one converter reads all three fields."""


class OwnOptions(dict[str, Any]):
    """The options of a custom operator that the caller converts, as keyword arguments."""

    @staticmethod
    def of(data: bytes) -> "OwnOptions":
        """The entries of a flexbuffer map. Anything else comes whole, as ``options``."""
        try:
            entries = flexbuffers.GetRoot(data).AsMap
            pairs = zip(entries.Keys, entries.Values, strict=True)
            values = {key.AsKey: _flat_value(x) for key, x in pairs}
        except (ArithmeticError, LookupError, TypeError, ValueError, struct.error):
            return OwnOptions(options=data) if data else OwnOptions()
        return OwnOptions({name: x for name, x in values.items() if not name.startswith("_")})

    def unread(self) -> "OwnOptions":
        return self

    def require_all_read(self) -> None:
        """A converter that lacks a parameter fails by itself."""


def _flat_value(entry: Any) -> Any:
    """Nested containers stay unread, since a damaged file can make them hold themselves."""
    if entry.IsVector and not entry.IsMap:
        return tuple(x.Value if _is_scalar(x) or x.IsString else x for x in entry.AsVector)
    value = entry if entry.IsMap else entry.Value
    return tuple(value) if isinstance(value, list) else value


Options = Table | CustomOptions | OwnOptions | RawOptions


def item(items: Sequence[T], position: int, what: str) -> T:
    if not 0 <= position < len(items):
        raise damaged(f"it has no {what} {position}")
    return items[position]
