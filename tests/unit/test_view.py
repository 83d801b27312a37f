"""Tests the paths that compilers see in the view, and the choice of a build folder."""

import errno
import os
from pathlib import Path

import pytest

from archfit.compiling.build_folder import claim_folder
from archfit.compiling.commands import compile_step
from archfit.compiling.view import open_view
from archfit.planning.units import units_of
from archfit.support.errors import ArchfitError
from support import fakes
from support.projects import write_files

HOPPER = {"archs": "9.0"}


@pytest.mark.parametrize(
    ("written", "passed"),
    [
        ("-I@/inc -isystem @/inc -isystem=@/inc", "-Iinc -isystem inc -isystem=inc"),
        ("-include @/a.h -I/usr/include -Iinc", "-include a.h -I/usr/include -Iinc"),
        ("-DHOME=@/inc -D VERSION", "-DHOME=@/inc -D VERSION"),
    ],
)
def test_only_header_paths_lose_the_checkouts_name(project, written, passed):
    (project / "VERSION").touch()
    plan = fakes.plan(project, HOPPER, {"CXXFLAGS": written.replace("@", str(project))})
    command = " ".join(compile_step(plan, units_of(plan)[0]).command)
    assert passed.replace("@", str(project)) in command


def test_relative_paths_mean_what_they_do_from_the_root(project, tmp_path):
    write_files(tmp_path, {"common/v.h": "beside", "demo/inc/a.h": "inside"})
    with open_view(fakes.plan(project, HOPPER), tmp_path / "build") as view:
        names = ("../common/v.h", "inc/a.h", "../demo/inc/../../common/v.h")
        assert [Path(view.path(name)).read_text() for name in names] == [
            "beside",
            "inside",
            "beside",
        ]
        assert view.reveal("-I.archfit/torch/include") == "-I/site/torch/include"
    assert not view.directory.exists() and (tmp_path / "common/v.h").is_file()


@pytest.mark.parametrize("character", ["'", ",", "$"])
def test_a_character_that_nvcc_cannot_take_is_named(project, edit, character):
    edit("sources =", f'include-dirs = ["a{character}b"]\nsources =')
    plan = fakes.plan(project, HOPPER)
    with pytest.raises(ArchfitError) as refusal:
        compile_step(plan, units_of(plan)[1])
    assert f"the {character!r} in a{character}b" in str(refusal.value)


@pytest.mark.parametrize("locks", ["work", "are absent", "hold on one host only"])
def test_builds_that_run_together_get_a_folder_each(tmp_path, monkeypatch, locks):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "no locks")

    if locks != "work":
        monkeypatch.setattr("fcntl.flock", refuse if locks == "are absent" else lambda *_: None)
    with claim_folder(tmp_path / "b") as first:
        (first / "objects" / "mine").touch()
        if locks == "hold on one host only":
            monkeypatch.setattr("socket.gethostname", lambda: "another node")
        with claim_folder(tmp_path / "b") as second:
            assert (first.name, second.name) == ("b", "b-2")
        assert os.listdir(first / "objects") == ["mine"]
    with claim_folder(tmp_path / "b") as again:
        assert again == first and os.listdir(first / "objects") == []
