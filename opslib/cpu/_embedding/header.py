"""The C header of an entry point or of an exported kernel."""

import re
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from importlib import resources
from string import ascii_letters, digits
from typing import Any

from opslib._core.arrays import Array
from opslib._core.pack_checks import Signature
from opslib._core.sizes import evaluated, largest
from opslib._core.tensor_info import byte_strides, is_per_tensor, scales, zero_points
from opslib.ops.graph import next_of

_PLAIN_BYTES = frozenset(f"{ascii_letters}{digits} _.:#-".encode())
_LONGEST_NAME = 100

_EXPORTED_FUNCTIONS = """
#ifdef __cplusplus
extern "C" {{
#endif

/* Call this once before running, with {constants}.
   It chooses the best target for this CPU. Do not run unless it returns OPSLIB_OK. */
int {name}_init(const void *constants, size_t size);

/* An opslib_entry, whose context is those same constants. */
int {name}_run(
    const void *constants, void *const *tensors, void *workspace,
    int64_t begin, int64_t end, const opslib_pool *pool);

/* The name of the target that was chosen. */
const char *{name}_target(void);

#ifdef __cplusplus
}}
#endif
"""


def exported_functions(name: str, links_constants: bool) -> str:
    given = "NULL and 0, for the linked constants" if links_constants else f"{name}.constants"
    macro = f"\n#define {name.upper()}_CONSTANTS_ARE_LINKED {int(links_constants)}\n"
    return macro + _EXPORTED_FUNCTIONS.format(name=name, constants=given)


def _indices(name: str, groups: Mapping[str, Iterable[tuple[int, str]]]) -> list[str]:
    """A macro for each position, with no more of a user's name than its letters and digits."""
    macros: dict[str, int] = {}
    for kind, named in groups.items():
        for number, text in named:
            letters = re.sub(r"[^A-Za-z0-9]+", "_", text).strip("_").upper()[:_LONGEST_NAME]
            macro = f"{name.upper()}_{kind}_{letters or number}"
            while macro in macros:
                macro += f"_{number}"
            macros[macro] = number
    return [f"#define {macro} {number}" for macro, number in macros.items()]


def _in_place(name: str, slots: Sequence[str], pairs: Sequence[tuple[str, str]]) -> list[str]:
    numbers = {slot: n for n, slot in enumerate(slots)}
    rows = [f"    {{{numbers[a]}, {numbers[b]}}}," for a, b in pairs if a in numbers]
    table = [f"static const opslib_pair {name}_in_place[] = {{", *rows, "};"]
    return [f"\n#define {name.upper()}_IN_PLACE_COUNT {len(rows)}", *table * bool(rows)]


def c_string(text: str) -> str:
    """Octal escapes end after three digits, so no text can end the literal or form a trigraph."""
    encoded = text.encode(errors="surrogatepass")
    escaped = "".join(chr(n) if n in _PLAIN_BYTES else f"\\{n:03o}" for n in encoded)
    return f'"{escaped}"'


def _slot(signature: Signature, slot: str) -> str:
    info = signature.infos[slot]
    scale, zero_point = (scales(info), zero_points(info)) if is_per_tensor(info) else (0, 0)
    fields = (
        *(
            c_string(slot),
            c_string(info.dtype.name),
            int(slot in signature.outputs),
            largest(info.nbytes),
        ),
        *(
            info.ndim,
            f"{{{', '.join(str(largest(size)) for size in info.shape or [0])}}}",
            f"{scale:.8e}f",
            zero_point,
        ),
    )
    return f"    {{{', '.join(map(str, fields))}}},"


def _layout_function(name: str, signature: Signature, slots: Sequence[str]) -> list[str]:
    lines: list[str] = []

    def operation(form: str) -> Any:
        def define(left: object, right: object) -> str:
            lines.append(f"    const int64_t v{len(lines)} = {form.format(left, right)};")
            return f"v{len(lines) - 1}"

        return define

    forms = {"+": "{} + {}", "*": "{} * {}", "//": "opslib_floor_div({}, {})"}
    forms |= {"min": "opslib_min({}, {})", "max": "opslib_max({}, {})"}
    operations = {key: operation(form) for key, form in forms.items()}
    known = {dim: f"sizes[{n}]" for n, dim in enumerate(signature.dims)}
    cases = []
    for number, info in enumerate(signature.infos[slot] for slot in slots):
        cases.append(f"    case {number}:")
        for axis, pair in enumerate(zip(info.shape, byte_strides(info), strict=True)):
            size, stride = (evaluated(x, known, operations) for x in pair)
            cases.append(f"        shape[{axis}] = {size}, strides[{axis}] = {stride};")
        cases.append("        break;")
    return [
        "\n/* A slot's shape, and its strides in bytes, for the values of the Dims in sizes. */",
        f"static inline void {name}_layout(",
        "    int slot, const int64_t *sizes, int64_t *shape, int64_t *strides\n) {",
        "    (void)sizes;",
        *lines,
        "    switch (slot) {",
        *cases,
        "    }\n}",
    ]


def _dims(name: str, signature: Signature) -> list[str]:
    rows = (f"    {{{c_string(dim.name)}, {dim.min}, {dim.max}}}," for dim in signature.dims)
    return [f"\nstatic const opslib_dim {name}_dims[] = {{", *rows, "};"]


def states(name: str, slots: Sequence[str], firsts: Mapping[str, Array]) -> str:
    """The table of a model's states. Trailing zeros are left to C."""
    lines, rows = [f"\n#define {name.upper()}_STATE_COUNT {len(firsts)}"], []
    for n, (slot, first) in enumerate(firsts.items()):
        numbers = textwrap.fill(", ".join(map(str, first.tobytes().rstrip(b"\0") or [0])), 96)
        array = f"{name}_first{n}"
        lines += [f"static const unsigned char {array}[{max(first.nbytes, 1)}] = {{", numbers, "};"]
        pair = f"{slots.index(slot)}, {slots.index(next_of(slot))}"
        rows.append(f"    {{{pair}, {first.nbytes}, {array}}},")
    table = [f"static const opslib_state {name}_states[] = {{", *rows, "};"]
    return "\n".join([*lines, *table * bool(rows), ""])


def header(
    name: str,
    signature: Signature,
    slots: Sequence[str],
    sizes: Mapping[str, int],
    target: str,
    in_place: Sequence[tuple[str, str]],
    rest: str = "",
) -> str:
    """``name`` must be a C identifier."""
    macros = {"TARGET": c_string(target), "SLOT_COUNT": len(slots), **sizes}
    has_layout = bool(signature.dims or signature.strided)
    macros |= {"DIM_COUNT": len(signature.dims), "HAS_LAYOUT": int(has_layout)}
    named = {
        "INPUT": [x for x in enumerate(slots) if x[1] not in signature.outputs],
        "OUTPUT": [x for x in enumerate(slots) if x[1] in signature.outputs],
        "SIZE": [(n, dim.name) for n, dim in enumerate(signature.dims)],
    }
    lines = [
        "/* Written by opslib. */",
        (resources.files(__package__) / "opslib.h").read_text(encoding="utf-8"),
        f"#ifndef OPSLIB_{name}_H\n#define OPSLIB_{name}_H\n",
        *(f"#define {name.upper()}_{macro} {value}" for macro, value in macros.items()),
        "\n/* The positions among the tensors, and among the sizes. */",
        *_indices(name, named),
        f"\nstatic const opslib_slot {name}_slots[] = {{",
        *(_slot(signature, slot) for slot in slots),
        "};",
        *_in_place(name, slots, in_place),
        *(_dims(name, signature) if signature.dims else ()),
        *(_layout_function(name, signature, slots) if has_layout else ()),
        rest,
        "#endif\n",
    ]
    return "\n".join(lines)
