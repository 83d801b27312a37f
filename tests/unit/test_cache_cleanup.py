"""Tests trimming the local cache, and the `archfit cache` command."""

import os

from archfit.compiling.cache.entries import Cache
from support.shell import archfit


def test_the_least_recently_used_objects_go_first(tmp_path):
    store = Cache(tmp_path)
    keys = [("tuning", "a"), ("objects", "b"), ("objects", "c"), ("objects", "d")]
    for age, (kind, key) in enumerate(keys):
        store.put(kind, key * 64, "v", {}, bytes(1000))
        ((path, _, _),) = store.entries(kind, key * 64)
        os.utime(path, (age, age))
    store.mark_used(next(store.entries("objects", "b" * 64)))
    store.trim(2500)
    assert [key for kind, key in keys if list(store.entries(kind, key * 64))] == ["a", "b"]


def test_info_and_clean_touch_only_what_is_archfits(tmp_path):
    Cache(tmp_path).put("objects", "a" * 64, "v", {}, bytes(2_000_000))
    (tmp_path / "notes.txt").write_text("mine")
    assert "objects  1        2.0" in archfit(
        "cache", "info", "--cache-dir", tmp_path, cwd=tmp_path
    )
    assert "freed 2.0 MB" in archfit("cache", "clean", "--cache-dir", tmp_path, cwd=tmp_path)
    assert [path.name for path in tmp_path.rglob("*") if path.is_file()] == ["notes.txt"]
