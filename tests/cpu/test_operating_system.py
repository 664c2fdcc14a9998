"""What is asked of Linux and macOS, with a stand-in for their C library."""

import ctypes
import os
import sys
from types import SimpleNamespace

import pytest

from opslib import cpu, ops
from opslib.cpu._codegen import compiler, operating_system, target
from ..support.helpers import floats


@pytest.fixture
def on_arm(monkeypatch):
    def targets_with(platform, **functions):
        monkeypatch.setattr(target, "host_architecture", lambda: "aarch64")
        monkeypatch.setattr(sys, "platform", platform)
        monkeypatch.setattr(ctypes, "CDLL", lambda _: SimpleNamespace(**functions))
        return target.host_targets.__wrapped__()

    return targets_with


def sysctl_of(values):
    def sysctlbyname(name, value, size, new, new_size):
        if name.decode() not in values:
            return -1
        value[0] = values[name.decode()]
        return 0

    return sysctlbyname


@pytest.mark.parametrize(
    ("hwcap", "hwcap2", "best"),
    [
        (0x8FF, 0, "neon"),
        (0x119FFF, 0, "neon_dot"),
        (0xCFFFFFFB, 0x13201, "neon_i8mm"),
        (0x119FFF, 0x6000, "neon_bf16"),
    ],
)
def test_linux_tells_the_features_of_arm(hwcap, hwcap2, best, on_arm):
    assert on_arm("linux", getauxval=lambda entry: {16: hwcap, 26: hwcap2}[entry])[-1] == best


@pytest.mark.parametrize(
    ("features", "best"), [(["DotProd"], "neon_dot"), (["DotProd", "I8MM", "BF16"], "neon_bf16")]
)
def test_macos_tells_features_and_caches(features, best, on_arm):
    values = {f"hw.optional.arm.FEAT_{name}": 1 for name in features}
    values |= {"hw.l1dcachesize": 2**16, "hw.l2cachesize": 2**22}
    assert on_arm("darwin", sysctlbyname=sysctl_of(values))[-1] == best
    assert operating_system.cache_sizes() == {1: 2**16, 2: 2**22}
    assert not operating_system.may_use_tiles()


def test_an_export_on_macos_is_mach_o_and_asks_sysctl(tmp_path, monkeypatch):
    kernel, triple_of = cpu.configure(ops.Softmax(), src=floats(3, 9)), compiler.triple_of
    apple = "arm64-apple-darwin24.0.0"
    monkeypatch.setattr(compiler, "triple_of", lambda x: apple if x.has_mmla else triple_of(x))
    cpu.export(kernel, tmp_path, target="neon_i8mm")
    code = (tmp_path / "kernel.o").read_bytes()
    assert code[:4] == bytes.fromhex("cffaedfe")
    assert b"_sysctlbyname" in code
    assert b"getauxval" not in code


@pytest.mark.skipif(sys.platform != "linux", reason="control groups are Linux's")
@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "max 100000"}, 8),
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "50000 100000"}, 1),
        ("4:cpu,cpuacct:/x", {"cpu/cpu.cfs_quota_us": "200", "cpu/cpu.cfs_period_us": "100"}, 2),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, 8),
        ("", {}, 8),
    ],
)
def test_threads_keep_to_a_containers_quota(groups, files, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8))
    paths = {f"sys/fs/cgroup/{name}": f"{text}\n" for name, text in files.items()}
    for name, text in (paths | {"proc/self/cgroup": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert operating_system.usable_cpus(tmp_path) == expected
