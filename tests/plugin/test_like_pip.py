"""The same packages, files and options give the same result through pip and through archfit."""

import base64
import contextlib
import functools
import hashlib
import http.server
import importlib.metadata
import os
import shutil
import socket
import sys
import threading
from pathlib import Path

import pytest

from support.packages import Node, pack, pure_wheel, quick_package, torch_package, valued_package
from support.projects import write_files
from support.shell import PLUGIN, run

# Importing pip, or even looking for its module, would stop setuptools from loading in this process.
PIP = Path(importlib.metadata.distribution("pip").locate_file("pip"))
TOOL = "import tool; globals()['SEEN'] = tool.VERSION, config"
PASSWORD = "s3cr3t-t0ken"


@pytest.fixture(scope="session")
def pips(tmp_path_factory):
    """A folder that holds each release of pip, and nothing else."""
    root = tmp_path_factory.mktemp("pips")
    run(sys.executable, "-m", "pip", "install", "--no-compile", "-t", root / "23", "pip==23.0")
    (root / "newest").mkdir()
    (root / "newest/pip").symlink_to(PIP)
    return root


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    root = tmp_path_factory.mktemp("like-pip")
    for version in ("1", "2"):
        pure_wheel(root / "index", "tool", version)
    for version in ("1", "2", "3rc1"):
        pure_wheel(root / "index", "lib", version)
    source = quick_package(root / "app", requires=["lib"], build_requires=["tool"], code=TOOL)
    pack(source, root / "index", "app")
    return root / "index"


def sha256(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


def state_of(node):
    listed = sorted(path.name for path in node.site.glob("*.dist-info"))
    return listed, {path.name: path.read_text() for path in node.site.glob("*.py")}


HASHED = "app==1.0 --hash=sha256:{app}\nlib==1 --hash=sha256:{lib}"
LOCK = """
lock-version = "1.0"
created-by = "test"
[[packages]]
name = "app"
version = "1.0"
sdist = {{ path = "{index}/app-1.0.tar.gz", hashes = {{ sha256 = "{app}" }} }}
"""
ALL_FLAGS = "-q -v --no-cache-dir --force-reinstall --pre --trusted-host localhost --prefer-binary"
# The arguments, the files that they name, and the variables.
CASES = {
    "flags": (f"{ALL_FLAGS} --only-binary lib app", {}, {}),
    "no wheel": ("--only-binary :all: app", {}, {}),
    "constraints": ("-r r.txt", {"r.txt": "-c c.txt\napp", "c.txt": "lib<2\ntool<2"}, {}),
    "hashes": ("-r r.txt", {"r.txt": HASHED}, {}),
    "wrong hash": ("-r r.txt", {"r.txt": HASHED.replace("{app}", "{lib}")}, {}),
    "no hash": ("--require-hashes app==1.0", {}, {}),
    "variables": ("-r r.txt", {"r.txt": "-f ${{PLACE}}\napp"}, {"PIP_FIND_LINKS": "/nowhere"}),
    "utf-16": ("-r r.txt", {"r.txt": "app  # é\r\nlib==1\r\n".encode("utf-16")}, {}),
    "config": ("--config-settings --build-option=--x app", {}, {}),
    "user": ("--user app", {}, {}),
    "configured": (
        "app",
        {"pip.conf": "[install]\nno-deps = yes"},
        {"PIP_CONFIG_FILE": "pip.conf"},
    ),
    "build constraints": ("--build-constraint c.txt app", {"c.txt": "tool==1"}, {}),
    "pylock": ("--no-deps -r pylock.toml", {"pylock.toml": LOCK}, {}),
}


@pytest.mark.parametrize("release", ["23", "newest"])
@pytest.mark.parametrize("case", CASES)
def test_the_same_is_installed_or_refused(tmp_path, index, pips, release, case):
    arguments, files, variables = CASES[case]
    values = {"app": sha256(index / "app-1.0.tar.gz"), "index": index}
    values["lib"] = sha256(index / "lib-1-py3-none-any.whl")
    for name, text in files.items():
        data = text if isinstance(text, bytes) else text.format(**values).encode()
        (tmp_path / name).write_bytes(data)
    results = []
    for module, path in (("pip", pips / release), ("archfit", f"{pips / release}:{PLUGIN}")):
        node = Node(tmp_path / module, index, borrow=False)
        before = ["install", "--python", node.python] if module == "archfit" else []
        words = before or ["--python", node.python, "install"]
        environ = {**node.variables, "PLACE": index, "PYTHONPATH": path, **variables}
        environ["PIP_CACHE_DIR"] = tmp_path / "cache"
        command = ("sh", "-c", '"$@" >log 2>&1; echo $?', "sh", sys.executable, "-m", module)
        status = run(*command, *words, *arguments.split(), cwd=tmp_path, env=environ)
        results.append((int(status) == 0, state_of(node)))
        assert "Traceback" not in (log := (tmp_path / "log").read_text()), log
    assert results[0] == results[1], log
    is_refused = case in ("no wheel", "wrong hash", "no hash", "user")
    is_too_new = release == "23" and case in ("build constraints", "pylock")
    assert results[0][0] != (is_refused or is_too_new)


@pytest.mark.parametrize("release", ["23", "newest"])
def test_build_requirements_follow_the_configuration_but_not_its_target(
    tmp_path, index, pips, release
):
    node = Node(tmp_path / "node", index, borrow=False)
    files = {"pip.conf": f"[global]\ntarget = {tmp_path}/target", "c.txt": "tool==1"}
    other = write_files(tmp_path / "path", {"tool.py": ""})
    variables = {
        "PIP_CONFIG_FILE": write_files(tmp_path, files) / "pip.conf",
        "PIP_BUILD_CONSTRAINT": tmp_path / "c.txt",
        "PYTHONPATH": f"{pips / release}:{PLUGIN}:{other}",
    }
    node.archfit("install", "app", env=variables)
    assert sorted(path.name for path in (tmp_path / "target").glob("*.py")) == ["app.py", "lib.py"]
    assert (tmp_path / "target/app.py").read_text() == "SEEN = ('1', None)"


@pytest.mark.parametrize("release", ["23", "newest"])
def test_an_sdist_may_label_its_version_but_not_change_it(tmp_path, pips, release):
    for listed, built in (("1.0", "1.0"), ("2.0", "2.0+cu130"), ("3.0", "3.1+cu130")):
        pack(quick_package(tmp_path / listed / "app", built), tmp_path / "index", "app", listed)
    node = Node(tmp_path / "node", tmp_path / "index", borrow=False)
    node.archfit("install", "app", env={"PYTHONPATH": f"{pips / release}:{PLUGIN}"})
    assert state_of(node)[0] == ["app-2.0+cu130.dist-info"]


@pytest.fixture
def private_index(index):
    """Its port, and the command lines that were seen while it answered."""
    seen = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def do_GET(self):
            for path in Path("/proc").glob("[0-9]*/cmdline"):
                with contextlib.suppress(OSError):
                    seen.append(path.read_bytes())
            login = base64.b64encode(f"user:{PASSWORD}".encode()).decode()
            if self.headers["Authorization"] != f"Basic {login}":
                return self.send_error(401)
            name = self.path.rpartition("/")[2]
            self.path = f"/{name}"
            return super().do_GET()

    handler = functools.partial(Handler, directory=index)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server.server_port, seen
        server.shutdown()


def test_a_password_reaches_every_fetch_and_nothing_else(tmp_path, private_index):
    port, seen = private_index
    node = Node(tmp_path / "node", "", borrow=False, PIP_NO_INDEX="0", PIP_NO_INPUT="1")
    node.variables |= {"PIP_CONFIG_FILE": os.devnull, "no_proxy": "127.0.0.1"}
    write_files(tmp_path, {"r.txt": f"-i http://user:${{PASSWORD}}@127.0.0.1:{port}/simple\napp"})
    printed = node.archfit("install", "-r", tmp_path / "r.txt", env={"PASSWORD": PASSWORD})
    assert node.evaluate("import app; print(app.SEEN[0])") == "2"
    printed += node.archfit(
        "install", "app", "-f", f"http://127.0.0.1:{port}/?sig={PASSWORD}", "--no-index"
    )
    absent = f"absent @ http://user:{PASSWORD}@127.0.0.1:{port}/absent-1-py3-none-any.whl"
    source = quick_package(tmp_path / "needy", build_requires=[absent])
    printed += node.archfit("install", source, env={"PIP_NO_INDEX": "1"}, status=2)
    assert "****@127.0.0.1" in printed and PASSWORD not in printed
    assert any(b"pip_driver" in line for line in seen) and PASSWORD.encode() not in b"".join(seen)


def test_a_failed_fetch_shows_no_secret(tmp_path, index):
    token = "h1dd3n"  # not PASSWORD, which another test seeks on every command line
    node, log = Node(tmp_path / "node", index, borrow=False), tmp_path / "log"
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))  # and it never listens
        host = f"http://127.0.0.1:{closed.getsockname()[1]}"
        node.variables |= {"no_proxy": "127.0.0.1", "MY_TOKEN": token}
        for url in (f"{host}/x-1-py3-none-any.whl?sig={token}-signed", f"git+{host}/{token}/x"):
            arguments = (f"x @ {url}", "-vv", "--retries", "1", "--log", log)
            printed = node.archfit("install", *arguments, status=2)
            assert "****" in printed and token not in printed + log.read_text()


def test_a_rebuild_asks_for_the_login_of_its_url(tmp_path, index, private_index):
    pack(valued_package(tmp_path / "speedy", code="#define VALUE 1"), index, "speedy")
    node = Node(tmp_path / "node", "", PIP_NO_INPUT="1", no_proxy="127.0.0.1")
    url = f"http://user:${{FEED}}@127.0.0.1:{private_index[0]}/speedy-1.0.tar.gz"
    write_files(tmp_path, {"r.txt": f"speedy @ {url}"})
    node.archfit("install", "-r", tmp_path / "r.txt", env={"FEED": PASSWORD})
    assert PASSWORD not in next(node.site.glob("speedy-*/archfit-install.json")).read_text()
    assert "the variable FEED" in node.archfit("install", "--rebuild", "speedy", status=2)
    printed = node.archfit("install", "--rebuild", "speedy", env={"FEED": PASSWORD})
    assert "Successfully installed speedy" in printed and PASSWORD not in printed


def test_user_installs_to_the_users_folder(tmp_path, index):
    node = Node(tmp_path / "node", index, borrow=False, PYTHONUSERBASE=tmp_path / "user")
    settings = node.path / "pyvenv.cfg"
    settings.write_text(settings.read_text().replace("packages = false", "packages = true"))
    node.archfit("install", "--user", "app")
    found = {path.name for path in tmp_path.glob("user/lib/*/site-packages/*.py")}
    assert found == {"app.py", "lib.py"} and node.installed() == []


def test_a_build_requirement_without_a_wheel_is_built_and_a_cycle_is_named(tmp_path):
    pack(quick_package(tmp_path / "helper"), tmp_path / "index", "helper")
    pack(quick_package(tmp_path / "loop", build_requires=["loop"]), tmp_path / "index", "loop")
    node = Node(tmp_path / "node", tmp_path / "index", borrow=False)
    source = quick_package(tmp_path / "app", build_requires=["helper"], code="import helper")
    node.archfit("install", source)
    assert node.installed() == ["app"]
    assert "building loop needs loop itself" in node.archfit("install", "loop", status=2)


def test_a_pip_that_bypasses_archfit_installs_nothing(tmp_path, index, pips):
    changed = Path(shutil.copytree(pips / "23", tmp_path / "pip"))
    with (changed / "pip/_internal/utils/misc.py").open("a") as file:
        file.write(
            "ConfiguredBuildBackendHookCaller._call_hook = BuildBackendHookCaller._call_hook\n"
        )
    with (changed / "pip/__init__.py").open("a") as file:
        file.write("import pip._internal.utils.misc\n")
    node, source = Node(tmp_path / "node", index), quick_package(tmp_path / "plain")
    printed = node.archfit("install", source, env={"PYTHONPATH": f"{changed}:{PLUGIN}"}, status=2)
    assert "without asking archfit" in printed and node.installed() == []


def test_force_reinstall_keeps_torch_and_replaces_the_rest(tmp_path, index):
    node = Node(tmp_path / "node", index)
    node.archfit("install", "lib")
    (node.site / "lib.py").write_text("")
    node.archfit("install", "--force-reinstall", "--no-deps", "lib", "torch")
    assert node.installed() == ["lib"] and node.evaluate("import lib; print(lib.VERSION)") == "2"


def test_what_a_script_is_given_and_what_it_cannot_touch(tmp_path, index):
    """One dry run, in which the script writes down what it finds."""
    node = Node(tmp_path / "node", index)
    node.archfit("install", "lib")
    user_pip = [str(node.python), str(PIP / "__pip-runner__.py")]
    before = f"""
import shutil, subprocess, sys, tool
for pip in (["pip"], {user_pip}):
    subprocess.run([*pip, "uninstall", "-y", "lib"])
    subprocess.run([*pip, "install", "lib==1"], check=True)
open({str(tmp_path / "seen")!r}, "w").write(
    repr([tool.VERSION, "--cpp_ext" in sys.argv, bool(shutil.which("ninja"))])
)
"""
    files = {
        "pyproject.toml": '[build-system]\nrequires = ["setuptools", "torch", "ninja"]\n'
        'build-backend = "own"\nbackend-path = ["."]',
        "own.py": "from setuptools.build_meta import *\n"
        "def get_requires_for_build_wheel(config_settings=None): return ['tool==1']",
    }
    source = torch_package(tmp_path / "pkg", "", before, files=files)
    write_files(tmp_path, {"r.txt": f"{source} --config-settings=--build-option=--cpp_ext"})
    other = {"tool.py": "VERSION = '9'", "tool-9.dist-info/METADATA": "Name: tool\nVersion: 9"}
    variables = {
        "PYTHONPATH": f"{PLUGIN}:{write_files(tmp_path / 'path', other)}",
        "PATH": os.defpath,
    }
    state = state_of(node)
    node.archfit(
        "install", "--dry-run", "--no-build-isolation", "-r", tmp_path / "r.txt", env=variables
    )
    assert (tmp_path / "seen").read_text() == "['1', True, True]" and state_of(node) == state


def test_a_shells_substitution_reaches_pip(tmp_path, index):
    node = Node(tmp_path / "node", index, borrow=False)
    command = f"{sys.executable} -m archfit install --python {node.python} -r <(echo lib)"
    run("bash", "-c", command, env={**node.variables, "PYTHONPATH": PLUGIN})
    assert node.installed() == ["lib"]
