"""Other people's packages, and nodes that install them."""

import sys
import tarfile
import zipfile

from support.projects import write_files
from support.shell import PLUGIN, REPOSITORY, Environment, archfit, run, start

HABITS = REPOSITORY / "tests" / "fixtures" / "habits"


def pack(source, index, name, version="1.0"):
    """An sdist, without running anything of it."""
    index.mkdir(exist_ok=True)
    info = write_files(index.parent / "info", {"PKG-INFO": f"Name: {name}\nVersion: {version}\n"})
    with tarfile.open(index / f"{name}-{version}.tar.gz", "w:gz") as archive:
        archive.add(source, f"{name}-{version}")
        archive.add(info / "PKG-INFO", f"{name}-{version}/PKG-INFO")


def committed(root):
    git = ("git", "-C", root, "-c", "user.name=test", "-c", "user.email=test@invalid")
    for command in (["init"], ["add", "."], ["commit", "-m", "Change"]):
        run(*git, *command)
    return root


def pure_wheel(index, name, version="1.0", requires=()):
    index.mkdir(exist_ok=True)
    info = f"{name}-{version}.dist-info"
    metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
    with zipfile.ZipFile(index / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{name}.py", f"VERSION = {version!r}")
        wheel.writestr(
            f"{info}/METADATA", metadata + "".join(f"Requires-Dist: {r}\n" for r in requires)
        )
        wheel.writestr(
            f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
        )
        wheel.writestr(f"{info}/RECORD", "")


def torch_package(root, modules, before="", arguments="", files=None, packages=()):
    """A setup.py that needs nothing but torch."""
    script = (
        "import os, setuptools\n"
        "from torch.utils.cpp_extension import BuildExtension, CppExtension, CUDAExtension\n"
        f"{before}\n"
        f"setuptools.setup(name={root.name!r}, version='1.0', packages={packages}, "
        f"ext_modules=[{modules}], cmdclass={{'build_ext': BuildExtension}}, {arguments})\n"
    )
    return write_files(root, {"setup.py": script, **(files or {})})


class Node(Environment):
    """An environment, and the commands that install into it from a local index."""

    def __init__(self, path, index, **variables):
        super().__init__(path)
        self.variables = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(index), **variables}

    def archfit(self, command, *arguments, env=None, **options):
        environ = {**self.variables, **(env or {})}
        return archfit(command, "--python", self.python, *arguments, env=environ, **options)

    def start(self, *arguments, env=None):
        command = (sys.executable, "-m", "archfit", "install", "--python", self.python)
        environ = {"PYTHONPATH": str(PLUGIN), **self.variables, **(env or {})}
        return start(*command, *arguments, env=environ)

    def installed(self):
        return sorted(path.name.partition("-")[0] for path in self.site.glob("*.dist-info"))
