import os

import pytest
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

from opslib import DeviceError, cl, cpu
from opslib.cpu import _backend
from .support.machines import EAGER

settings.register_profile(
    "quick",
    max_examples=4,
    derandomize=True,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile(
    "long", settings.get_profile("quick"), max_examples=400, derandomize=False
)
settings.register_profile("all", settings.get_profile("quick"), max_examples=12)


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="run every test, not just the quick tier")


def pytest_configure(config):
    tier = "all" if config.getoption("--all") else "quick"
    settings.load_profile(config.getoption("--hypothesis-profile") or tier)
    if settings().derandomize:
        # Hypothesis also draws the literals of whichever modules happen to be imported, so the
        # examples would change with every edit, and with the tests that a worker ran before.
        providers._get_local_constants = lambda: providers._local_constants


def pytest_collection_modifyitems(config, items):
    """The quick tier leaves out slow tests, and every CPU target but the best."""
    # A worker that runs out of tests steals from another's end, so the long ones go first.
    items.sort(key=lambda item: item.path.name != "test_properties.py")
    if config.getoption("--all"):
        return
    quick, others = [], []
    for item in items:
        values = item.callspec.params.values() if hasattr(item, "callspec") else ()
        is_lesser = any(isinstance(x, str) and x in cpu.targets()[:-1] for x in values)
        (others if is_lesser or item.get_closest_marker("slow") else quick).append(item)
    config.hook.pytest_deselected(items=others)
    items[:] = quick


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


# PoCL builds programs so slowly that the quick tier leaves most of OpenCL to the property suite.
@pytest.fixture(params=["cpu", pytest.param("cl", marks=pytest.mark.slow)])
def backend(request):
    return request.getfixturevalue("cl_backend") if request.param == "cl" else cpu.Backend()


@pytest.fixture
def eager_threads(monkeypatch):
    """Shares even the smallest step among threads."""
    monkeypatch.setattr(_backend, "host_machine", lambda _: EAGER)
