"""Every public name and signature. A line of public_api.txt may gain a default, but never go.

``python -m tests.project.test_public_api > tests/project/public_api.txt`` writes that file.
"""

import dataclasses
import inspect
from functools import cached_property
from importlib import import_module

import pytest

import opslib
from opslib import _cli
from ..support.helpers import ROOT

MODULES = (
    "",
    ".ops",
    ".cpu",
    ".cl",
    ".reference",
    ".interop",
    ".interop.onnx",
    ".testing",
    ".interop.torch",
)


def signature_of(function):
    signature = inspect.signature(function)
    bare = (x.replace(annotation=x.empty) for x in signature.parameters.values())
    return str(inspect.Signature(bare)).replace("(self, ", "(").replace("(self)", "()")


def members(kind):
    own = [base for base in kind.__mro__ if base.__module__.startswith("opslib")]
    names = {name for base in own for name in (*vars(base), *inspect.get_annotations(base))}
    if issubclass(kind, opslib.ops.Operator) and kind is not opslib.ops.Graph:
        # The constructor's signature shows these.
        names -= {field.name for field in dataclasses.fields(kind)}
    for name in sorted(x for x in names if not x.startswith("_") or x == "__call__"):
        member = getattr(kind, name, None)
        is_method = callable(member) and not isinstance(member, property | cached_property)
        yield name + (signature_of(member) if is_method else "")


def library():
    for module in (import_module(f"opslib{name}") for name in MODULES):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            if inspect.isclass(value) and issubclass(value, Exception):
                yield f"{path}: {', '.join(base.__name__ for base in value.__bases__)}"
            elif callable(value):
                # Only opslib makes these.
                is_made = name in ("Kernel", "Model", "BoundModel")
                yield path + ("" if is_made else signature_of(value))
                yield from (f"{path}.{x}" for x in members(value)) if inspect.isclass(value) else ()


def commands():
    for name, parser in _cli._parser()._subparsers._group_actions[0].choices.items():
        words = ("|".join(x.option_strings) or x.metavar for x in parser._actions[1:])
        yield " ".join(["opslib", name, *words])


def test_the_public_surface_is_as_pinned():
    assert [*library(), *commands()] == (
        ROOT / "tests/project/public_api.txt"
    ).read_text().splitlines()


@pytest.mark.parametrize("module", MODULES)
def test_the_manual_has_every_public_name(module):
    manual = "".join(page.read_text() for page in ROOT.glob("docs/*.md"))
    assert [name for name in import_module(f"opslib{module}").__all__ if name not in manual] == []


if __name__ == "__main__":
    print(*library(), *commands(), sep="\n")
