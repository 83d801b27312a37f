"""Finds the cause of a failure in a compiler's or linker's output, and suggests a fix."""

import re

from archfit.compiling.step import Outcome
from archfit.support.processes import KILLED

# The messages must start a line, because a quoted source line may also say "out of memory".
_OUT_OF_MEMORY = re.compile(
    r"^(\S+: fatal error: Killed signal|nvcc error .* died due to signal 9|Killed$"
    r"|\S+: out of memory|(Catastrophic error|LLVM ERROR): out of memory|virtual memory exhausted)",
    re.M,
)
_ERROR_LINE = re.compile(r"\b(error|fatal)\b[^:]*:|: cannot find |: not found")
_LINK_FAILED = re.compile(r"ld returned \d+ exit status|linker command failed")
_LINKER_NOTE = re.compile(r"warning: |: in function |more undefined references")


def first_error(printed: str) -> str:
    """Returns up to four lines of the output, starting at its first error."""
    lines = printed.strip().splitlines()
    start = next((i for i, line in enumerate(lines) if _ERROR_LINE.search(line)), 0)
    if lines and _LINK_FAILED.search(lines[start]):  # the cause precedes this summary line
        causes = [line for line in lines[:start] if not _LINKER_NOTE.search(line)]
        lines, start = causes or lines, 0
    return "\n".join(line[:400] for line in lines[start : start + 4])


def fix_for_missing_header(printed: str) -> str:
    """Returns the fix if a header of cuBLAS, cuSPARSE or cuSOLVER is missing, or else "".

    torch's CUDAContext.h includes these headers, and a compiler-only toolkit lacks them.
    """
    if not re.search(
        r"\b(cublas\w*|cusparse|cusolver\w*)\.h'?(: No such file| file not found)", printed
    ):
        return ""
    return (
        "install the headers of CUDA's libraries at the toolkit's version: cuda-libraries-dev, "
        "from conda-forge or NVIDIA's packages"
    )


def fix_for(outcome: Outcome) -> str:
    """Returns a fix for a failed step, or "" if there is nothing to add to the tool's message."""
    step, printed = outcome.step, outcome.printed
    if step.kind == "device link" and "Undefined reference" in printed:
        return (
            "compile what defines it for every target of its caller (see the archs of both), "
            "and with dlink = true or -rdc=true; this applies to code in a static library too"
        )
    if "Unresolved extern function" in printed:
        return "if another source defines it, set dlink = true on the extension"
    if re.search(r"#error.*TORCH_TARGET_VERSION", printed):
        return (
            "include only torch/csrc/stable and torch/headeronly, or drop torch-stable-abi; "
            "a source with torch = false may use pybind11"
        )
    is_limited = any(flag.startswith("-DPy_LIMITED_API") for flag in step.flags)
    if is_limited and re.search(r"pybind11/|\b_?Py[A-Z_]", first_error(printed)):
        return (
            "py-limited-api hides much of Python's API, and pybind11 and torch/extension.h need "
            "all of it: use only the limited API and TORCH_LIBRARY, or drop py-limited-api"
        )
    return fix_for_missing_header(printed)


def is_in_own_code(outcome: Outcome) -> bool:
    """Returns whether the first error is in the project's own files.

    Only their paths start with a word character: the others start with `/` or `.archfit/`.
    """
    return bool(re.match(r"\w[^:(]*(:\d+:\d+|\(\d+\)): ", first_error(outcome.printed)))


def ran_out_of_resources(outcome: Outcome) -> bool:
    """Returns whether a step ran out of disk or memory, which is no fault of source or compiler."""
    is_full = re.search("No space left|Disk quota exceeded", outcome.printed)
    return bool(is_full) or ran_out_of_memory(outcome)


def ran_out_of_memory(outcome: Outcome) -> bool:
    return outcome.status == KILLED or bool(_OUT_OF_MEMORY.search(outcome.printed))
