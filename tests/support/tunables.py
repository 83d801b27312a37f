"""A host tunable whose candidates misbehave in every way."""

from support.projects import edit_project, write_project

TABLE = """
[tool.archfit.tunables.double]
template = "double.cpp.j2"
inputs = "tuning:inputs"
reference = "tuning:reference"
cases = {cases}
checks = [{{ size = 7 }}]
group = 8
timeout = 2
spaces = [{{ parameters = {{ kind = {kinds} }} }}]
defaults = [{{ params = {{ kind = "slow" }} }}]
"""
TEMPLATE = """
    #include <cstdint>
    #include <cstdio>
    #include <cstdlib>
    #include <unistd.h>
    {% set bodies = {
      "slow": "usleep(20000);",
      "fast": "usleep(200);",
      "syntax": "this is not C++;",
      "crash": "abort();",
      "late crash": "static int calls; if (++calls > 8) abort();",
      "hang": "pause();",
      "error code": "return 7;",
      "wrong when odd": "size -= size % 2;",
      "idle": "return 0;",
      "undefined": "void absent(); absent();",
      "vandal": "usleep(9000);",
    } %}
    {% for candidate in candidates %}
    extern "C" int {{ candidate.symbol }}(const int* in, int* out, int64_t size) {
      puts("noise that must not disturb the tuner");
      {{ bodies[candidate.params.kind] }}
      for (int i = 0; i < size; ++i) out[i] = 2 * in[i];
      {{ "*const_cast<int*>(in) = 0;" if candidate.params.kind == "vandal" }}
      return 0;
    }
    {% endfor %}
    """
# Logs which worker takes which case. A file named after a case holds it up until it is removed.
TUNING = """
    import os, time
    from array import array

    def inputs(size):
        with open("{root}/log", "a") as log:
            print(size, os.getpid(), os.getppid(), file=log)
        while os.path.exists(f"{root}/hold-{{size}}"):
            time.sleep(0.05)
        return {{"x": array("i", range(1, size + 1)), "out": array("i", [0] * size), "size": size}}

    def reference(x, out, size):
        out[:] = array("i", [2 * value for value in x])  # in place, as NumPy's out= would
        return {{"out": out}}
    """


def doubling_project(root, kinds=("slow", "fast"), sizes=(8, 64)):
    cases = "[" + ", ".join(f"{{ size = {size} }}" for size in sizes) + "]"
    files = {"double.cpp.j2": TEMPLATE, "tuning.py": TUNING.format(root=root), "log": ""}
    return write_project(root, TABLE.format(cases=cases, kinds=list(kinds)), files)


def on_fake_gpus(project):
    """Makes it a GPU tunable. It still runs on the host, so the stand-in driver will do."""
    edit_project(project, "double.cpp.j2", "double.cu.j2")
    (project / "double.cpp.j2").rename(project / "double.cu.j2")
    return project


def logged(root):
    """(size, worker, the worker's parent) for each case that was set up."""
    return [tuple(map(int, line.split())) for line in (root / "log").read_text().splitlines()]
