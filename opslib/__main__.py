"""The ``opslib`` command."""

import argparse

from . import cpu
from ._errors import DeviceError
from .cl._devices import all_devices, default_device
from .cpu.codegen import cache


def _info() -> None:
    backend = cpu.Backend()
    print(f"CPU target:   {backend.target} (this machine runs {', '.join(cpu.targets())})")
    print(f"Threads:      {backend.threads}")
    print(f"Cache folder: {cache.folder().parent}")
    print("OpenCL devices:")
    try:
        devices, chosen = all_devices(), default_device()
    except DeviceError as error:
        print(f"  {error}")
        return
    for device in devices:
        memory = f"{device.global_mem_size / 2**30:.0f} GiB"
        facts = f"{device.platform.name}, {device.max_compute_units} compute units, {memory}"
        print(f"  {device.name.strip()} ({facts}){' [default]' * (device == chosen)}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="opslib")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    info = commands.add_parser("info", help="show the CPU target, threads, devices and cache")
    info.set_defaults(run=_info)
    parser.parse_args().run()


if __name__ == "__main__":
    main()
