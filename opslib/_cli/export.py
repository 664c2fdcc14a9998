"""``opslib export``."""

import argparse
import re

from opslib._core.operator import resolve
from opslib.cpu import Backend
from opslib.cpu._embedding.export import exported_files, write_files
from opslib.interop import load
from .binding import given_shapes


def export(options: argparse.Namespace) -> None:
    model = load(options.model)
    network = model._network_for(given_shapes(model, options.shape))
    stem = re.sub(r"[^A-Za-z0-9]+", "_", options.model.stem)[:80].strip("_")
    files = exported_files(
        *(network.graph, resolve(network.graph, network.infos), network.constants),
        name=options.name or (stem if stem[:1].isalpha() else f"model_{stem}".rstrip("_")),
        target=",".join(options.target or [Backend().target]),
        threads=options.threads,
        state=network.states,
        library=options.library,
        link_constants=options.link_constants,
        folder=options.output,
    )
    write_files(options.output, files)
    for name, content in files.items():
        print(f"{options.output / name}: {len(content):,} bytes")
