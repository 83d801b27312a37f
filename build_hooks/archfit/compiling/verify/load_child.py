"""Loads each binary as an import would. The user's interpreter runs this file as a script.

Its arguments are a JSON file and the modules to import first. It waits for that file, which lists
the binaries, and prints a line of JSON for each.
"""

import ctypes
import gc
import json
import os
import re
import sys
import time
from typing import Any

MARK = "archfit-loaded:"


def _report(**values: Any) -> None:
    os.write(1, f"\n{MARK}{json.dumps(values)}\n".encode())


def _load(path: str, mode: int, stand_ins: dict[str, str], used: list[str]) -> None:
    """Loads a binary. Libraries that the loader misses come from `stand_ins` and go in `used`."""
    while True:
        try:
            ctypes.CDLL(path, mode)
            return
        except OSError as error:
            missing = re.match(r"(\S+): cannot open shared object file", str(error))
            if not missing or missing[1] not in stand_ins or missing[1] in used:
                raise
            used.append(missing[1])
            _load(stand_ins[missing[1]], mode, stand_ins, used)


def _try(name: str, path: str, stand_ins: dict[str, str]) -> None:
    used: list[str] = []
    error = ""
    try:
        _load(path, sys.getdlopenflags(), stand_ins, used)
    except OSError as failure:
        error = str(failure)
    with open("/proc/self/maps", errors="surrogateescape") as maps:
        loaded = {line.split(None, 5)[-1].strip() for line in maps if ".so" in line}
    _report(name=name, error=error, stand_ins=used, loaded=sorted(loaded))


def main() -> None:
    del sys.path[0]  # this script's folder, whose modules could hide others
    listing, *modules = sys.argv[1:]
    gc.disable()  # garbage collection only slows torch's import
    for module in modules:
        __import__(module)
    _report(name="")
    while not os.path.exists(listing):
        time.sleep(0.02)
    with open(listing) as file:
        binaries = json.load(file)
    for binary in binaries:
        # Fork for each binary, since two variants of one extension may register the same names.
        if (child := os.fork()) == 0:
            _try(**binary)
            os._exit(0)
        if status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]):
            _report(name=binary["name"], status=status)
    os._exit(0)  # skip torch's slow shutdown


if __name__ == "__main__":
    main()
