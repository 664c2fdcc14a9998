"""Joins the three layers that give attention its queries, keys and values into one product."""

from typing import NamedTuple

from opslib import ops
from opslib._core.tensor_info import FLOATS
from .._ir import forms
from .._ir.values import Value, apply
from .rewriting import UsedOnce, remade

_SLOTS, _HEADS_FIRST = ("query", "key", "value"), (0, 2, 1, 3)


class _Projection(NamedTuple):
    """A product of ``src``, and then a sum with ``term``, whose result is cut into heads."""

    op: ops.Operator
    src: Value
    constants: dict[str, Value]
    term: Value | None
    heads: tuple[int, ...]

    @property
    def form(self) -> object:
        """What projections must have in common to be joined."""
        dtypes = {slot: x.dtype for slot, x in self.constants.items()}
        return self.op, self.src, dtypes, self.term is None, self.heads[:2], self.heads[3]


def _projection(value: Value, used_once: UsedOnce) -> _Projection | None:
    heads = value.made_by(ops.Permute, order=_HEADS_FIRST).get("src")
    whole = heads and heads.made_by(ops.Reshape).get("src")
    if heads is None or whole is None or whole.shape[-1:] != (heads.shape[2] * heads.shape[3],):
        return None
    product, term = whole, None
    if terms := whole.made_by(ops.Binary, kind="add", activation=None):
        product, term = sorted(terms.values(), key=lambda x: x.is_constant)
        if not term.is_constant or term.shape != whole.shape[-1:] or product.info != whole.info:
            return None
    plain = {"transpose_lhs": False, "transpose_rhs": False}
    layer = product.made_by(ops.FullyConnected, activation=None)
    inputs = dict(layer or product.made_by(ops.MatMul, **plain))
    src = inputs.pop("src" if layer else "lhs", None)
    if src is None or not all(map(used_once, (value, heads, whole, product))):
        return None
    if not all(x.is_constant and x.dtype in FLOATS for x in inputs.values()):
        return None
    weights = inputs["weights" if layer else "rhs"]
    # Layers that share their weights, as ALBERT's do, would each get a joined copy.
    if weights.ndim != 2 or src.dtype != product.dtype or not used_once(weights):
        return None
    assert product.node.op is not None
    return _Projection(product.node.op, src, inputs, term, heads.shape)


def join_projections(value: Value, used_once: UsedOnce) -> Value | None:
    """One wide product reads its input once, and takes a GPU one launch."""
    inputs = value.made_by(ops.Attention)
    parts = [x for slot in _SLOTS if inputs and (x := _projection(inputs[slot], used_once))]
    if len(parts) != len(_SLOTS) or any(x.form != parts[0].form for x in parts):
        return None
    op, src, constants, term, (batch, length, _, size) = parts[0]
    joined = {
        slot: forms.concat([x.constants[slot] for x in parts], axis=int(slot == "rhs"))
        for slot in constants
    }
    whole = apply(op, **{"lhs" if "rhs" in joined else "src": src}, **joined)
    if term is not None:
        whole += forms.concat([x.term for x in parts if x.term], axis=0)
    counts = [x.heads[2] for x in parts]
    thirds = forms.split(forms.reshape(whole, (batch, length, sum(counts), size)), counts, 2)
    heads = (forms.permute(x, _HEADS_FIRST) for x in thirds)
    return remade(value.node, **dict(zip(_SLOTS, heads, strict=True)))[0]
