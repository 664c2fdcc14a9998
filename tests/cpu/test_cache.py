"""Whatever happens to the code cache, it only costs a compilation."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from opslib import cpu
from opslib.cpu._codegen import cache
from ..support.helpers import ROOT, python

COUNT_COMPILATIONS = """
    import sys
    exec(sys.argv[1])
    import numpy as np
    from opslib import TensorInfo, cpu, ops
    from opslib.cpu._codegen import compiler

    compiled, build = [], compiler.build_module
    compiler.build_module = lambda *arguments: compiled.append(1) or build(*arguments)
    x = np.float32([-1, 2])
    assert cpu.configure(ops.Activation("relu"), src=TensorInfo.of(x))(src=x).tolist() == [0, 2]
    print(len(compiled))
"""


def compilations(folder, first=""):
    """Of the kernel and of the scheduler, in a new process."""
    return int(python(COUNT_COMPILATIONS, first, OPSLIB_CACHE_DIR=folder))


@pytest.fixture
def warm(tmp_path):
    assert compilations(tmp_path / "cache") == 2
    return tmp_path / "cache"


def flip_a_bit(entry, other):
    content = bytearray(entry.read_bytes())
    content[len(content) // 2] ^= 1
    entry.write_bytes(content)


@pytest.mark.slow
@pytest.mark.parametrize(
    "damage",
    [
        pytest.param(lambda entry, other: entry.write_bytes(b""), id="empty"),
        pytest.param(lambda entry, other: os.truncate(entry, 99), id="truncated"),
        pytest.param(flip_a_bit, id="corrupt"),
        pytest.param(lambda entry, other: shutil.copy(other, entry), id="another entry"),
        pytest.param(lambda entry, other: entry.chmod(0o666), id="open to others"),
    ],
)
def test_a_damaged_entry_is_replaced(warm, damage):
    damage(*(warm / "cpu").iterdir())
    assert (compilations(warm), compilations(warm)) == (1, 0)


def test_it_is_private_and_distrusts_other_users(warm):
    assert all(path.stat().st_mode & 0o077 == 0 for path in warm.rglob("*"))
    assert compilations(warm, "import os; user = os.geteuid(); os.geteuid = lambda: user + 1") == 2


def test_it_can_be_moved_and_cleared(warm):
    moved = warm.rename(warm.with_name("else where"))
    assert compilations(moved) == 0
    shutil.rmtree(moved)
    assert (compilations(moved), compilations(moved)) == (2, 0)


def test_a_full_disk(tmp_path):
    full = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (99, 99))"
    assert compilations(tmp_path, f"sys.dont_write_bytecode = True; {full}") == 2
    assert list((tmp_path / "cpu").iterdir()) == []


def test_a_folder_that_cannot_be_written(warm):
    entry, _ = (warm / "cpu").iterdir()
    assert compilations(entry / "not a folder") == 2
    entry.unlink()
    (warm / "cpu").chmod(0o500)
    # That mode does not stop root, so the refusal is also made by hand.
    refuse = "import os\ndef mkdir(*_, **__): raise PermissionError\nos.mkdir = mkdir"
    assert (compilations(warm, refuse), compilations(warm, refuse)) == (1, 1)


def test_processes_that_start_cold_together(tmp_path):
    with ThreadPoolExecutor(6) as starter:
        assert max(starter.map(compilations, [tmp_path / "new"] * 6)) == 2
    assert len(list((tmp_path / "new/cpu").iterdir())) == 2
    assert compilations(tmp_path / "new") == 0


def test_an_edited_generator_compiles_again(warm, tmp_path):
    shutil.copytree(ROOT / "opslib", tmp_path / "copy/opslib")
    use_copy = f"sys.path.insert(0, {str(tmp_path / 'copy')!r})"
    assert compilations(warm, use_copy) == 0
    with (tmp_path / "copy/opslib/cpu/_codegen/values.py").open("a") as source:
        source.write("# An edit.\n")
    assert compilations(warm, use_copy) == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    "edited", ["cpu/_kernels/products/gemm/tiling.py", "interop/onnx/new/file.py"]
)
def test_the_key_covers_every_file_of_a_zipped_package(edited, tmp_path):
    copy = shutil.copytree(ROOT / "opslib", tmp_path / "copy/opslib")
    counts = []
    for release in ("first", "same", "edited"):
        if release == "edited":
            (copy / edited).parent.mkdir(exist_ok=True)
            with (copy / edited).open("a") as source:
                source.write("# An edit.\n")
        archive = shutil.make_archive(tmp_path / release, "zip", copy.parent)
        counts.append(compilations(tmp_path / "cache", f"sys.path.insert(0, {archive!r})"))
    assert counts == [2, 0, 2]


@pytest.mark.skipif(len(cpu.targets()) < 2, reason="needs a CPU with two targets")
def test_another_cpu_compiles_its_own_kernel(warm):
    weaker = "from opslib.cpu._codegen import target as t; f = t.host_features(); "
    weaker += "t.host_features = lambda: {**f, 'avx2': False, 'dotprod': False}"
    assert compilations(warm, weaker) == 1


def test_writing_keeps_it_within_its_size(tmp_path, monkeypatch):
    monkeypatch.setenv("OPSLIB_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cache, "MAX_BYTES", 3500)
    for n in (1, 2, 3, 4, 5, 0):
        cache.write(f"{n:02}" * 32, bytes(1000))
    assert len(list(cache.folder().iterdir())) == 3


def test_a_user_without_a_home_folder(tmp_path):
    code = """
        import os, pwd, sys
        import numpy as np
        from opslib import TensorInfo, cpu, ops

        for name in ("HOME", "XDG_CACHE_HOME", "OPSLIB_CACHE_DIR"):
            os.environ.pop(name, None)
        pwd.getpwuid = {}.__getitem__
        os.chdir(sys.argv[1])
        x = np.float32([-2])
        print(cpu.configure(ops.Activation("abs"), src=TensorInfo.of(x))(src=x))
    """
    assert python(code, tmp_path) == "[2.]\n"
    assert list(tmp_path.iterdir()) == []
