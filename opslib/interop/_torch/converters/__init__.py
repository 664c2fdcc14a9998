"""ATen's operators, by family. A converter reads arguments by their names in the schema.

A node is left to PyTorch if its converter raises, or skips an argument that is not at its default.
For an operator with several results, a converter gives a list of the first few, or the first alone.
"""

from ..arguments import Converter
from . import attention, creation, elementwise, indexing, layers, movement, recurrent, reductions
from .movement import VIEWS

__all__ = ["CONVERTERS", "VIEWS"]

_FAMILIES = attention, creation, elementwise, indexing, layers, movement, recurrent, reductions

CONVERTERS: dict[str, Converter] = VIEWS | {
    name: converter for family in _FAMILIES for name, converter in family.CONVERTERS.items()
}
