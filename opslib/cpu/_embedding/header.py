"""The C header of an entry point or of an exported kernel."""

from collections.abc import Mapping, Sequence
from importlib import resources
from string import ascii_letters, digits

from opslib._core.pack_checks import Signature
from opslib._core.tensor_info import is_per_tensor, scales, zero_points

_PLAIN_BYTES = frozenset(f"{ascii_letters}{digits} _.:#-".encode())

EXPORTED_FUNCTIONS = """
#ifdef __cplusplus
extern "C" {{
#endif

/* Call this once before running, with the contents of {name}.constants.
   Do not run unless it returns OPSLIB_OK. */
int {name}_init(const void *constants, size_t size);

/* An opslib_entry, whose context is those same contents. */
int {name}_run(
    const void *constants, void *const *tensors, void *workspace,
    int64_t begin, int64_t end, const opslib_pool *pool);

#ifdef __cplusplus
}}
#endif
"""


def c_string(text: str) -> str:
    """Octal escapes end after three digits, so no text can end the literal or form a trigraph."""
    encoded = text.encode(errors="surrogatepass")
    escaped = "".join(chr(n) if n in _PLAIN_BYTES else f"\\{n:03o}" for n in encoded)
    return f'"{escaped}"'


def _slot(signature: Signature, slot: str) -> str:
    info = signature.infos[slot]
    scale, zero_point = (scales(info), zero_points(info)) if is_per_tensor(info) else (0, 0)
    fields = (
        *(c_string(slot), c_string(info.dtype.name), int(slot in signature.outputs), info.nbytes),
        *(info.ndim, f"{{{', '.join(map(str, info.shape or [0]))}}}", f"{scale:.8e}f", zero_point),
    )
    return f"    {{{', '.join(map(str, fields))}}},"


def header(
    name: str,
    signature: Signature,
    slots: Sequence[str],
    sizes: Mapping[str, int],
    target: str,
    rest: str = "",
) -> str:
    """``name`` must be a C identifier."""
    macros = {"TARGET": c_string(target), "SLOT_COUNT": len(slots), **sizes}
    lines = [
        "/* Written by opslib. */",
        (resources.files(__package__) / "opslib.h").read_text(encoding="utf-8"),
        f"#ifndef OPSLIB_{name}_H\n#define OPSLIB_{name}_H\n",
        *(f"#define {name.upper()}_{macro} {value}" for macro, value in macros.items()),
        f"\nstatic const opslib_slot {name}_slots[] = {{",
        *(_slot(signature, slot) for slot in slots),
        "};",
        rest,
        "#endif\n",
    ]
    return "\n".join(lines)
