"""Steps: one launch of a kernel from a ``.cl`` file, and the definitions that go before it.

    given to `ClPlan.step`        seen in OpenCL C
    tensors={"src": ...}          ``src``, a pointer to ``src_t``; ``HAS_src`` unless it is None
    formulas={"finish": ...}      ``finish(params, ...)``, which returns ``finish_t``
    sizes={"WIDTH": 3}            ``WIDTH``, an ``index_t``; for a list, ``WIDTH(n)``
    LANES=4                       ``LANES``, a constant

Sizes are passed as data, so that many shapes share one program: a build can take PoCL seconds. For
large tensors on a GPU, and for steps that recur as a model's layers do, they are compiled in
instead. That turns divisions into multiplications. A size that varies is always data, and is
filled in for each run.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from importlib import resources
from pathlib import PurePath
from typing import Any, NamedTuple, TypeVar

import numpy as np

from opslib._core.arrays import Array, ceil_div
from opslib._core.dims import Sizes
from opslib._core.files import files_in
from opslib._core.registry import Registry
from opslib._core.sizes import evaluated, require_fixed, smallest, varies
from opslib._core.sizes import largest as bound
from opslib._core.tensor_info import INT32, INT64, MAX_RANK, DType
from opslib._lowering.ir.formulas.tracing import Formula, VaryingSetting
from opslib._lowering.ir.plan import Plan
from opslib._lowering.ir.tasks.products import Product
from opslib._lowering.ir.tensors import Buffer, Move, Tensor, Written
from ._devices import Device
from ._formulas import c_function, c_type, division_macros
from ._tuning import Choices, as_stored

T = TypeVar("T")

Argument = Tensor | Written | Array | None
Size = int | Sequence[int]

# These kernels ask for their ids in their own bodies only, and use `LOCAL_ARRAY`.
_LINKS = {
    *("block_rounding", "block_rows", "border", "depthwise", "elementwise", "gather"),
    *("growth", "merging", "parts", "reduce", "row_update", "sliding", "softmax", "standardize"),
    *("block_warps", "flash", "tensor_cores", "unfolding", "warpgroups"),
}


@dataclass(frozen=True)
class Step:
    label: str
    source: str
    params: bytes
    # Buffers of the plan, each with an offset in bytes.
    tensors: tuple[tuple[Buffer, int], ...]
    constants: tuple[bytes, ...]
    reads: tuple[Buffer, ...]
    writes: tuple[Buffer, ...]
    groups: int
    # The work-items of each of those.
    group: int
    # A plain copy, which has nothing to do if both sides are the same bytes.
    only_moves: bool = False
    # Given only by a kernel that may use more local memory than its driver reports.
    local_bytes: int = 0
    # The numbers in the params that vary, each with its offset in bytes.
    gaps: tuple[tuple[int, VaryingSetting], ...] = ()
    # How the tensors change in a loop, each with its position among them.
    moves: tuple[tuple[int, Move], ...] = ()
    uses_wgmma: bool = False
    # Whether it may join a chain, as long as it has few groups. See `_chains`.
    may_be_link: bool = False
    # The weights that a chain may fetch early: their positions among the tensors, and their bytes.
    weights: tuple[tuple[int, int], ...] = ()

    @property
    def recipe(self) -> object:
        offsets = [n for _, n in self.tensors] + [(n, move.pace) for n, move in self.moves]
        return self.source, self.params, self.constants, self.groups, offsets, self.gaps

    @property
    def varies(self) -> bool:
        return varies(self.gaps, self.groups, self.tensors, self.moves)

    def params_at(self, sizes: Sizes) -> bytes:
        params = bytearray(self.params)
        for offset, (size, dtype) in self.gaps:
            params[offset : offset + dtype.itemsize] = dtype.type(evaluated(size, sizes)).tobytes()
        return bytes(params)


@cache
def _texts() -> dict[str, str]:
    """Every ``.cl`` file, by its name without folder and suffix."""
    files = files_in(resources.files(__package__) / "_kernels")
    return {PurePath(path).stem: data.decode() for path, data in files if path.endswith(".cl")}


def text_of(file: str) -> str:
    return _texts()[file]


def definitions(macros: Mapping[str, object]) -> str:
    return "".join(f"#define {name} {value}\n" for name, value in macros.items())


def for_sources(count: int) -> dict[str, Any]:
    """The macro with which a kernel repeats a statement for src0, src1 and so on."""
    return {"FOR_SOURCES(X)": " ".join(f"X({n})" for n in range(count))}


class Choice(NamedTuple):
    """A product's candidate cuts (tile and split of the depth), best first, and its first step."""

    signature: str
    task: Product
    cuts: Sequence[object]
    position: int


# A function for each type of task, which takes the plan and the task and adds steps.
kernel_for = Registry()


@dataclass(kw_only=True)
class ClPlan(Plan[Step]):
    device: Device
    allow_tf32: bool = False
    winograd: bool = True
    tuned: Choices = field(default_factory=dict)
    choices: list[Choice] = field(default_factory=list)
    _uses: Counter[str] = field(default_factory=Counter)

    def choose(self, signature: str, task: Product, cuts: Sequence[T]) -> T:
        """The cut that ``opslib tune`` stored for this signature, or else the first."""
        self.choices.append(Choice(signature, task, cuts, len(self.steps)))
        if signature not in self.tuned:
            return cuts[0]
        return next((cut for cut in cuts if as_stored(cut) == self.tuned[signature]), cuts[0])

    def groups_for(self, items: int) -> int:
        return ceil_div(items, self.device.group)

    def specialises(self, elements: int) -> bool:
        """Whether a tensor this large gets a program of its own, with its sizes compiled in."""
        return self.device.is_gpu and bound(elements) >= self.device.specialises_from

    def add(self, task: object) -> None:
        with self.working_on(task):
            kernel_for.of(task)(self, task)

    def step(
        self,
        label: str,
        files: str,
        *,
        groups: int,
        tensors: Mapping[str, Argument],
        formulas: Mapping[str, Formula | None] = {},
        sizes: Mapping[str, Size] = {},
        group: int | None = None,
        only_moves: bool = False,
        local_bytes: int = 0,
        uses_wgmma: bool = False,
        is_brief: bool = True,
        **defines: object,
    ) -> None:
        """Appends a launch. ``files`` names the ``.cl`` files to join; the last has the kernel."""
        group = group or self.device.group
        written = {name: x.tensor for name, x in tensors.items() if isinstance(x, Written)}
        read = {name: x for name, x in tensors.items() if isinstance(x, Tensor)}
        arrays = {name: x for name, x in tensors.items() if isinstance(x, np.ndarray)}
        planned = read | written
        present = {name: formula for name, formula in formulas.items() if formula is not None}

        places = {name: tensor.located() for name, tensor in planned.items()}
        moves = [(n, move) for n, place in enumerate(places.values()) for move in place[2]]
        largest = max(
            bound(places[name][0].nbytes) // x.dtype.itemsize for name, x in planned.items()
        )
        lists = (size if isinstance(size, Sequence) else [size] for size in sizes.values())
        numbers = [bound(abs(n)) for items in lists for n in items]
        # Half of int's range is left for the sums of positions and strides.
        index = INT32 if max(largest, bound(groups) * group, *numbers) < 2**30 else INT64
        self._uses[kind := f"{files} {sizes} {defines}"] += 1
        is_baked = self.specialises(largest) or (self.device.is_gpu and self._uses[kind] > 2)
        size_macros, fields = _sizes(sizes, index, baked=is_baked)
        for name, formula in present.items():
            fields |= {f"{name}_{n}": x for n, x in enumerate(formula.settings)}
        require_fixed(*defines.values())
        declaration, params, gaps = params_struct(fields)

        macros = {
            "GROUP": group,
            "IS_SPECIALISED": int(is_baked),
            "index_t": c_type(index),
            "wide_float": "double" if self.device.has_float64 else "ulong",
            "IS_NVIDIA": int(self.device.has_tensor_cores),
            "HAS_DOUBLE": int(self.device.has_float64),
            **division_macros(self.device),
            **_tensor_macros({n: x.dtype for n, x in (planned | arrays).items()}, written),
            **{f"HAS_{name}": 1 for name in present},
            **size_macros,
            **defines,
        }
        source = [
            definitions(macros),
            *(text_of(name) for name in ("common", "float64", "division")),
            text_of("hints") * self.device.has_tensor_cores,
            declaration,
            *(c_function(name, formula, self.device) for name, formula in present.items()),
            *(text_of(name) for name in files.split()),
        ]
        self.steps.append(
            Step(
                label,
                "".join(source),
                params,
                tuple(place[:2] for place in places.values()),
                tuple(array.tobytes() for array in arrays.values()),
                (*(places[name][0] for name in read), *(move.counter for _, move in moves)),
                tuple(places[name][0] for name in written),
                groups * self.has_work,
                group,
                only_moves,
                local_bytes,
                gaps,
                tuple(moves),
                uses_wgmma,
                is_brief and files.split()[-1] in _LINKS,
                tuple(
                    (n, smallest(x.info.nbytes))
                    for n, (name, x) in enumerate(planned.items())
                    if name in ("weights", "scales") and x.strides is None
                ),
            )
        )


def _tensor_macros(dtypes: Mapping[str, DType], written: Mapping[str, Any]) -> dict[str, object]:
    macros: dict[str, object] = {}
    for name, dtype in dtypes.items():
        macros |= {f"{name}_t": c_type(dtype), f"HAS_{name}": 1}
    roles = [f"{'OUTPUT' if name in written else 'INPUT'}({name})" for name in dtypes]
    macros["TENSORS"] = ", ".join(roles)
    macros["OPEN_TENSORS"] = " ".join(f"OPEN({name})" for name in dtypes)
    return macros


class _Numbers(NamedTuple):
    """A field of the params that is a list of numbers, of which some may vary."""

    items: Sequence[int]
    dtype: DType


Field = Array | VaryingSetting | _Numbers


def _sizes(
    sizes: Mapping[str, Size], index: DType, *, baked: bool
) -> tuple[dict[str, object], dict[str, Field]]:
    """A macro for each size, and the fields of ``params`` that those macros read."""
    macros: dict[str, object] = {}
    fields: dict[str, Field] = {}
    for name, size in sizes.items():
        member = name.lower()
        if isinstance(size, Sequence):
            values = (f"params->{member}[{n}]" if varies(x) else x for n, x in enumerate(size))
            choices = "".join(f"(n) == {n} ? {value} : " for n, value in enumerate(values))
            macros[f"{name}(n)"] = f"((index_t)({choices}1))" if baked else f"(params->{member}[n])"
            # Lists are padded to share a program. The extra axis is for a complex number's halves.
            value: Field = _Numbers([*size, *[0] * (MAX_RANK + 1 - len(size))], index)
        else:
            is_constant = baked and not varies(size)
            macros[name] = f"((index_t){size})" if is_constant else f"(params->{member})"
            value = VaryingSetting(size, index) if varies(size) else np.array(size, index)
        if not baked or varies(size):
            fields[member] = value
    return macros, fields


def params_struct(
    fields: Mapping[str, Field],
) -> tuple[str, bytes, tuple[tuple[int, VaryingSetting], ...]]:
    """The declaration of the params, their bytes, and the gaps in those."""
    members, data, gaps = [], b"", []
    # With the widest fields first, C puts no padding between them.
    for name, value in sorted(fields.items(), key=lambda pair: -pair[1].dtype.itemsize):
        dtype = value.dtype
        if not isinstance(value, np.ndarray):
            items = value.items if isinstance(value, _Numbers) else [value.value]
            places = ((len(data) + n * dtype.itemsize, x) for n, x in enumerate(items))
            gaps += [(place, VaryingSetting(x, dtype)) for place, x in places if varies(x)]
            numbers = np.array([0 if varies(x) else x for x in items], dtype)
            value = numbers if isinstance(value, _Numbers) else numbers.reshape(())
        members.append(f"{c_type(dtype)} {name}{f'[{value.size}]' if value.ndim else ''};")
        data += value.tobytes()
    return f"struct Params {{ {' '.join(members)} char end; }};\n", data + bytes(8), tuple(gaps)
