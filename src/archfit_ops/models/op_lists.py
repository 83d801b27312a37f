"""Reads and stores `convert`'s default `ops`: the build's list, or the user's narrower one."""

import json
import os
import warnings
from collections.abc import Iterable
from pathlib import Path

from archfit_ops.models.kinds import TORCH_KINDS
from archfit_ops.operators.build import BUILD, reinstall_command

KINDS = [kind.op for kind in TORCH_KINDS.values()]
BUILT: list[str] = BUILD["options"]["ops"]
_RESET = "python -m archfit_ops ops --reset"


def config_path() -> Path:
    home = os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config"
    return Path(home, "archfit-ops", "config.json")


def checked_ops(ops: str | Iterable[str | type]) -> list[str]:
    """Returns the names of the ops, and raises if one is unknown or was not built.

    Each entry may be a name, several names with commas between them, or a class.
    """
    names: list[str] = []
    for op in [ops] if isinstance(ops, str | type) else ops:
        text = f"nn.{op.__name__}" if isinstance(op, type) else str(op)
        names += filter(None, map(str.strip, text.split(",")))
    if unknown := [name for name in names if name not in KINDS]:
        raise ValueError(f"unknown op {unknown[0]!r}; the valid ones are {', '.join(KINDS)}")
    if absent := [name for name in names if name not in BUILT]:
        raise ValueError(
            f"archfit-ops was built for {', '.join(BUILT)}, without {', '.join(absent)}. "
            f"Build it again:\n  {reinstall_command('ops=' + ','.join(BUILT + absent))}"
        )
    return list(dict.fromkeys(names))


def default_ops() -> list[str]:
    path = config_path()
    if not path.exists():
        return list(BUILT)
    try:
        saved = json.loads(path.read_bytes())["ops"]
        if not isinstance(saved, list):
            raise TypeError("ops is not a list")
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is damaged ({error}); correct it, or run: {_RESET}") from error
    # The file is shared by every environment, and another may have built more.
    if absent := [str(name) for name in saved if name not in BUILT]:
        warnings.warn(f"{path} names {', '.join(absent)}, which this build lacks", stacklevel=3)
    return [name for name in saved if name in BUILT]


def save_default_ops(ops: Iterable[str]) -> None:
    text = json.dumps({"ops": checked_ops(ops)}, indent=1) + "\n"
    path = config_path()
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(f".{os.getpid()}")
    partial.write_text(text)
    partial.replace(path)
