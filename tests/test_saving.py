"""A save that fails leaves the earlier file whole, on every kind of path. No save is refused that Lightning's takes."""

import contextlib
import errno
import io
import os
import resource
import signal
import stat
import threading
from pathlib import Path
from typing import ClassVar

from support.harness import assert_identical, wide_mlp

import fsspec
import pytest
import torch
from fsspec.spec import AbstractBufferedFile, AbstractFileSystem

pytestmark = pytest.mark.cpu


class InPlace(AbstractFileSystem):
    """A server with no rename and no transaction. Each write lands at once, until the planted failure comes."""

    protocol, cachable = "inplace", False
    files: ClassVar[dict] = {}
    failure = None  # raised once, when a file passes 10,000 bytes

    def info(self, path, **_):
        if (path := self._strip_protocol(path)) not in self.files:
            raise FileNotFoundError(path)
        return dict(name=path, type="file", size=len(self.files[path]))

    def rm_file(self, path):
        del self.files[path]

    def _open(self, path, mode="rb", **_):
        if mode == "rb":
            return io.BytesIO(self.files[self.info(path)["name"]])
        return self._writer(path)

    def _writer(self, path):
        class Writer(io.BytesIO):
            def write(file, data):
                fail_once(file.tell() + len(data))
                count = super().write(data)
                self.files[path] = file.getvalue()
                return count

        self.files[path] = b""
        return Writer()


def fail_once(size):
    if size > 10_000 and (failure := InPlace.failure) is not None:
        InPlace.failure = None
        raise failure


class ObjectStore(InPlace):
    """As S3: an upload goes in blocks, and closing the file completes it."""

    protocol = "s3"

    def _writer(self, path):
        class Upload(AbstractBufferedFile):
            sent = b""

            def _upload_chunk(file, final=False):
                file.sent += file.buffer.getvalue()
                fail_once(len(file.sent))
                if final:
                    self.files[path] = file.sent

        return Upload(self, path, "wb", block_size=4096)


@pytest.fixture(autouse=True)
def _file_systems():
    for kind in (InPlace, ObjectStore):
        fsspec.register_implementation(kind.protocol, kind, clobber=True)
    yield
    InPlace.files.clear()
    fsspec.filesystem("memory").store.clear()


ON_DISK = ["{}/a.ckpt", "file://{}/a.ckpt", "filecache::file://{}/a.ckpt", "simplecache::file://{}/a.ckpt"]
ON_SERVERS = ["inplace://runs/a.ckpt", "s3://runs/a.ckpt", "simplecache::s3://runs/a.ckpt"]


def refuse(number):
    def refusing(*_, **__):
        raise OSError(number, os.strerror(number))

    return refusing


@pytest.fixture(params=["renames", "cannot rename"])
def mount(request, monkeypatch):
    for name in ("rename", "replace") if request.param == "cannot rename" else ():
        monkeypatch.setattr(os, name, refuse(errno.ENOSYS))


@pytest.fixture
def run(host):
    return host.fit("bf16-true", host.module(wide_mlp), 1)


def contents(url):
    with fsspec.open(url.split("::")[-1]) as file:
        return file.read()


@contextlib.contextmanager
def leaves_the_earlier_file(run, url, error):
    run.trainer.save_checkpoint(url)
    earlier = contents(url)
    run.module.on_save_checkpoint = lambda saved: saved.update(more=torch.zeros(50_000))
    with pytest.raises(error) as raised:
        yield
    assert contents(url) == earlier and os.listdir() in ([], ["a.ckpt"]) and len(InPlace.files) <= 1
    assert not isinstance(raised.value, OSError) or raised.value.errno in (errno.ENOSPC, errno.EFBIG)


class Raises:
    def __init__(self, error):
        self.error = error

    def __reduce__(self):
        raise self.error


@pytest.mark.usefixtures("mount")
@pytest.mark.parametrize("error", [TypeError, KeyboardInterrupt])
@pytest.mark.parametrize("url", [*ON_DISK, *ON_SERVERS, "memory://runs/a.ckpt", "filecache::memory://runs/a.ckpt"])
def test_an_error_or_ctrl_c_while_the_checkpoint_is_pickled(run, tmp_path, url, error):
    with leaves_the_earlier_file(run, url := url.format(tmp_path), error):
        run.module.on_save_checkpoint = lambda saved: saved.update(own=Raises(error))
        run.trainer.save_checkpoint(url)


@contextlib.contextmanager
def files_of_at_most(size):
    handler, limits = signal.signal(signal.SIGXFSZ, signal.SIG_IGN), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.usefixtures("mount")
@pytest.mark.parametrize("url", ON_DISK)
def test_a_full_disk_is_an_os_error(run, tmp_path, url):
    with leaves_the_earlier_file(run, url := url.format(tmp_path), OSError), files_of_at_most(150_000):
        run.trainer.save_checkpoint(url)


@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, "No space left"), KeyboardInterrupt()], ids=repr)
@pytest.mark.parametrize("url", ON_SERVERS)
def test_a_failure_in_the_middle_of_the_transfer(run, url, failure):
    with leaves_the_earlier_file(run, url, type(failure)):
        InPlace.failure = failure
        run.trainer.save_checkpoint(url)


def test_a_full_disk_that_shows_only_when_the_file_is_synced(run, monkeypatch):
    with leaves_the_earlier_file(run, "a.ckpt", OSError):
        monkeypatch.setattr(os, "fsync", refuse(errno.ENOSPC))
        run.trainer.save_checkpoint("a.ckpt")


def test_a_first_save_that_fails_leaves_no_file(run):
    InPlace.failure = KeyboardInterrupt()
    with pytest.raises(KeyboardInterrupt):
        run.trainer.save_checkpoint("inplace://runs/a.ckpt")
    assert not InPlace.files


def test_a_mount_that_cannot_rename(run, monkeypatch):
    for name in ("rename", "replace"):
        monkeypatch.setattr(os, name, refuse(errno.ENOSYS))
    for _ in range(2):
        run.trainer.save_checkpoint("a.ckpt")
        assert_identical(dict(torch.load("a.ckpt", weights_only=True)["state_dict"]), run.weights)
    assert os.listdir() == ["a.ckpt"]


@pytest.mark.parametrize("url", [*ON_DISK, *ON_SERVERS, "filecache::memory://runs/a.ckpt"])
def test_a_later_save_is_what_the_same_path_then_gives(run, tmp_path, url):
    """Also through a cache, which has seen the earlier file."""
    for number in range(2):
        run.module.on_save_checkpoint = lambda saved, number=number: saved.update(number=number)
        run.trainer.save_checkpoint(url.format(tmp_path))
        with fsspec.open(url.format(tmp_path)) as file:
            saved = torch.load(file, weights_only=True)
        assert saved["number"] == number and os.listdir() in ([], ["a.ckpt"])
        assert_identical(dict(saved["state_dict"]), run.weights)


def test_a_mount_that_cannot_sync_and_a_folder_that_takes_no_new_file(run, monkeypatch):
    def open_only_that_file(path, *args, real=open, **kwargs):
        return refuse(errno.EACCES)() if str(path).endswith(".partial") else real(path, *args, **kwargs)

    for owner, name, fault in (("os", "fsync", refuse(errno.EINVAL)), ("builtins", "open", open_only_that_file)):
        Path("a.ckpt").write_text("earlier")
        monkeypatch.setattr(f"{owner}.{name}", fault)
        run.trainer.save_checkpoint("a.ckpt")
        assert_identical(dict(torch.load("a.ckpt", weights_only=True)["state_dict"]), run.weights)


def test_a_link_is_replaced_and_a_pipe_is_written(run):
    Path("best.ckpt").write_text("best")
    os.symlink("best.ckpt", "last.ckpt")
    run.trainer.save_checkpoint("last.ckpt")
    assert Path("best.ckpt").read_text() == "best"

    os.mkfifo("pipe")
    received = []
    (reader := threading.Thread(target=lambda: received.append(Path("pipe").read_bytes()))).start()
    run.trainer.save_checkpoint("pipe")
    reader.join()
    assert received == [Path("last.ckpt").read_bytes()] and stat.S_ISFIFO(os.stat("pipe").st_mode)
