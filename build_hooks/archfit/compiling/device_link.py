"""Normalizes the flags for relocatable device code, and builds and runs the device link."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from archfit.compiling.cache.context import Context
from archfit.compiling.step import Outcome, Step, scratch_of
from archfit.compiling.view import in_view
from archfit.config.declarations import Extension
from archfit.config.flags import parse, possible_files, split_host_compiler
from archfit.config.project import uses_cuda
from archfit.gpu.targets import gencode_flags, normalize_targets, parse_target
from archfit.planning.plan import Plan

_RELOCATABLE, _LTO = "-rdc=true", "-dlto"
_LTO_FLAGS = {_LTO, "--dlink-time-opt", "-lto", "--lto"}
_RDC_FLAGS = {"-dc", "--device-c"}  # each is -rdc=true with -c
_CODE = re.compile(r"-gencode=arch=compute_(\w+),code=(\w+?)_\w+")  # the form that archfit writes
# These compile flags are also passed to the device link.
_LINK_SWITCH = re.compile(r"-G|--device-debug|--?allow-unsupported-compiler")
_LINK_OPTIONS = (
    "-Xnvlink|--nvlink-options|-Xfatbin|--?compress-mode|--?maxrregcount|-Xptxas|--ptxas-options"
)
_NO_DEVICE_CODE = ("-lcuda", "-lcudart", "-lcudart_static")


def with_relocation(nvcc_flags: Sequence[str], dlink: bool) -> list[str]:
    """Normalizes the flags that request relocatable device code or link-time optimization.

    Each becomes -rdc=true. Link-time optimization also turns `code=sm_` into `code=lto_`.
    """
    kept, relocates, optimizes = [], dlink, False
    for name, value, (word, *_) in parse(nvcc_flags, "-rdc|--relocatable-device-code"):
        if name:
            relocates = value == "true"
            # An invalid value is passed on, so that nvcc reports it.
            kept += [] if value in ("true", "false") else [f"-rdc={value}"]
        elif word in _RDC_FLAGS:
            relocates = True
        elif word in _LTO_FLAGS:
            optimizes = True
        else:
            kept.append(word)
    if optimizes:  # with -gencode, nvcc wants code=lto_XX in place of -dlto
        kept = [w.replace("code=sm_", "code=lto_") if _CODE.fullmatch(w) else w for w in kept]
    return [*kept, _RELOCATABLE] if relocates or optimizes else kept


def _link_options(nvcc_flags: Sequence[str]) -> Iterator[str]:
    for name, value, (word, *_) in parse(nvcc_flags, _LINK_OPTIONS):
        if name:
            yield f"{name}={value}"
        elif _LINK_SWITCH.fullmatch(word):
            yield word


def _library_flags(plan: Plan, extension: Extension) -> list[str]:
    """Returns the extension's library flags for nvlink.

    nvlink takes device code from the static libraries among them, and ignores the others.
    """
    assert plan.toolkit, "only a plan with a toolkit links device code"
    root = plan.project.root
    words = [*extension.link_flags, *(f"-l{n}" for n in extension.libraries), *plan.flags.link]
    named = [*extension.library_dirs, *(word[2:] for word in words if re.match("-L.", word))]
    named += filter(None, plan.environ.get("LIBRARY_PATH", "").split(os.pathsep))
    folders = [*map(root.joinpath, named), *plan.toolkit.library_dirs]
    archives = [root / name for name in sorted(possible_files(words)) if name.endswith(".a")]
    archives += [folder / word[3:] for word in words if word[:3] == "-l:" for folder in folders]
    return [
        *(in_view(plan, file) for file in archives if file.suffix == ".a" and file.is_file()),
        *(f"-L{in_view(plan, folder)}" for folder in folders),
        *(word for word in words if re.match("-l[^:]", word) and word not in _NO_DEVICE_CODE),
    ]


def _declared_flags(plan: Plan, extension: Extension, relocatable: Sequence[Step]) -> list[str]:
    """Returns the device link's flags for an extension that an archfit project declares.

    They request one image for each target of any source. nvlink builds each image from the objects
    that are compatible with its target.
    """
    codes = [m for step in relocatable for m in map(_CODE.fullmatch, step.flags) if m]
    targets = normalize_targets(parse_target(code[1], "a device link") for code in codes)
    targets = targets or plan.project.config.select(extension.archs, plan.targets)
    # PTX stays in the objects, and the driver links it when it has to.
    flags = gencode_flags(normalize_targets(replace(target, ptx=False) for target in targets))
    flags += [_LTO] if any(code[2] == "lto" for code in codes) else []
    flags += dict.fromkeys(flag for step in relocatable for flag in _link_options(step.flags))
    return ["-dlink", "-Xcompiler=-fPIC", *flags, *_library_flags(plan, extension)]


def device_link_step(
    plan: Plan, extension: Extension, objects: Sequence[Step], output: str, host: Sequence[str]
) -> Step | None:
    """Returns the device link for these objects, or None if they need none.

    `host` holds the flags for nvcc's host compiler.
    """
    inputs = [step for step in objects if step.kind == "cuda"]
    if plan.toolkit is None:
        return None
    flags = list(extension.dlink_flags)
    if not extension.has_complete_flags:
        inputs = [step for step in inputs if _RELOCATABLE in step.flags]
        if inputs or (extension.dlink and uses_cuda(extension)):
            flags = _declared_flags(plan, extension, inputs)
    if not flags:
        return None
    if not split_host_compiler(flags)[0]:
        flags += ["-ccbin", plan.cuda_host_compiler.executable, *host]
    return Step(
        label=f"the device code of {extension.name}",
        kind="device link",
        tool=(in_view(plan, plan.toolkit.nvcc),),
        # --keep keeps nvcc's process id out of the generated names.
        flags=(*flags, "--keep", f"--keep-dir={scratch_of(output)}"),
        # nvcc wants an input, even where all device code is in libraries.
        inputs=tuple(step.output for step in inputs or objects),
        output=output,
    )


def _libnvvm_options(context: Context, step: Step) -> tuple[list[str], dict[str, str]]:
    """Returns the flags and variables that let nvlink find libnvvm in NVIDIA's wheels, for -dlto.

    nvlink looks only in nvvm/lib64, beside the libdevice that nvcc's profile names. The wheels keep
    libnvvm in lib/, so this builds the expected layout from symbolic links.
    """
    root = os.path.dirname(os.path.dirname(step.tool[0]))
    toolkit = Path(context.view.path(root))
    library = min(toolkit.glob("lib/libnvvm.so*"), default=None)
    if _LTO not in step.flags or library is None or (toolkit / "nvvm/lib64").is_dir():
        return [], {}
    nvvm = Path(context.view.path(step.scratch), "nvvm")
    (nvvm / "lib64").mkdir(parents=True)
    (nvvm / "lib64/libnvvm.so").symlink_to(library)
    (nvvm / "libdevice").symlink_to(toolkit / "nvvm/libdevice")
    flags = ["--dont-use-profile", f"-ldir={step.scratch}/nvvm/libdevice", f"-I{root}/include"]
    return flags, {"PATH": os.pathsep.join([f"{root}/bin", context.environ.get("PATH", "")])}


def link_device_code(context: Context, step: Step) -> Outcome:
    """Runs a device link.

    It is never cached: nvlink does not report which libraries it read, and it takes only a second.
    """
    flags, variables = _libnvvm_options(context, step)
    done = context.run([*step.command, *flags], variables)
    return Outcome(step, done.status, done.stdout + done.stderr)
