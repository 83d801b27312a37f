"""Keeps file times out of kernels that are compiled with `-lineinfo` or `-G`.

ptxas records the time and size of each source file that it can find. A stand-in for the host
compiler puts a root that does not exist before every path in the preprocessed text, so ptxas
finds none.
"""

import shlex
from collections.abc import Iterable
from pathlib import PurePath

from archfit.compiling.view import LINE_INFO_ROOT

_ASKING = {"-lineinfo", "--generate-line-info", "-G", "--device-debug"}
_NEEDING_THE_FILES = {"-src-in-ptx", "--source-in-ptx"}
_SCRIPT = """\
#!/bin/sh
{compiler} "$@" || exit
for output; do :; done
case $output in *.ii) sed -i 's|^\\(# [0-9]* "\\)\\([^<]\\)|\\1{root}\\2|' "$output" ;; esac
"""


def records_file_times(nvcc_flags: Iterable[str]) -> bool:
    flags = set(nvcc_flags)
    return bool(flags & _ASKING) and not flags & _NEEDING_THE_FILES


def stand_in_for(compiler: str, output: str) -> tuple[str, str]:
    """The script's path and text. nvcc goes by the compiler's name, so the script has it too."""
    text = _SCRIPT.format(compiler=shlex.quote(compiler), root=LINE_INFO_ROOT)
    return f"{output}.host/{PurePath(compiler).name}", text
