"""The ``opslib`` command."""

import argparse
import sys

from opslib import __version__
from opslib._core.arguments import file_path
from opslib._errors import OpslibError
from opslib.cpu._embedding.export import DEFAULT_THREADS
from .export import export
from .info import info
from .profile import profile
from .run import run
from .tune import tune


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="opslib")
    parser.add_argument("--version", action="version", version=f"opslib {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    on_model = argparse.ArgumentParser(add_help=False)
    on_model.add_argument("model", type=file_path, metavar="MODEL", help="a .tflite or .onnx file")
    on_backend = argparse.ArgumentParser(add_help=False, parents=[on_model])
    on_backend.add_argument("--backend", type=str.lower, choices=("cpu", "cl"), default="cpu")
    on_backend.add_argument("--threads", type=int, metavar="N", help="for cpu; by default all")
    shaped = argparse.ArgumentParser(add_help=False)
    shaped.add_argument(
        "--shape", action="append", default=[], metavar="NAME=1x128", help="the shape of an input"
    )
    inputs = {"type": file_path, "nargs": "*", "metavar": "INPUT.npy"}

    about = "show the CPU target, threads, devices and cache"
    commands.add_parser("info", help=about).set_defaults(command=info)

    command = commands.add_parser("run", parents=[on_backend], help="run a model on saved arrays")
    command.add_argument("inputs", **inputs, help="one for each of the model's inputs, in order")  # type: ignore[arg-type]
    about = "save as .npz or .npy"
    command.add_argument("-o", "--output", type=file_path, metavar="FILE", help=about)
    command.set_defaults(command=run)

    about = "time each layer of a model"
    command = commands.add_parser("profile", parents=[on_backend, shaped], help=about)
    command.add_argument("inputs", **inputs, help="by default random data, in the declared shapes")  # type: ignore[arg-type]
    command.set_defaults(command=profile)

    about = "find and store the quickest tiles for a model on the OpenCL device"
    command = commands.add_parser("tune", parents=[on_model, shaped], help=about)
    command.add_argument("--allow-tf32", action="store_true", help="as cl.Backend's allow_tf32")
    command.set_defaults(command=tune)

    about = "write a model as an object file or a library, a C header and its constants"
    command = commands.add_parser("export", parents=[on_model, shaped], help=about)
    command.add_argument("-o", "--output", type=file_path, metavar="DIR", required=True)
    about = "such as neon_dot, or several as in avx2,avx512; by default this CPU's"
    command.add_argument("--target", action="append", metavar="NAME", help=about)
    command.add_argument("--name", help="of the files and functions; by default the model file's")
    about = "the most tasks that a lent pool gets at once"
    command.add_argument("--threads", type=int, default=DEFAULT_THREADS, metavar="N", help=about)
    about = "write a library instead of the object"
    command.add_argument("--library", type=str.lower, choices=("static", "shared"), help=about)
    about = "put the constants into the object or the library"
    command.add_argument("--link-constants", action="store_true", help=about)
    command.set_defaults(command=export)
    return parser


def main() -> None:
    parser = _parser()
    options, later = parser.parse_known_args()
    # argparse takes a list of files in one piece, so those after an option come back here.
    if later and (not hasattr(options, "inputs") or any(text.startswith("-") for text in later)):
        parser.error(f"unrecognized arguments: {' '.join(later)}")
    if later:
        options.inputs += map(file_path, later)
    try:
        options.command(options)
    except (OpslibError, OSError) as error:
        sys.exit(f"opslib: {error}")
    except MemoryError as error:
        sys.exit(f"opslib: out of memory. {error}".strip())
