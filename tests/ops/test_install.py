"""What the shared `pip install .` made, and other builds from the same cache."""

import json
import re
import shlex
import sys
import tarfile

import pytest

from support import machine_code
from support.builds import compiled
from support.shell import REPOSITORY, Environment, copy_sources, run

INT8_INSTRUCTION = {"sm75": "IMMA.8816.S8", "sm80": "IMMA.16832.S8", "sm90": r"IGMMA\..*S8"}
BUILD_HERE = ("install", "-v", "--no-build-isolation", ".")


def test_it_is_built_against_the_torch_that_was_there(install, ao):
    import torch

    assert "the environment being installed into" in install.printed
    assert not list(install.environment.site.glob("torch*"))
    release = torch.__version__.partition("+")[0]
    (metadata,) = install.environment.site.glob("archfit_ops-*/METADATA")
    required = re.findall("Requires-Dist: (.*)", metadata.read_text())
    assert [line for line in required if "extra ==" not in line] == [f"torch=={release}"]
    info = ao.build_info()
    assert info["torch"]["version"] == release and info["optimized_int"] is True
    if not torch.cuda.is_available():
        assert info["targets_from"] == "fallback-archs"
        assert info["targets"] == ["7.5", "8.0+PTX", "9.0", "10.0", "12.0"]
    assert not re.search("RPATH|RUNPATH", run("readelf", "-d", ao._C.__file__))


def test_each_targets_machine_code_uses_its_int8_tensor_cores(install, ao, tmp_path):
    run(machine_code.TOOLS / "cuobjdump", "--extract-elf", "all", ao._C.__file__, cwd=tmp_path)

    def kernels(arch, pattern):
        """Their opcodes. Disassembling is slow, so it goes file by file, from the smallest."""
        for file in sorted(tmp_path.glob(f"*.{arch}.cubin"), key=lambda f: f.stat().st_size):
            if re.search(pattern.encode(), file.read_bytes()):
                code = machine_code.instructions(file)[arch]
                yield from (ops for name, ops in code.items() if re.search(pattern, name))

    for target, built in ao.build_info()["kernels"].items():
        arch = "sm_" + target.replace(".", "") + ("a" if built["family"] == "sm90" else "")
        products = list(kernels(arch, "hopper|gemm2x"))
        assert len(products) >= 2, arch
        for opcodes in products:
            assert any(re.match(INT8_INSTRUCTION[built["family"]], op) for op in opcodes), arch
            if built["family"] == "sm90":
                assert any(op.startswith("UTMALDG") for op in opcodes)
                # A compiler that makes each product wait for the last starts a batch for each.
                issued = sum(count for op, count in opcodes.items() if op.startswith("IGMMA"))
                assert 0 < opcodes["WARPGROUP.ARRIVE"] < issued
        loads = (op for ops in kernels(arch.removesuffix("a"), "quantize") for op in ops)
        assert any(op.startswith("LDG.E.128") for op in loads), arch


def test_one_binary_picks_kernels_by_gpu_and_shape(ao):
    if ao.build_info()["targets_from"] != "fallback-archs":
        pytest.skip("built for this machine's GPUs alone")
    cards = [(7, 0), (7, 5), (8, 6), (9, 0), (10, 3), (11, 0), (12, 1)]
    kernels = [ao.kernel_for("linear", 4096, 4096, 4096, capability=card) for card in cards]
    families = [kernel and kernel.split()[0].removeprefix("family=") for kernel in kernels]
    assert families == [None, "sm75", "sm80", "sm90", "sm80", "sm80", "sm80"]
    assert "tile_m=64" in ao.kernel_for("linear", 3, 4000, 3000, capability=(9, 0))


def test_the_self_check(python):
    printed = run(python, "-m", "archfit_ops")
    assert re.findall(r": (\w+) ok", printed)[:4] == [
        "quantize_int8",
        "dequantize_int8",
        "int8_linear",
        "int8_conv2d",
    ]
    assert "targets" in printed and "FAILED" not in printed


def test_the_version_is_the_distributions_and_is_shown(python, ao):
    code = "import importlib.metadata as m; print(m.version('archfit-ops'))"
    assert run(python, "-c", code).strip() == ao.__version__
    shown = re.search(r"^version +(.*)", run(python, "-m", "archfit_ops"), re.M)
    assert shown[1] == ao.__version__


def test_a_fresh_clone_and_environment_run_no_compiler(install, tmp_path):
    checkout = copy_sources(install.checkout, tmp_path / "another checkout")
    assert "0 steps ran" in Environment(tmp_path / "env").pip(*BUILD_HERE, cwd=checkout)


@pytest.mark.slow
def test_fewer_ops(install, tmp_path):
    environment = Environment(tmp_path / "env")
    refused = environment.pip(
        *BUILD_HERE, "-C", "ops=nn.Linear,nn.Tanh", cwd=install.checkout, status=None
    )
    assert "'nn.Tanh'" in refused and "nn.BatchNorm2d, nn.Conv2d" in refused
    printed = environment.pip(*BUILD_HERE, "-C", "ops=nn.Linear,nn.ReLU", cwd=install.checkout)
    assert compiled(printed) == ["dispatch.cpp"]
    code = """if True:
        import archfit_ops as ao
        from torch import nn
        print(ao.conversion_report(ao.convert(nn.Sequential(nn.Conv2d(1, 1, 1), nn.ReLU()))))
        print({len(built["conv"]) for built in ao.build_info()["kernels"].values()})
        ao.convert(nn.ReLU(), "nn.Conv2d")
        """
    printed = environment.evaluate(code, status=1)
    assert "converted: 1 nn.ReLU\n" in printed and "{0}" in printed
    assert "ops=nn.Linear,nn.ReLU,nn.Conv2d" in printed
    assert "without nn.RMSNorm" in run(
        environment.python, "-m", "archfit_ops", "ops", "nn.RMSNorm", status=2
    )


def test_the_record_selects_the_quantizer(install):
    code = """if True:
        import importlib.util, sys, torch
        home = importlib.util.find_spec("archfit_ops").submodule_search_locations[0]
        spec = importlib.util.spec_from_file_location("archfit_ops._archfit", f"{home}/_archfit.py")
        spec.loader.exec_module(record := importlib.util.module_from_spec(spec))
        record.BUILD["optimized_int"] = %s
        sys.modules[spec.name] = record
        from archfit_ops import quantize_int8
        with torch.profiler.profile() as profile:
            quantize_int8(torch.ones(4, device="cuda" if torch.cuda.is_available() else "cpu"))
        print([event.name for event in profile.events() if "archfit_ops::q" in event.name][0])
        """
    ran = [install.environment.evaluate(code % choice).splitlines()[-1] for choice in (True, False)]
    assert ran == ["archfit_ops::quantize", "archfit_ops::quantize_plain"]


@pytest.mark.slow
def test_the_sdist_builds_without_cuda(install, tmp_path):
    run(
        sys.executable, "-m", "build", "--sdist", "--no-isolation", "-o", tmp_path, install.checkout
    )
    (sdist,) = tmp_path.glob("*.tar.gz")
    with tarfile.open(sdist) as archive:
        packed = {name.partition("/")[2] for name in archive.getnames()}
    needed = (
        p for d in ("csrc", "templates", "tuning") for p in (install.checkout / d).rglob("*.*")
    )
    assert {str(path.relative_to(install.checkout)) for path in needed} <= packed
    environment = Environment(tmp_path / "env")
    quickly = {"CXXFLAGS": "-O0"}  # the shared install has optimized the same sources
    printed = environment.pip(
        *BUILD_HERE[:-1], "--no-cache-dir", sdist, "-C", "cuda=off", env=quickly
    )
    assert "CUDA sources are left out" in printed
    assert "self-check on the CPU: int8_conv2d ok" in run(environment.python, "-m", "archfit_ops")


@pytest.mark.slow
def test_the_dockerfiles_commands(install, tmp_path):
    """No Docker engine is needed: its two build commands run here, as its stages would run them."""
    text = (REPOSITORY / "docker" / "Dockerfile").read_text().replace("\\\n", " ")
    _, base, build, final = re.split(r"^FROM ", text, flags=re.M)
    assert "g++" in build and "g++" not in base + final and final.startswith("base\n")
    assert "type=cache,target=/root/.cache/archfit" in build
    assert "COPY --from=build /wheels /wheels" in final  # a mount leaves buildah's image stale
    environment, checkout = (
        Environment(tmp_path / "env"),
        copy_sources(install.checkout, tmp_path / "src"),
    )
    run(sys.executable, "-m", "archfit", "lock", cwd=checkout, env={"PYTHONPATH": "build_hooks"})
    for stage in (build, final):
        command = re.findall(r"^RUN (?:--mount=\S+\s+)*(.*)", stage, re.M)[-1]
        command = command.replace("/wheels", shlex.quote(str(tmp_path / "wheels")))
        command = re.sub(r"\bpython ", f"{shlex.quote(str(environment.python))} ", command)
        printed = run(
            "sh", "-c", command, cwd=checkout, env={"ARCHS": "", "LOCK": "archfit.lock", "OPS": ""}
        )
    assert "int8_linear ok" in printed
    assert (
        json.loads(
            environment.evaluate("import archfit_ops as a, json; print(json.dumps(a.build_info()))")
        )["targets_from"]
        == "lock"
    )
