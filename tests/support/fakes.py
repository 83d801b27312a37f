"""Stand-ins for an installed torch, a toolkit and a whole machine. They need no compiler."""

import shutil
import zipfile
from dataclasses import replace
from pathlib import Path

from archfit.planning.inputs import gather_inputs
from archfit.planning.planner import make_plan
from archfit.probes.compiler import Compiler
from archfit.probes.cutlass import Cutlass
from archfit.probes.environments import Environment
from archfit.probes.gpus import Driver, Gpu
from archfit.probes.limits import Limits
from archfit.probes.toolkit import Toolkit
from archfit.probes.torch import expected_torch
from support.projects import write_files

CAPABILITIES = {
    11: frozenset({50, 52, 60, 70, 75, 80, 86, 89, 90}),
    12: frozenset({50, 52, 60, 70, 75, 80, 86, 89, 90}),
    13: frozenset({75, 80, 86, 87, 89, 90, 100, 103, 110, 120, 121}),
}


def toolkit(version="13.0.88", root=None, **changes):
    major, minor, _ = version.split(".")
    made = Toolkit(Path(root or f"/opt/cuda-{version}"), version, CAPABILITIES[int(major)])
    return replace(made, **{"headers_version": f"{major}.{minor}", **changes})


def torch(version="2.14.1+cu130", **changes):
    return replace(expected_torch(version), root=Path("/site/torch"), **changes)


def driver(*capabilities, version="13.0"):
    gpus = (Gpu(i, f"Card {c}", *map(int, c.split("."))) for i, c in enumerate(capabilities))
    return Driver(tuple(gpus), version, "" if capabilities else "no CUDA driver is installed")


def inputs(root, given=None, environ=None, **probes):
    """A machine with torch 2.14.1, CUDA 13.0 and no GPU, except as `probes` say."""
    made = gather_inputs(root, given or {}, environ or {})
    usual = {
        "driver": driver(),
        "environment": Environment("python", {}, "the build environment"),
        "torch": torch(),
        "toolkits": (toolkit(),),
        "cutlass": Cutlass(Path("/site/cutlass"), "4.2.0"),
        "compiler": Compiler(("g++",), "gcc 12.2.0"),
        "glibc": (2, 36),
        "limits": Limits(8, 64 * 10**9),
    }
    vars(made.machine).update({**usual, **probes})
    return made


def plan(*arguments, **probes):
    return make_plan(inputs(*arguments, **probes))


def install_torch(site, version="2.14.1+cu130", cuda="13.0", hip=None, cxx11_abi=True):
    """The files that the probe reads, and enough of a module for the import check."""
    for older in site.glob("torch-*.dist-info"):
        shutil.rmtree(older)
    mangled = "_ZN3c106detail14torchCheckFailEPKcS2_jRK" + ("NSt7__cxx11" if cxx11_abi else "Ss")
    files = {
        "torch/version.py": f"__version__ = {version!r}\ncuda: str = {cuda!r}\nhip = {hip!r}\n",
        "torch/__init__.py": "from . import version\n__version__ = version.__version__\n"
        f"def compiled_with_cxx11_abi(): return {cxx11_abi}\n",
        "torch/lib/libc10.so": f"\0{mangled}\0",
        "torch/lib/libtorch_python.so": "__pybind11_internals_v4_gcc_libstdcpp_cxxabi1011__",
        f"torch-{version}.dist-info/METADATA": "Metadata-Version: 2.1\nName: torch\n"
        f"Version: {version}\nRequires-Dist: cuda-toolkit[cudart]==13.0.3; extra == 'x'\n",
    }
    return write_files(site, files) / "torch"


def publish_torch(index, version):
    """A wheel of that stand-in."""
    site = install_torch(index / f"site-{version}", version).parent
    with zipfile.ZipFile(index / f"torch-{version}-py3-none-any.whl", "w") as archive:
        for path in filter(Path.is_file, site.rglob("*")):
            archive.write(path, path.relative_to(site))
        info = f"torch-{version}.dist-info"
        archive.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        archive.writestr(f"{info}/RECORD", "")


def install_toolkit(root, version="13.0.88", headers=13000, prefix=""):
    script = f"""\
        #!/bin/sh
        case "$1" in
          --dryrun) echo '#$ _HERE_={root}/bin' >&2 ;;
          --version) echo 'Cuda compilation tools, release x, V{version}' ;;
          --list-gpu-code) echo sm_75 sm_80 sm_90 ;;
        esac
        """
    files = {
        "bin/nvcc": script,
        f"{prefix}include/cuda_runtime_api.h": f"#define CUDART_VERSION {headers}\n",
        f"{prefix}include/crt/host_config.h": "#if __GNUC__ > 11\n",
        f"{prefix}lib/libcudart.so.13": "",
    }
    (write_files(root, files) / "bin" / "nvcc").chmod(0o755)
    return root
