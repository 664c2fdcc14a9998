"""An exported object as a library, and the file by which CMake finds it."""

import os
import shlex
import subprocess
import tempfile
from pathlib import Path

from opslib._errors import ConfigError
from .._codegen import Target, compiler
from .._codegen.target import host_architecture

KINDS = "static", "shared"

_CMAKE = """# Written by opslib. Use find_package({name} CONFIG REQUIRED PATHS this/folder),
# and then target_link_libraries(your_program PRIVATE {name}::{name}).
if(NOT TARGET {name}::{name})
  add_library({name}::{name} {kind} IMPORTED)
  set_target_properties({name}::{name} PROPERTIES
    {location} "${{CMAKE_CURRENT_LIST_DIR}}/{file}"
    INTERFACE_INCLUDE_DIRECTORIES "${{CMAKE_CURRENT_LIST_DIR}}"
    INTERFACE_LINK_LIBRARIES m)
endif()
"""


def file_name(name: str, library: str | None, target: Target) -> str:
    shared = "dylib" if "apple" in compiler.triple_of(target) else "so"
    return {None: f"{name}.o", "static": f"lib{name}.a", "shared": f"lib{name}.{shared}"}[library]


def packaged(name: str, code: bytes, library: str | None, target: Target) -> bytes:
    """The content of the file that a program links with."""
    if library is None:
        return code
    file = file_name(name, library, target)
    if library == "static":
        command = [*_tool("AR", "ar", target), "rcs", file, f"{name}.o"]
    else:
        is_apple = file.endswith(".dylib")
        own_name = f"-Wl,-install_name,@rpath/{file}" if is_apple else f"-Wl,-soname,{file}"
        command = [*_tool("CC", "gcc", target), "-shared", own_name, "-o", file, f"{name}.o", "-lm"]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, f"{name}.o").write_bytes(code)
        try:
            subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True)
        except (OSError, subprocess.CalledProcessError) as error:
            cause = getattr(error, "stderr", None) or error
            raise ConfigError(
                f"export: a {library} library for {target.architecture} needs {command[0]}, or "
                f"another tool in {'AR' if library == 'static' else 'CC'}, but: {cause}"
            ) from None
        return Path(folder, file).read_bytes()


def _tool(variable: str, gnu_name: str, target: Target) -> list[str]:
    """As in a makefile, the environment may name it."""
    if target.architecture == host_architecture():
        return shlex.split(os.environ.get(variable) or variable.lower())
    return shlex.split(os.environ.get(variable) or f"{target.architecture}-linux-gnu-{gnu_name}")


def cmake_file(name: str, file: str, library: str | None, links_constants: bool) -> str:
    kind, location = (
        (library.upper(), "IMPORTED_LOCATION") if library else ("OBJECT", "IMPORTED_OBJECTS")
    )
    constants = f'set({name}_CONSTANTS "${{CMAKE_CURRENT_LIST_DIR}}/{name}.constants")\n'
    text = _CMAKE.format(name=name, kind=kind, location=location, file=file)
    return text if links_constants else text + constants
