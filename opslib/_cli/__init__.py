"""The ``opslib`` command."""

import argparse
import sys
from pathlib import Path

from .._errors import OpslibError
from .info import info
from .profile import profile
from .run import run


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="opslib")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    on_model = argparse.ArgumentParser(add_help=False)
    on_model.add_argument("model", type=Path, metavar="MODEL", help="a .tflite or .onnx file")
    on_model.add_argument("--backend", type=str.lower, choices=("cpu", "cl"), default="cpu")
    on_model.add_argument("--threads", type=int, metavar="N", help="for cpu; by default all")
    inputs = {"type": Path, "nargs": "*", "metavar": "INPUT.npy"}

    about = "show the CPU target, threads, devices and cache"
    commands.add_parser("info", help=about).set_defaults(command=info)

    command = commands.add_parser("run", parents=[on_model], help="run a model on saved arrays")
    command.add_argument("inputs", **inputs, help="one for each of the model's inputs, in order")  # type: ignore[arg-type]
    command.add_argument("-o", "--output", type=Path, metavar="FILE", help="save as .npz or .npy")
    command.set_defaults(command=run)

    command = commands.add_parser("profile", parents=[on_model], help="time each layer of a model")
    command.add_argument("inputs", **inputs, help="by default random data, in the declared shapes")  # type: ignore[arg-type]
    command.add_argument(
        "--shape", action="append", default=[], metavar="NAME=1x128", help="the shape of an input"
    )
    command.set_defaults(command=profile)
    return parser


def main() -> None:
    parser = _parser()
    options, later = parser.parse_known_args()
    # argparse takes a list of files in one piece, so those after an option come back here.
    if later and (not hasattr(options, "inputs") or any(text.startswith("-") for text in later)):
        parser.error(f"unrecognized arguments: {' '.join(later)}")
    if later:
        options.inputs += map(Path, later)
    try:
        options.command(options)
    except (OpslibError, OSError, MemoryError) as error:
        sys.exit(f"opslib: {error}")
