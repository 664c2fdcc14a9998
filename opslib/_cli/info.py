"""``opslib info``."""

import argparse

from opslib import cpu
from opslib._core.files import cache_folder
from opslib._errors import DeviceError


def info(options: argparse.Namespace) -> None:
    from opslib.cl._devices import all_devices, default_device

    backend = cpu.Backend()
    print(f"CPU target:   {backend.target} (this machine runs {', '.join(cpu.targets())})")
    print(f"Threads:      {backend.threads}")
    print(f"Cache folder: {cache_folder()}")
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
