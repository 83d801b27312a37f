"""Disassembles a binary with NVIDIA's cuobjdump and nvdisasm wheels."""

import re
import sysconfig
from collections import Counter, defaultdict
from pathlib import Path

from support.shell import run

TOOLS = Path(sysconfig.get_path("platlib"), "nvidia", "cu13", "bin")


def cuobjdump(*arguments):
    return run(TOOLS / "cuobjdump", *arguments, env={"NVDISASM_PATH": TOOLS})


def embedded(binary, kind="elf"):
    """The architectures of its machine code, or of its PTX."""
    return set(re.findall(r"\.(sm_\w+)\.(?:cubin|ptx)", cuobjdump(f"--list-{kind}", binary)))


def instructions(binary):
    """For each architecture and kernel, how often it has each opcode."""
    found = defaultdict(lambda: defaultdict(Counter))
    arch = kernel = None
    for line in cuobjdump("--dump-sass", binary).splitlines():
        if opcode := re.match(r"\s+/\*[0-9a-f]+\*/\s+(?:@\S+ )?([A-Z][\w.]+)", line):
            found[arch][kernel][opcode[1]] += 1
        elif heading := re.match(r"\s*code for (sm_\w+)", line):
            arch = heading[1]
        elif heading := re.match(r"\s*Function : (\S+)", line):
            kernel = heading[1]
    return found
