"""Tests that a large file's hash is reused between processes, but not after a write."""

import os

import pytest

from archfit.compiling.cache import file_digests
from archfit.compiling.cache.entries import Cache
from support.shell import wait_until


@pytest.mark.parametrize("is_old_enough", [False, True])
def test_a_write_that_keeps_the_size_and_the_mtime_is_seen(tmp_path, monkeypatch, is_old_enough):
    if is_old_enough:
        monkeypatch.setattr(file_digests, "_MIN_AGE_NS", -(10**9))
    cache, path, clock = Cache(tmp_path / "cache"), tmp_path / "libbig.so", tmp_path / "clock"

    def in_a_new_process():
        monkeypatch.setattr(file_digests, "_known", {})
        return file_digests.FileDigests(cache).of(str(path))

    path.write_bytes(bytes(9 << 20))
    first, before = in_a_new_process(), path.stat()
    assert in_a_new_process() == first and len(cache.files("digests")) == is_old_enough
    wait_until(lambda: clock.touch() or clock.stat().st_ctime_ns > before.st_ctime_ns)
    with path.open("r+b") as file:
        os.pwrite(file.fileno(), b"x", 5 << 20)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert in_a_new_process() != first
