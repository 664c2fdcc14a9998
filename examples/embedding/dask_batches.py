"""Batch inference on a Dask cluster: ``python dask_batches.py MODEL``, on random inputs."""

import os
import sys

import numpy as np
from dask.distributed import Client

from opslib import cpu, interop


def infer(model, batch):
    return model(*batch), (os.getpid(), id(model.kernel))


def random_batch(model, rng):
    infos = (model.infos[slot] for slot in model.inputs)
    return [rng.uniform(0, 100, info.shape).astype(info.dtype) for info in infos]


def main(path):
    model = interop.load(path).bind(cpu.Backend(threads=1))
    rng = np.random.default_rng(0)
    batches = [random_batch(model, rng) for _ in range(32)]

    with Client(n_workers=2, threads_per_worker=2, dashboard_address=None) as client:
        # Each worker unpickles the model once, which configures it for that worker's CPU.
        shared = client.scatter(model, broadcast=True, hash=False)
        results = client.gather([client.submit(infer, shared, batch) for batch in batches])

    outputs, kernels = zip(*results, strict=True)
    for batch, output in zip(batches, outputs, strict=True):
        np.testing.assert_equal(output, model(*batch))
    workers = {process for process, _ in kernels}
    print(f"{len(batches)} batches ran on {len(set(kernels))} kernels in {len(workers)} workers")


if __name__ == "__main__":
    main(sys.argv[1])
