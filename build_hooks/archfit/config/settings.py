"""Defines the settings, and reads them from `-C`, flags, the environment and pyproject.toml."""

import dataclasses
import math
import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from archfit.config.from_table import key_of, require_plain
from archfit.config.options import parse_bool, parse_option
from archfit.config.project import Project
from archfit.support.errors import ArchfitError, unknown
from archfit.support.versions import parse_version

Parser = Callable[[str, str], Any]
Given = Mapping[str, Any]
PYPROJECT = "pyproject.toml"
MAX_SECONDS = 86_400  # the upper limit of every timeout


def _text(text: str, where: str) -> str:
    return text.strip()


def _one_of(*choices: str) -> Parser:
    def parse(text: str, where: str) -> str:
        if text.strip().lower() not in choices:
            raise unknown("value", text, choices, where)
        return text.strip().lower()

    return parse


def _number(kind: type[int] | type[float], zero: bool = False, most: float = math.inf) -> Parser:
    def parse(text: str, where: str) -> float:
        try:
            value = kind(text)
            if math.isfinite(value) and value <= most and (value > 0 or (zero and value == 0)):
                return value
        except (ValueError, OverflowError):
            pass
        bound = f" up to {most:g}" if most < math.inf else ""
        noun = "whole number" if kind is int else "number"
        raise ArchfitError(f"{where} is {text!r:.80}", f"give a positive {noun}{bound}")

    return parse


def _version(text: str, where: str) -> str:
    return str(parse_version(text, where))


def _label(text: str, where: str) -> str:
    if not re.fullmatch(r"\+?[a-z0-9]+([._-][a-z0-9]+)*", text.strip(), re.I | re.A):
        raise ArchfitError(f"{where} is {text!r:.80}", "give auto, or letters, digits and dots")
    return text.strip().removeprefix("+")


def _cuda(text: str, where: str) -> Any:
    if where == "FORCE_CUDA":  # 0 means "not forced", as in other projects
        return "on" if parse_bool(text, where) else "auto"
    return _one_of("auto", "on", "off")(text, where)


def _setting(
    meaning: str, parse: Parser | None = _text, default: Any = None, also: tuple[str, ...] = ()
) -> Any:
    """Declares a setting's field.

    `parse=None` marks a path. `also` lists conventional environment variables that set it too.
    """
    return field(default=default, metadata={"meaning": meaning, "parse": parse, "also": also})


@dataclass(frozen=True)
class Settings:
    archs: str | None = _setting("GPUs to build for", also=("TORCH_CUDA_ARCH_LIST",))
    tune: str = _setting(
        "how much to tune: off, quick or full", _one_of("off", "quick", "full"), "off"
    )
    lock: Path | None = _setting("a lock file to replay", None)
    cuda: str = _setting(
        "whether to build CUDA sources: auto, on or off", _cuda, "auto", ("FORCE_CUDA",)
    )
    cuda_home: str | None = _setting(
        "the CUDA toolkit's folder, or pip for NVIDIA's compiler wheels",
        also=("CUDA_HOME", "CUDA_PATH"),
    )
    cutlass_dir: Path | None = _setting(
        "CUTLASS headers, instead of the nvidia-cutlass wheel", None, also=("CUTLASS_DIR",)
    )
    python: str | None = _setting("the interpreter whose torch to build against")
    torch_version: str | None = _setting(
        "the torch to fetch if none is installed; by default the lock's, else the newest tested",
        _version,
    )
    local_version: str | None = _setting(
        "a +local label for the wheel: text, or auto to name its torch and CUDA", _label
    )
    jobs: int | None = _setting(
        "how many compilers run at once; by default what the CPU and memory limits allow",
        _number(int),
        also=("MAX_JOBS",),
    )
    launcher: str | None = _setting("a compiler launcher, such as ccache or sccache")
    repairs: bool = _setting(
        "repair old sources that fail on a new torch or CUDA", parse_bool, True
    )
    lean_headers: bool = _setting(
        "compile faster by pruning unused parts of torch's headers", parse_bool, True
    )
    load_check: bool = _setting("check that the new binaries load", parse_bool, True)
    build_dir: Path | None = _setting(
        "objects and the log go in its subfolder archfit/; by default build", None
    )
    cache_dir: Path | None = _setting(
        "the object and tuning cache; by default ~/.cache/archfit", None
    )
    cache_size: float = _setting("the cache's size limit in GB", _number(float), 5.0)
    wheel_store: Path | None = _setting("a directory of finished builds that machines share", None)
    script_timeout: float = _setting(
        "seconds that another project's setup.py may take, compiling aside",
        _number(float, most=MAX_SECONDS),
        900.0,
    )
    driver_timeout: float = _setting(
        "seconds to wait for the CUDA driver", _number(float, most=MAX_SECONDS), 30.0
    )
    tune_cases: Path | None = _setting("a TOML file of more shapes to tune for", None)
    tune_budget: float = _setting("seconds of timing for one GPU model", _number(float), 600.0)
    tune_samples: int | None = _setting(
        "try a random sample of this many candidates, not all", _number(int)
    )
    tune_seed: int = _setting("the seed of that sample", _number(int, zero=True), 0)
    retune: bool = _setting("measure again what the cache or the lock holds", parse_bool, False)

    options: Mapping[str, Any] = field(default_factory=dict)  # only those that were set
    origins: Mapping[str, str] = field(default_factory=dict)  # where each key was set

    def origin(self, key: str) -> str:
        return self.origins.get(key, "default")


FIELDS = {key_of(f.name): f for f in dataclasses.fields(Settings) if f.metadata}
KEYS = tuple(FIELDS)


def variable_of(key: str) -> str:
    return "ARCHFIT_" + key.upper().replace("-", "_")


def resolve_settings(
    project: Project, given: Given, environ: Mapping[str, str], cwd: Path
) -> Settings:
    """Takes each setting from `given`, else from the environment, else from pyproject.toml.

    `given` holds the values from `-C` or the command line. A relative path starts at `cwd`, or at
    the project's root if it comes from pyproject.toml.
    """
    options = project.config.options
    for key in given:
        if key not in FIELDS and key not in options:
            raise unknown("setting", key, [*FIELDS, *options])

    def sources(key: str) -> Iterator[tuple[str, object]]:
        yield key, given.get(key)
        also = FIELDS[key].metadata["also"] if key in FIELDS else [options[key].env]
        for variable in filter(None, (variable_of(key), *also)):
            yield variable, environ.get(variable)
        yield PYPROJECT, project.settings.get(key)

    values: dict[str, Any] = {"options": {}, "origins": {}}
    for key in (*FIELDS, *options):
        is_list = key == "archs" or (key in options and isinstance(options[key].default, list))
        texts = ((origin, _as_text(value, is_list)) for origin, value in sources(key))
        # A value of only quotes and spaces counts as unset, except for a text option.
        blank = "" if key in options and isinstance(options[key].default, str) else "\"' \t\r\n"
        origin, text = next(((o, t) for o, t in texts if t.strip(blank)), ("", ""))
        if not origin:
            continue
        values["origins"][key] = origin
        where = f"{key} in {PYPROJECT}" if origin == PYPROJECT else origin
        require_plain(text, where)
        if key in options:
            values["options"][key] = parse_option(key, options[key], text, where)
        elif parse := FIELDS[key].metadata["parse"]:
            values[FIELDS[key].name] = parse(text, where)
        else:
            base = project.root if origin == PYPROJECT else cwd
            values[FIELDS[key].name] = Path(os.path.realpath(base / os.path.expanduser(text)))
    return Settings(**values)


def _as_text(value: object, is_list: bool) -> str:
    """Returns a setting's value as text.

    A repeated key arrives as a list. A list setting joins the entries, and any other takes the
    last.
    """
    if isinstance(value, list | tuple):
        return ",".join(map(str, value if is_list else value[-1:]))
    return "" if value is None else str(value)
