"""Keeps file times out of kernels that are compiled with `-lineinfo` or `-G`.

ptxas records the modification time and size of each source file that it can find. A wrapper around
the host compiler prefixes every path in the preprocessed text with a folder that does not exist, so
ptxas finds none of them.
"""

import shlex
from collections.abc import Iterable
from pathlib import PurePath

from archfit.compiling.view import LINE_INFO_ROOT

_LINE_INFO_FLAGS = {"-lineinfo", "--generate-line-info", "-G", "--device-debug"}
_SOURCE_IN_PTX_FLAGS = {"-src-in-ptx", "--source-in-ptx"}
_SCRIPT = """\
#!/bin/sh
{compiler} "$@" || exit
for output; do :; done
case $output in *.ii) sed -i 's|^\\(# [0-9]* "\\)\\([^<]\\)|\\1{root}\\2|' "$output" ;; esac
"""


def records_file_times(nvcc_flags: Iterable[str]) -> bool:
    """Returns whether these flags request line information but do not need to read the sources."""
    flags = set(nvcc_flags)
    return bool(flags & _LINE_INFO_FLAGS) and not flags & _SOURCE_IN_PTX_FLAGS


def host_wrapper(compiler: str, output: str) -> tuple[str, str]:
    """Returns the path and text of the host compiler's wrapper script.

    nvcc identifies a compiler by its file name, so the script has the same name.
    """
    text = _SCRIPT.format(compiler=shlex.quote(compiler), root=LINE_INFO_ROOT)
    return f"{output}.host/{PurePath(compiler).name}", text
