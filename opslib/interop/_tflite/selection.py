"""TFLite's WHERE."""

from .._ir import forms
from .call import Converter

CONVERTERS: dict[str, Converter] = {
    "WHERE": lambda call: forms.permute(forms.nonzero(forms.quantized_as(call[0], None)), (1, 0))
}
