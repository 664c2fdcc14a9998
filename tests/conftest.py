import os

import pytest
from hypothesis import HealthCheck, settings

from opslib import DeviceError, cl, cpu
from opslib.cpu import _backend
from .support.machines import EAGER

settings.register_profile(
    "quick",
    max_examples=20,
    derandomize=True,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile(
    "long", settings.get_profile("quick"), max_examples=400, derandomize=False
)
settings.load_profile("quick")

BACKENDS = {"cpu": cpu, "cl": cl}


@pytest.fixture(scope="session", autouse=True)
def private_code_cache(tmp_path_factory):
    """Keeps thousands of throwaway kernels out of the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        if "OPSLIB_CACHE_DIR" not in os.environ:
            patch.setenv("OPSLIB_CACHE_DIR", str(tmp_path_factory.mktemp("code-cache")))
        yield


@pytest.fixture(scope="session")
def cl_backend():
    try:
        return cl.Backend()
    except DeviceError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(str(error))


@pytest.fixture
def tensor_cores(cl_backend):
    if not cl_backend._device.has_tensor_cores:
        pytest.skip("needs an NVIDIA GPU of compute capability 8.0 or later")
    return cl_backend


@pytest.fixture(params=BACKENDS)
def backend(request):
    return request.getfixturevalue("cl_backend") if request.param == "cl" else cpu.Backend()


@pytest.fixture
def eager_threads(monkeypatch):
    """Shares even the smallest step among threads."""
    monkeypatch.setattr(_backend, "host_machine", lambda _: EAGER)
