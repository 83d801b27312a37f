"""A script that prints the CUDA driver's version and GPUs as JSON. It runs in a child process."""

import ctypes
import json
from typing import Any

_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76


def query() -> dict[str, Any]:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return {"loaded": False}

    def integer(function: str, *arguments: int) -> int:
        value = ctypes.c_int()
        if status := getattr(driver, function)(ctypes.byref(value), *arguments):
            raise RuntimeError(function, status)
        return value.value

    version = ctypes.c_int()
    driver.cuDriverGetVersion(ctypes.byref(version))
    answer: dict[str, Any] = {"loaded": True, "version": version.value, "gpus": []}
    try:
        if status := driver.cuInit(0):
            raise RuntimeError("cuInit", status)
        for index in range(integer("cuDeviceGetCount")):
            device = integer("cuDeviceGet", index)
            name = ctypes.create_string_buffer(256)
            driver.cuDeviceGetName(name, len(name), device)
            answer["gpus"].append(
                {
                    "index": index,
                    "name": name.value.decode(errors="replace"),
                    "major": integer("cuDeviceGetAttribute", _CAPABILITY_MAJOR, device),
                    "minor": integer("cuDeviceGetAttribute", _CAPABILITY_MINOR, device),
                }
            )
    except RuntimeError as error:
        answer["call"], answer["status"] = error.args
    return answer


if __name__ == "__main__":
    print(json.dumps(query()))
