"""GELU from tables: on AVX-512, and on any CPU with models of the special instructions."""

import math

import numpy as np
import pytest

from opslib import cpu, ops, reference, testing
from opslib._core.tensor_info import FLOAT32
from opslib.cpu._codegen import Ptr, Strip, Vec, avx512, cache, gelu, minimum, where
from opslib.cpu._codegen.elementary import power
from opslib.cpu._codegen.shuffles import gather
from ..support.helpers import noise, run

GELU = ops.Activation("gelu")


def look_up(table, indices):
    memory = Ptr.on_stack(FLOAT32, table.lanes)
    memory.store(Strip.whole(0, table.lanes), table)
    return gather(memory, indices & table.lanes - 1)


MODELS = {
    "size_at_most": lambda x, bound: minimum(abs(x), bound),
    "beyond_half": lambda x: x - (x * 2).intrinsic("roundeven") * 0.5,
    "fraction": lambda x: where(abs(x) < math.inf, x - x.intrinsic("floor"), 0),
    "scaled": lambda x, n: x * power(Vec.full(2, FLOAT32, n.lanes), n.intrinsic("floor")),
    "look_up": look_up,
}


@pytest.fixture(params=["modelled", "avx512"])
def backend(request, monkeypatch):
    monkeypatch.setattr(gelu, "_tables_pay", lambda: True)
    monkeypatch.setattr(cache, "_GENERATOR", cache._GENERATOR + f"{request.param} tables".encode())
    if request.param == "avx512":
        if "avx512" not in cpu.targets():
            pytest.skip("this CPU has no AVX-512")
        return cpu.Backend(target="avx512")
    for name, model in MODELS.items():
        monkeypatch.setattr(avx512, name, model)
    return cpu.Backend()


def test_every_piece_is_accurate_up_to_its_edges(backend):
    edges = np.arange(-12.5, 14, 0.25, dtype=np.float32)
    beside = [np.nextafter(edges, np.float32(end)) for end in (-np.inf, np.inf)]
    x = np.concatenate([edges, *beside, np.linspace(-12.7499, 14, 400_001, dtype=np.float32)])
    expected = reference.run(GELU, {"src": x})["dst"]
    np.testing.assert_allclose(run(backend, GELU, src=x), expected, rtol=6e-6, atol=1e-44)


def test_values_beyond_the_tables(backend):
    x = np.array([-np.inf, -3e38, -16, -12.75, 0, 12.75, 16, 3e38, np.inf, np.nan], np.float32)
    expected = np.array([np.nan, 0, 0, 0, 0, 12.75, 16, 3e38, np.inf, np.nan], np.float32)
    np.testing.assert_array_equal(run(backend, GELU, src=x), expected)


@pytest.mark.parametrize("width", [1, 3, 8, 17, 50])
def test_an_element_gives_the_same_in_vectors_of_any_width(width, backend):
    x = 3 * noise(400)
    whole = run(backend, GELU, src=x)
    np.testing.assert_array_equal(run(backend, GELU, src=x[:width]), whole[:width])
    layer = ops.FullyConnected(activation="gelu")
    case = testing.Case(layer, {"src": noise(9, 5), "weights": noise(width, 5)})
    testing.check_kernel(backend.configure(layer, **case.infos), case)


def test_the_property_suite(backend):
    testing.check_backend(backend, ops.Activation, dtypes=["float32", "float16"])
