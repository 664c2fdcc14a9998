"""Seeded fuzzing: ``python -m tests.support.fuzzing operators|cl|models FIRST_SEED COUNT``.

Each trial must give a right answer, an OpslibError or a MemoryError, within a time cap. One that
does not is printed with its seed. A crash or a hang ends the process after its seed on stderr.
"""

import dataclasses
import faulthandler
import math
import random
import resource
import sys
import tempfile
import traceback
from collections import Counter
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
from hypothesis import HealthCheck, given, seed, settings

from opslib import (
    OpslibError,
    OutputInfo,
    QuantizationInfo,
    TensorInfo,
    Window,
    cl,
    cpu,
    interop,
    ops,
    reference,
    testing,
)
from .helpers import SHARED

SECONDS, BYTES = 60, 6 * 2**30
# Larger tensors are only configured for.
MOST_ELEMENTS = 200_000

SIZES = [0, 1, 2, 3, 17, 64, 257, 4097, 2**16 + 1, 2**20, 2**31 - 1, 2**31, 2**40]
FLOATS = [0.5, -0.0, 1e-45, 3e38, 1e300, math.inf, math.nan]
NUMBERS = [*SIZES, -1, -2, -(2**31), 2**63, 10**400, *FLOATS]
WORDS = [None, True, "", "same", "nchw", b"a", ..., object(), int, 1j]
CONTAINERS = [(), [[]], {}, {1}, slice(3), range(10**12)]
ARRAYS = [np.zeros((2, 2)), np.zeros(0), np.array(3), np.array("a"), np.float16(2)]
STRANGERS = WORDS + CONTAINERS + ARRAYS
SCALES = [1e-45, 1e-38, 1e-12, 1, 1e12, 3e38, 0, -1, math.nan, "1"]
DTYPES = ["float16", "float32", "float64", "int8", "uint8", "int16", "int32", "int64", "bool", "U1"]


def altered(value, rng):
    if isinstance(value, tuple) and value and rng.random() < 0.8:
        at = rng.randrange(len(value))
        middle = rng.choice([[], [value[at]] * 2, *[[altered(value[at], rng)]] * 6])
        return (*value[:at], *middle, *value[at + 1 :])
    return rng.choice(rng.choice([SIZES, NUMBERS, NUMBERS, STRANGERS]))


def with_other_parameter(op, infos, rng):
    if isinstance(op, ops.Graph) or not (fields := dataclasses.fields(op)):
        return op, infos
    name = rng.choice(fields).name
    return dataclasses.replace(op, **{name: altered(getattr(op, name), rng)}), infos


def with_other_size(op, infos, rng):
    """Wherever one size stands, so that the tensors often still fit each other."""
    inputs = {slot: x for slot, x in infos.items() if isinstance(x, TensorInfo)}
    old, new = rng.choice([n for x in inputs.values() for n in x.shape] or [0]), rng.choice(SIZES)
    return op, infos | {
        slot: dataclasses.replace(x, shape=[new if n == old else n for n in x.shape])
        for slot, x in inputs.items()
    }


def with_other_info(op, infos, rng):
    slot = rng.choice(list(infos))
    changes = [
        lambda: {"dtype": rng.choice(DTYPES)},
        lambda: {
            "quantization": QuantizationInfo(rng.choice(SCALES), rng.choice([0, 0, 127, 2**31]))
        },
    ]
    if isinstance(infos[slot], TensorInfo):
        changes.append(lambda: {"shape": altered(infos[slot].shape, rng)})
    return op, infos | {slot: dataclasses.replace(infos[slot], **rng.choice(changes)())}


def run_on_a_bad_pack(kernel, inputs, rng):
    tensors = inputs | {
        s: np.empty(kernel.infos[s].shape, kernel.infos[s].dtype) for s in kernel.outputs
    }
    slot = rng.choice([*tensors, "workspace", "", 7])
    x = rng.choice(list(tensors.values()))
    tensors[slot] = rng.choice([x, x.T, x.ravel()[1:], x.tobytes(), x.tolist(), *STRANGERS])
    window = rng.choice([None, None, Window(0, 2**40), Window(1, 1), *STRANGERS])
    with suppress(OpslibError):
        kernel.run_op(rng.choice([tensors] * 60 + STRANGERS), window=window)


def plain_values(info, rng):
    values = np.random.default_rng(rng.getrandbits(32)).integers(0, 12, info.shape)
    return np.asarray(values / 4 if info.dtype.kind == "f" else values).astype(info.dtype)


def is_small(kernel):
    sizes = [math.prod(n or 1 for n in info.shape) for info in kernel.infos.values()]
    return max(sizes) <= MOST_ELEMENTS and kernel.workspace_size <= BYTES // 16


def operator_trial(case, rng, on_cl=False):
    op, infos = case.op, dict(case.infos)
    infos |= {
        slot: OutputInfo(infos[slot].dtype, infos[slot].quantization) for slot in case.expected
    }
    for _ in range(rng.choice([1, 1, 2])):
        change = rng.choice([with_other_parameter] * 2 + [with_other_size, with_other_info])
        op, infos = change(op, infos, rng)
    backend = cpu.Backend(threads=2, target=rng.choice(cpu.targets()))
    kernel = (cl if on_cl else backend).configure(op, **infos)
    if not is_small(kernel):
        return "configured"
    inputs = {
        slot: x
        if (x := case.inputs[slot]).shape == info.shape and x.dtype == info.dtype
        else plain_values(info, rng)
        for slot in kernel.inputs
        for info in [kernel.infos[slot]]
    }
    results = kernel(inputs)
    run_on_a_bad_pack(kernel, {slot: x.copy() for slot, x in inputs.items()}, rng)
    if any(
        x.quantization and np.max(x.quantization.scale, initial=0) > 1e30
        for x in kernel.infos.values()
    ):
        return "too large for the reference"
    try:
        testing.check_outputs(testing.Case(op, inputs, **kernel.infos), results)
    except MemoryError:
        return "too large for the reference"
    return "right"


def model_trial(content, rng):
    damaged = bytearray(content)
    if rng.random() < 0.1:
        del damaged[rng.randrange(len(damaged)) :]
    else:
        for _ in range(rng.choice([1, 1, 2, 5])):
            at = rng.randrange(len(damaged))
            damaged[at] = rng.choice([0, 127, 255, damaged[at] ^ 1 << rng.randrange(8)])
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(damaged)
        model = interop.load(file.name).bind(cpu)
    if not is_small(model.kernel):
        return "configured"
    inputs = {s: plain_values(x, rng) for s, x in model.infos.items() if s in model.inputs}
    results = model.kernel(model.prepared, inputs)
    results = results if isinstance(results, tuple) else (results,)
    try:
        expected = reference.run(model.graph, inputs | dict(model.constants), **model.kernel.infos)
    except MemoryError:
        return "too large for the reference"
    for ours, exact in zip(results, expected.values(), strict=True):
        assert (ours.shape, ours.dtype) == (exact.shape, exact.dtype)
        # A flipped exponent makes sums overflow or cancel, and then no tolerance applies.
        tame = all(
            (abs(x[np.isfinite(x)]) < 1e4).all()
            for x in model.constants.values()
            if x.dtype.kind == "f"
        )
        if tame and np.isfinite(exact).all():
            exact = exact.astype(np.float64)
            allowed = 1e-3 * max(1, abs(exact).max(initial=0)) if ours.dtype.kind == "f" else 1
            np.testing.assert_allclose(ours, exact, rtol=0, atol=allowed)
    return "right"


def some_cases(first):
    found = []

    @seed(first)
    @settings(
        max_examples=300, database=None, deadline=None, suppress_health_check=list(HealthCheck)
    )
    @given(testing.cases())
    def collect(case):
        found.append(case)

    collect()
    return found


def some_models(first):
    from ..interop.test_tflite_import import CASES
    from .onnx_models import small_cnn, small_models
    from .tflite_models import one_operator

    models = [one_operator(*case.values[:4], **case.values[4]) for case in CASES]
    models += [model.SerializeToString() for model in (small_cnn(), *small_models()) * 8]
    trained = sorted(SHARED.glob("models/*.tflite"))
    return models + [path.read_bytes() for path in trained if path.stat().st_size < 30_000]


def main(kind, first, count):
    kinds = {"operators": (some_cases, operator_trial), "models": (some_models, model_trial)}
    kinds["cl"] = some_cases, partial(operator_trial, on_cl=True)
    pool, trial = kinds[kind]
    originals, outcomes = pool(first // 1000), Counter()
    resource.setrlimit(resource.RLIMIT_DATA, (BYTES, BYTES))
    faulthandler.enable()
    for number in range(first, first + count):
        print(number, file=sys.stderr, end=" ", flush=True)
        faulthandler.dump_traceback_later(SECONDS, exit=True)
        rng = random.Random(number)
        try:
            outcomes[trial(rng.choice(originals), rng)] += 1
        except (OpslibError, MemoryError):
            outcomes["refused"] += 1
        except Exception:
            outcomes["FAULT"] += 1
            print(f"FAULT with seed {number}:\n{traceback.format_exc()}", flush=True)
    faulthandler.cancel_dump_traceback_later()
    print(dict(outcomes))


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
