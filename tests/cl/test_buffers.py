"""Bare OpenCL buffers in packs."""

import numpy as np
import pyopencl
import pyopencl.array
import pytest
from numpy.testing import assert_array_equal

from opslib import Dim, PackError, TensorInfo, TensorPack, cpu, ops
from ..support.helpers import floats, noise

X, RELU = noise(3, 5), ops.Activation("relu")


def uploaded(backend, x):
    flags = pyopencl.mem_flags.READ_WRITE | pyopencl.mem_flags.COPY_HOST_PTR
    return pyopencl.Buffer(backend.queue.context, flags, hostbuf=x)


def downloaded(backend, buffer, like):
    pyopencl.enqueue_copy(backend.queue, result := np.empty_like(like), buffer)
    return result


def test_a_buffer_takes_the_shape_and_type_of_its_slot(cl_backend):
    kernel, buffer = cl_backend.configure(RELU, src=floats(2, 5)), uploaded(cl_backend, X)
    assert_array_equal(kernel(src=buffer).get(), X[:2].clip(0))
    assert_array_equal(kernel(kernel.prepare(src=buffer)), X[:2].clip(0))
    pack = TensorPack(src=buffer, dst=buffer, workspace=uploaded(cl_backend, noise(99)))
    for _ in range(2):
        kernel.run_op(pack).wait()
    assert_array_equal(downloaded(cl_backend, buffer, X), [*X[:2].clip(0), X[2]])


def test_strides_and_dims_that_another_slot_tells(cl_backend):
    info = TensorInfo((Dim("n", max=3), 2), "float32", strides=(20, -4))
    kernel, y = cl_backend.configure(RELU, src=info), np.empty((2, 2), np.float32)
    kernel.run_op({"src": uploaded(cl_backend, X), "dst": y})
    assert_array_equal(y, X[:2, 1::-1].clip(0))
    with pytest.raises(PackError, match="bare buffer, which cannot tell 'n'"):
        kernel(src=uploaded(cl_backend, X))


def test_refusals(cl_backend):
    buffer = uploaded(cl_backend, X)
    with pytest.raises(PackError, match="at least 80 bytes, got a buffer of 60"):
        cl_backend.configure(RELU, src=floats(4, 5))(src=buffer)
    with pytest.raises(PackError, match="overlaps 'src'"):
        cl_backend.configure(ops.Permute((1, 0)), src=floats(3, 5))(src=buffer, dst=buffer)
    with pytest.raises(PackError, match="is on an OpenCL device"):
        cpu.configure(RELU, src=floats(3, 5))(src=buffer)
