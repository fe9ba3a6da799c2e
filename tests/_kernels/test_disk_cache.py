"""The cache of compiled kernels, filled by the real NVRTC."""

import os
import shutil
import subprocess
import sys
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from precision_plugin._kernels import choice, disk_cache

pytestmark = [pytest.mark.build, pytest.mark.skipif(sys.platform != "linux", reason="needs NVRTC")]


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv(disk_cache.VARIABLE, str(tmp_path / "a cache é"))
    return tmp_path / "a cache é"


def image(kernel="SumRows", architecture=90, extension=None):
    from precision_plugin._kernels import nvrtc

    return nvrtc.image(extension or choice.extension(), [kernel], architecture)


def test_an_entry_is_used_again_only_for_the_same_source_and_architecture(cache):
    first = image()
    (entry,) = cache.iterdir()
    written = entry.stat().st_ino
    assert image() == first and first.startswith(b"\x7fELF") and entry.stat().st_ino == written
    shutil.copytree(Path(choice.extension().__file__).with_name("csrc"), "csrc")
    Path("csrc/kernels.h").write_text(Path("csrc/kernels.h").read_text().replace("a.squares + b.squares", "a.squares"))
    edited = types.SimpleNamespace(__file__="./_native.so", SIZES=choice.extension().SIZES)
    assert len({first, image("SumChunks"), image(architecture=80), image(extension=edited)}) == 4
    assert len(list(cache.iterdir())) == 4


def test_each_version_of_nvrtc_has_its_own_entry(cache):
    image()
    code = """import ctypes, importlib.metadata as m
ctypes.CDLL(str(next(f for f in m.files("nvidia-cuda-nvrtc-cu12") if f.name == "libnvrtc.so.12").locate()))
from precision_plugin._kernels import choice, nvrtc
nvrtc.image(choice.extension(), ["SumRows"], 90)"""
    subprocess.run([sys.executable, "-c", code], check=True, env={**os.environ, "PYTHONPATH": f"{sys.prefix}/cuda-12"})
    assert len(list(cache.iterdir())) == 2


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-9], lambda b: b[:99] + b"?" + b[100:], bytes.lower])
def test_a_damaged_entry_is_replaced(cache, damage):
    expected = image()
    (entry,) = cache.iterdir()
    whole = entry.read_bytes()
    entry.write_bytes(damage(whole))
    assert image() == expected and entry.read_bytes() == whole


@pytest.mark.parametrize("obstacle", ["read-only", "a file", "the entry is a folder"])
def test_a_cache_that_cannot_be_written_stops_nothing(cache, monkeypatch, obstacle):
    expected = image()
    (entry,) = cache.iterdir()
    entry.unlink()
    if obstacle == "read-only":
        monkeypatch.setenv(disk_cache.VARIABLE, "/proc/self")  # which it is for root too
    elif obstacle == "a file":
        cache.rmdir()
        cache.touch()
    else:
        entry.mkdir()
    assert image() == expected
    assert not cache.is_dir() or list(cache.iterdir()) in ([], [entry])


def test_eight_processes_that_start_together_all_get_whole_entries(cache):
    code = f"""import runpy
fetch = runpy.run_path({disk_cache.__file__!r})["fetch"]
for key in range(40):
    assert fetch(key, lambda: bytes([key]) * 500_000) == bytes([key]) * 500_000"""
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda _: subprocess.call([sys.executable, "-c", code]), range(8))) == [0] * 8
    assert [entry.stat().st_size for entry in cache.iterdir()] == [500_032] * 40
