"""Takes large weights out of a serialized model, since protobuf would copy them into memory."""

from collections.abc import Iterator

from opslib._core.arrays import Array

_GRAPH, _INITIALIZER, _RAW_DATA = 7, 5, 9
_VARINT, _DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}
_LEAST_BYTES = 2**12


def without_weights(model: Array) -> tuple[bytes, dict[int, Array]]:
    """The model with some initializers' raw data left empty, and that data by their positions."""
    weights: dict[int, Array] = {}
    count = 0

    def stripped(message: Array, path: tuple[int, ...]) -> bytes:
        nonlocal count
        parts: list[bytes] = []
        for tag, head, body in _fields(message):
            if tag != path[0] << 3 | _DELIMITED:
                parts += head, body.tobytes()
                continue
            count += path[0] == _INITIALIZER
            if path[1:]:
                inner = stripped(body, path[1:])
            elif body.size >= _LEAST_BYTES or count - 1 in weights:
                inner, weights[count - 1] = b"", body
            else:
                inner = body.tobytes()
            parts += _encoded(tag), _encoded(len(inner)), inner
        return b"".join(parts)

    try:
        return stripped(model, (_GRAPH, _INITIALIZER, _RAW_DATA)), weights
    except LookupError:
        # Protobuf says best what is wrong with it.
        return model.tobytes(), {}


def _fields(message: Array) -> Iterator[tuple[int, bytes, Array]]:
    """Each field's tag, the bytes that lead up to its body, and that body."""
    view, position = message.data, 0

    def number() -> int:
        nonlocal position
        result = 0
        for shift in range(0, 70, 7):
            byte, position = view[position], position + 1
            result |= (byte & 0x7F) << shift
            if byte < 0x80:
                return result
        raise IndexError

    while (start := position) < message.size:
        kind = (tag := number()) & 7
        length = (
            number() * (kind == _DELIMITED) if kind in (_VARINT, _DELIMITED) else _FIXED_BYTES[kind]
        )
        if position + length > message.size:
            raise IndexError
        yield tag, view[start:position].tobytes(), message[position : position + length]
        position += length


def _encoded(number: int) -> bytes:
    low, rest = number & 0x7F, number >> 7
    return bytes([low | 0x80]) + _encoded(rest) if rest else bytes([low])
