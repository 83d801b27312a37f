"""Other people's packages, and nodes that install them."""

import shlex
import shutil
import sys
import sysconfig
import tarfile
import zipfile

from support.projects import write_files
from support.shell import PLUGIN, REPOSITORY, Environment, archfit, run, start

HABITS = REPOSITORY / "tests" / "fixtures" / "habits"
# The variables of a node that has neither a compiler nor a toolkit.
BARE = {"PATH": "/nowhere", "CUDA_HOME": "/nowhere"}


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


def pure_wheel(index, name, version="1.0", requires=(), files=None):
    index.mkdir(exist_ok=True)
    info = f"{name}-{version}.dist-info"
    metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
    with zipfile.ZipFile(index / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        for path, data in (files or {}).items():
            wheel.writestr(path, data)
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


def valued_package(root, before="", keys="", code="", files=None, kernel=False, **more):
    """Its module `NAME._C` has ANSWER, which is the macro VALUE. It compiles in a second."""
    module = (REPOSITORY / "tests/fixtures/answer.cpp").read_text()
    files = {
        f"{root.name}/__init__.py": "",
        "m.cpp": f"{code}\n{module}\nint answer() {{ return VALUE; }}\n",
        "k.cu": "__global__ void k() {}" if kernel else None,
        **(files or {}),
    }
    kind, sources = ("CUDA", ["m.cpp", "k.cu"]) if kernel else ("Cpp", ["m.cpp"])
    extension = f"{kind}Extension('{root.name}._C', {sources}, {keys})"
    more = {"packages": [root.name], **more}
    present = {name: text for name, text in files.items() if text is not None}
    return torch_package(root, extension, before, files=present, **more)


def quick_package(root, version="1.0", requires=(), build_requires=(), code=""):
    """A source tree whose own backend needs no setuptools. `code` may set the module's SEEN."""
    backend = f"""
import pathlib, sys, zipfile
SEEN = None
def build_wheel(directory, config_settings=None, metadata_directory=None):
    exec({code!r}, globals(), dict(config=config_settings))
    name, info = "{root.name}-{version}-py3-none-any.whl", "{root.name}-{version}.dist-info"
    lines = ["Metadata-Version: 2.1", "Name: {root.name}", "Version: {version}"]
    lines += [f"Requires-Dist: {{r}}" for r in {list(requires)}]
    with zipfile.ZipFile(pathlib.Path(directory, name), "w") as wheel:
        wheel.writestr("{root.name}.py", f"SEEN = {{SEEN!r}}")
        wheel.writestr(info + "/METADATA", "\\n".join(lines))
        wheel.writestr(info + "/WHEEL", "Wheel-Version: 1.0\\nRoot-Is-Purelib: true")
        wheel.writestr(info + "/RECORD", "")
    return name
"""
    table = f'[build-system]\nrequires = {list(build_requires)}\nbuild-backend = "own"\n'
    return write_files(root, {"own.py": backend, "pyproject.toml": table + 'backend-path = ["."]'})


class Node(Environment):
    """An environment, and the commands that install into it from a local index."""

    def __init__(self, path, index, borrow=True, whole_torch=False, **variables):
        super().__init__(path, borrow)
        if borrow and not whole_torch:
            shutil.copy(REPOSITORY / "tests/fixtures/quick_torch.py", self.site)
            line = f"import quick_torch; quick_torch.enable({sysconfig.get_path('platlib')!r})\n"
            (self.site / "quick_torch.pth").write_text(line)
        self.variables = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(index), **variables}

    def archfit(self, command, *arguments, env=None, **options):
        environ = {**self.variables, **(env or {})}
        return archfit(command, "--python", self.python, *arguments, env=environ, **options)

    def answer(self, package, **options):
        return int(self.evaluate(f"import {package}._C as c; print(c.ANSWER)", **options))

    def cure(self, printed, env=None, **options):
        """Runs the last command that `archfit check` printed."""
        environ = {**self.variables, "PYTHONPATH": PLUGIN, **(env or {})}
        return run(*shlex.split(printed.splitlines()[-1]), env=environ, **options)

    def start(self, *arguments, env=None):
        command = (sys.executable, "-m", "archfit", "install", "--python", self.python)
        environ = {"PYTHONPATH": str(PLUGIN), **self.variables, **(env or {})}
        return start(*command, *arguments, env=environ)

    def installed(self):
        return sorted(path.name.partition("-")[0] for path in self.site.glob("*.dist-info"))
