"""Compiled code on disk: it is reused, and whatever is wrong with it costs a compile and nothing else."""

import os
import stat

import pytest
import torch

from support.backends import device_for, needs_vectors
from topkern._vector import Array, CpuFunction, Launch, compiler

pytestmark = needs_vectors


@CpuFunction
def fill(out: Array, *, value: int):
    out[0] = value


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TOPKERN_CACHE_DIR", str(tmp_path))
    return tmp_path / "cpu"


@pytest.fixture
def compiles(folder, monkeypatch):
    """Runs the kernel as a new process would, and tells whether that compiled it."""
    seen, optimised = [], compiler._optimised
    monkeypatch.setattr(compiler, "_optimised", lambda *key: seen.append(key) or optimised(*key))

    def run(value=7, arch="host"):
        seen.clear()
        monkeypatch.setattr(compiler, "_loaded", {})
        Launch(fill, device_for("cpu", arch), [out := torch.zeros(1)], work=0, value=value)(out)
        assert out.item() == value
        return bool(seen)

    return run


def test_code_is_kept_for_the_user_alone(folder, compiles):
    assert compiles() and not compiles()
    assert [stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.iterdir())] == [0o700, 0o600]


def test_the_key_holds_the_constants_the_cpu_the_source_and_llvmlite(compiles, monkeypatch):
    assert (
        compiles() and compiles(value=8) and compiles(arch="neon" if device_for("cpu").vectors.lanes > 4 else "avx512")
    )
    monkeypatch.setattr(fill, "sources", fill.sources + "#")
    assert compiles()
    monkeypatch.setattr("llvmlite.__version__", "9.9")
    assert compiles() and not compiles()


def test_a_kernel_s_source_includes_the_language_and_its_helpers():
    from topkern._ops.moe.cpu_moe import layer

    assert all(f"def {name}(" in layer.sources for name in ("multiply_few", "exp", "_write_functions"))


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-100], lambda data: data[:200] + b"\xcc" * 8 + data[208:]]
)
def test_a_torn_file_is_replaced(folder, compiles, damage):
    compiles()
    (file,) = folder.iterdir()
    file.write_bytes(damage(file.read_bytes()))
    assert compiles() and not compiles()


def test_another_kernel_s_file_is_not_run(folder, compiles):
    compiles(value=1), compiles(value=2)
    first, second = folder.iterdir()
    first.write_bytes(second.read_bytes())
    assert compiles(value=1) != compiles(value=2)


def test_nothing_is_taken_from_where_others_can_write(folder, compiles, monkeypatch):
    compiles()
    (file,) = folder.iterdir()
    file.chmod(0o666)
    assert compiles() and not compiles()
    folder.chmod(0o770)
    assert compiles() and compiles()
    folder.chmod(0o700)
    monkeypatch.setattr(os, "geteuid", lambda: folder.stat().st_uid + 1)
    assert compiles() and compiles()


def test_a_cache_that_cannot_be_written(folder, compiles, monkeypatch):
    folder.write_text("a file in the folder's place")
    assert compiles() and compiles()
    folder.unlink()

    def refuse(*paths):
        raise OSError("Read-only file system")

    monkeypatch.setattr(os, "replace", refuse)
    assert compiles() and compiles() and not list(folder.iterdir())
