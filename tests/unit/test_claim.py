"""Tests the claims that decide which node builds what the store lacks."""

import errno
import sys
from pathlib import Path

import pytest

from archfit.store import claim
from archfit.store.entries import PackageFolder
from support.shell import PLUGIN, run


@pytest.fixture
def folder(tmp_path):
    return PackageFolder(tmp_path, "demo")


def test_a_claim_holds_until_its_owner_dies_or_falls_silent(folder, tmp_path, monkeypatch):
    owner, waiter, path = folder.claim("c"), folder.claim("c"), folder.path / "c"
    assert owner.try_to_take() and not waiter.try_to_take()
    owner.release()
    take = f"PackageFolder(Path({str(tmp_path)!r}), 'demo').claim('c').try_to_take()"
    run(
        sys.executable,
        "-c",
        f"from archfit.store.entries import *; {take}",
        env={"PYTHONPATH": PLUGIN},
    )
    assert path.exists() and waiter.try_to_take()
    waiter.release()

    path.write_text("elsewhere another-machine 1 token")
    assert not waiter.try_to_take() and waiter.holder == "elsewhere"
    monkeypatch.setattr(claim, "_ABANDONED_AFTER", 0)
    assert waiter.try_to_take()
    waiter.release()


@pytest.mark.parametrize("call", ["read_text", "stat", "open"])
def test_a_stale_handle_keeps_a_node_waiting(folder, monkeypatch, call):
    def stale(*_, **__):
        raise OSError(errno.ESTALE, "Stale file handle")

    owner, waiter = folder.claim("c"), folder.claim("c")
    assert owner.try_to_take()
    with monkeypatch.context() as patch:
        patch.setattr(Path, call, stale)
        assert not waiter.try_to_take()
    owner.release()
    assert waiter.try_to_take()
    waiter.release()
