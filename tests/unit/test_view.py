import pytest

from archfit.compiling.step import Roots
from archfit.config.flag_paths import anchored, header_directories


@pytest.mark.parametrize(
    "written",
    [
        "-I@inc",
        "-isystem@inc",
        "-isystem=@inc",
        "-iquote @inc",
        "--pre-include=@v.map",
        "-Wl,-z,now,--version-script=@v.map",
        "-Wl,--version-script,@v.map,-L@inc",
        "-Wl,-rpath,inc",
        "-Iabsent -I/usr/include -DNAME=inc",
    ],
)
def test_paths_start_at_the_root_and_cache_keys_do_not_name_it(tmp_path, written):
    (tmp_path / "inc").mkdir()
    (tmp_path / "v.map").touch()
    flags = anchored(tmp_path, written.replace("@", "").split())
    assert flags == written.replace("@", f"{tmp_path}/").split()
    if not written.startswith("-Wl"):  # a link with flags of its own is not cached
        hidden = list(map(Roots({"project": tmp_path}).hide, flags))
        assert hidden == written.replace("@", "/archfit/project/").split()


def test_only_the_projects_header_directories_count(tmp_path):
    flags = ["-Ia", "-O2", "-isystem", "b", "-I/usr/include", "-include", "c.h", "-Ld"]
    assert header_directories(tmp_path, flags) == [tmp_path / "a", tmp_path / "b"]
