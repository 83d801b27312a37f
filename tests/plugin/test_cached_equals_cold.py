"""After any changes, a build through the cache or the store equals a cold one, byte for byte.

`--seeds 100` searches further than CI does.
"""

import os
import random
import shutil

import pytest

from support.builds import build, script, wheel_of
from support.projects import extension, write_files, write_project
from support.shell import run

SOURCE = """
    #define NAMED_BY_A_MACRO <named.h>
    #include "../../common/shared.h"
    #include "rendered.h"
    #include <inner.h>
    #include <outer.h>
    #include <vendor.h>
    #include NAMED_BY_A_MACRO
    #if __has_include(<optional.h>)
    #define OPTIONAL 1
    #else
    #define OPTIONAL 0
    #endif
    int archived(), searched();
    extern const int values[] = {SHARED, INNER, OUTER, VENDOR, OPTIONAL, FLAG, WRAPPER, archived()};
    extern const int others[] = {NAMED, FORCED, OF_CXX, searched(), RENDERED};
    extern const char* const home = HOME;
    """
TEMPLATE = '#define RENDERED {% include "../common/number.j2" %}'


class World:
    """A project in a monorepo, and everything outside it that its binary depends on."""

    def __init__(self, root, seed, source):
        self.root, self.random, self.source = root, random.Random(seed), source
        self.checkout = root / "checkout"
        self.env = {"CPATH": f"{root}/early:{root}/late", "LIBRARY_PATH": f"{root}/lib3"}
        self.home = "nowhere"
        write_files(root, {"early/none": "", "lib1/none": "", "late/outer.h": "#define OUTER 0"})
        write_files(self.project, {source: SOURCE, "first/none": "", "rendered.h.j2": TEMPLATE})
        for change in (self.edit_header, self.edit_sibling, self.relink, self.swap_wrapper):
            change()
        for change in (self.edit_named, self.edit_forced, self.change_cxx, self.edit_helper):
            change()
        self.edit_response_file()
        self.rebuild_searched_library()
        self.rebuild_library("lib2")

    @property
    def project(self):
        return self.checkout / "python"

    def number(self):
        return self.random.randrange(1000)

    def define(self, path, name):
        """Keeps the file's time and size, as a checkout or an unpacked archive may."""
        write_files(path.parent, {path.name: f"#define {name} {self.number():4}\n"})
        os.utime(path, (0, 0))

    def toggle(self, path, name):
        path.unlink() if path.exists() else self.define(path, name)

    def edit_header(self):
        self.define(self.project / "include/inner.h", "INNER")

    def edit_sibling(self):
        self.define(self.checkout / "common/shared.h", "SHARED")

    def shadow_in_project(self):
        self.toggle(self.project / "first/inner.h", "INNER")

    def shadow_on_cpath(self):
        self.toggle(self.root / "early/outer.h", "OUTER")

    def install_optional_header(self):
        self.toggle(self.root / "late/optional.h", "UNUSED")

    def relink(self):
        version = self.root / f"v{self.number()}"
        self.define(version / "vendor.h", "VENDOR")
        (self.root / "current").unlink(missing_ok=True)
        (self.root / "current").symlink_to(version)

    def swap_wrapper(self):
        script(self.root / "g++", f'exec g++ -DWRAPPER={self.number()} "$@"')

    def edit_response_file(self):
        (self.root / "flags.rsp").write_text(
            f"-DFLAG={self.number()} -O{self.number() % 3} -include {self.root}/forced.h"
        )

    def change_flags(self):
        self.env["CXXFLAGS"] = self.random.choice(
            ["", "-g", "-fno-inline", "-fstack-protector-all"]
        )

    def name_own_directory(self):
        self.home = self.project
        self.env["LDFLAGS"] = f"-Wl,-rpath,{self.project}"

    def rebuild_library(self, folder=None, name="archived"):
        folder = self.root / (folder or self.random.choice(["lib1", "lib2"]))
        write_files(folder, {"a.cpp": f"int {name}() {{ return {self.number()}; }}"})
        run("sh", "-c", f"g++ -fPIC -c a.cpp && ar rcsD lib{name}.a a.o", cwd=folder)

    def rebuild_searched_library(self):
        self.rebuild_library("lib3", "searched")

    def edit_named(self):
        self.define(self.root / "late/named.h", "NAMED")

    def edit_forced(self):
        self.define(self.root / "forced.h", "FORCED")

    def change_cxx(self):
        self.env["CXX"] = f"{self.root}/g++ -DOF_CXX={self.number()}"

    def edit_helper(self):
        """A template outside the project, which a rendered header includes."""
        write_files(self.checkout, {"common/number.j2": str(self.number())})

    def clone(self):
        clone = self.root / f"clone-{self.number()}-of-{len(self.checkout.name)}"
        shutil.copytree(self.checkout, clone, ignore=shutil.ignore_patterns("build", "dist"))
        self.checkout = clone
        self.edit_sibling()
        if self.home != "nowhere":
            self.name_own_directory()

    CHANGES = (
        edit_header,
        edit_sibling,
        shadow_in_project,
        shadow_on_cpath,
        install_optional_header,
        relink,
        swap_wrapper,
        edit_response_file,
        change_flags,
        name_own_directory,
        rebuild_library,
        rebuild_searched_library,
        edit_named,
        edit_forced,
        change_cxx,
        edit_helper,
        clone,
    )

    def wheel(self, cache, **more):
        root = self.root
        keys = f"""
            include-dirs = ["first", "include"]
            define-macros.HOME = '"{self.home}"'
            cxx-flags = ["-isystem", "{root}/current", "@{root}/flags.rsp"]
            nvcc-flags = ["-isystem", "{root}/current", "--options-file", "{root}/flags.rsp"]
            library-dirs = ["{root}/lib1", "{root}/lib2"]
            libraries = ["archived", ":libsearched.a"]
            """
        write_project(self.project, extension(f'"{self.source}", "rendered.h.j2"', keys))
        printed = build(self.project, self.env, archs="8.0", cache_dir=root / cache, **more)
        assert "not cached" not in printed
        return wheel_of(self.project).read_bytes(), printed


def compare(world, changes):
    """The store gets an entry for every state, so any that it wrongly takes is there to take."""
    store = world.root / "store"
    world.wheel("cache", wheel_store=store)
    for count, change in enumerate(changes, 1):
        change(world)
        cached, cold = world.wheel("cache", wheel_store=store)[0], world.wheel(f"cold-{count}")[0]
        is_equal = cached == cold
        assert is_equal, "stale after " + ", ".join(change.__name__ for change in changes[:count])
    # A cache or a store that keeps nothing would pass too.
    assert ": 0 steps ran" in world.wheel("cache")[1]
    assert "took demo._C from the store" in world.wheel("empty", wheel_store=store)[1]


def test_host_sources(tmp_path, sequence):
    world = World(tmp_path, sequence, "csrc/values.cpp")
    compare(world, world.random.sample(World.CHANGES, len(World.CHANGES)))


@pytest.mark.slow
def test_cuda_sources(tmp_path, sequence):
    world = World(tmp_path, sequence, "csrc/values.cu")
    compare(world, world.random.sample(World.CHANGES, 4))
