"""Run as a script, by the interpreter that will import the binaries: loads each, as an import does.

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
    """A library that the loader cannot find is taken from `stand_ins`, and added to `used`."""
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
    del sys.path[0]  # archfit's own folder
    listing, *modules = sys.argv[1:]
    gc.disable()  # it only slows torch's import
    for module in modules:
        __import__(module)
    _report(name="")
    while not os.path.exists(listing):
        time.sleep(0.02)
    with open(listing) as file:
        binaries = json.load(file)
    for binary in binaries:
        # Each in a process of its own: two variants of one extension may register the same names.
        if (child := os.fork()) == 0:
            _try(**binary)
            os._exit(0)
        if status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]):
            _report(name=binary["name"], status=status)
    os._exit(0)  # torch takes long to unload


if __name__ == "__main__":
    main()
