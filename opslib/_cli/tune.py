"""``opslib tune``."""

import argparse

from tqdm import tqdm

from opslib._core.operator import resolve
from opslib.interop import load
from .binding import given_shapes

# How many of the cost model's best tilings are timed for a layer. Each takes a compilation.
_CUTS_TRIED = 10


def tune(options: argparse.Namespace) -> None:
    # Importing the OpenCL backend would slow the other commands down.
    from opslib.cl import Backend, _trials, _tuning

    model, backend = load(options.model), Backend(allow_tf32=options.allow_tf32)
    network = model._network_for(given_shapes(model, options.shape))
    plan = backend._plan(network.graph, resolve(network.graph, network.infos))
    choices = {choice.signature: choice for choice in plan.choices if len(choice.cuts) > 1}
    if not choices:
        print("nothing to tune: the model has no product large enough to have a choice of tiles")
        return

    quickest = {}
    for signature, choice in tqdm(choices.items(), "Tuning", unit="layer", disable=None):
        cuts = choice.cuts[:_CUTS_TRIED]
        times = [_trials.seconds(backend, _trials.steps_of(backend, choice, cut)) for cut in cuts]
        quickest[signature] = cuts[times.index(min(times))]
        tqdm.write(f"{signature}: {times[0] * 1e6:.1f} us by default, {min(times) * 1e6:.1f} tuned")
    print(f"stored in {_tuning.add(backend._device.name, quickest)}")
