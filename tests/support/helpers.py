"""Short forms that the tests share."""

import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest

from opslib import QuantizationInfo, TensorInfo

ROOT = Path(__file__).parents[2]
SHARED = ROOT.parent / "shared"


def floats(*shape):
    return TensorInfo(shape, "float32")


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


class Quantized:
    """Stored integers together with their quantization."""

    def __init__(self, values, dtype, scale=1, zero_point=0):
        self.array = np.array(values, dtype)
        self.info = TensorInfo.of(self.array, QuantizationInfo(scale, zero_point))


def described(**tensors):
    """Arrays and infos by slot, from arrays, `Quantized` values and lists of float32."""
    arrays, infos = {}, {}
    for slot, value in tensors.items():
        if isinstance(value, Quantized):
            arrays[slot], infos[slot] = value.array, value.info
        else:
            arrays[slot] = value if isinstance(value, np.ndarray) else np.array(value, np.float32)
            infos[slot] = TensorInfo.of(arrays[slot])
    return arrays, infos


def run(backend, op, dst=None, **tensors):
    arrays, infos = described(**tensors)
    return backend.configure(op, **infos, dst=dst)(**arrays)


def python(code, *arguments, **environment):
    """Runs code, or a script of this project, in a new interpreter. Gives what it printed."""
    source = [str(code)] if isinstance(code, Path) else ["-c", textwrap.dedent(code)]
    done = subprocess.run(
        [sys.executable, *source, *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=600,
        cwd=ROOT,
        env=os.environ | {name: str(value) for name, value in environment.items()},
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def program(name):
    """A tool's path. CI must have it."""
    if (path := shutil.which(name)) is None:
        assert not os.environ.get("CI"), f"{name} is missing"
        pytest.skip(f"needs {name}")
    return path


def shared_file(name):
    if not (path := SHARED / name).exists():
        pytest.skip(f"needs outside test data: ../shared/{name}")
    return path
