"""Defines the arguments of every command."""

import argparse
from collections.abc import Callable
from pathlib import Path

from archfit.cli.locks import lock, tune
from archfit.cli.packages import check, install, store, wheel
from archfit.cli.projects import cache, doctor, init, plan, render, requirements, schema
from archfit.config.lock_writing import LOCK_FILE
from archfit.config.settings import FIELDS, Given
from archfit.support.release import VERSION

Command = Callable[[argparse.Namespace, Given], int | None]


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="archfit", description="Fits a CUDA extension to a machine."
    )
    parser.add_argument("--version", action="version", version=f"archfit {VERSION}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(command: Command, has_project: bool = True) -> argparse.ArgumentParser:
        sub = commands.add_parser(
            command.__name__, help=command.__doc__, description=command.__doc__, allow_abbrev=False
        )
        sub.set_defaults(command=command)
        about = "A project's options go the same way: --KEY VALUE." if has_project else None
        if has_project:
            sub.add_argument(
                "--project", type=Path, default=Path(), metavar="DIR", help="default: ."
            )
        group = sub.add_argument_group("settings", about)
        for key, setting in FIELDS.items():
            group.add_argument(f"--{key}", dest=key, metavar="X", help=setting.metadata["meaning"])
        return sub

    installing, wheels = add(install, has_project=False), add(wheel, has_project=False)
    for sub in (installing, wheels):
        sub.usage = "%(prog)s [options] [pip's options] REQUIREMENT..."
        sub.epilog = "Every other argument is pip's, such as -r, -e, -i, -U, -w and --dry-run."
        sub.set_defaults(for_pip=[], config_settings=[], as_is=[], rebuild=[], patch=[], env=[])
        sub.add_argument(
            "-C",
            "--config-settings",
            action="append",
            metavar="KEY=VALUE",
            help="a setting, an option of an archfit project, or a key of another backend",
        )
        sub.add_argument(
            "--as-is",
            action="append",
            metavar="NAME",
            help="take its wheel, or let it build itself",
        )
        sub.add_argument(
            "--patch", action="append", metavar="NAME=FILE", help="patch a copy of its source"
        )
        sub.add_argument(
            "--env", action="append", metavar="NAME:KEY=VALUE", help="a variable for its build"
        )
        sub.add_argument("--no-sources", action="store_true", help="ignore [tool.uv.sources]")
    installing.add_argument("--reinstall", action="store_true", help="even those that fit")
    installing.add_argument(
        "--rebuild", action="append", metavar="NAME", help="repeat the install of this package"
    )
    add(check, has_project=False)
    storing = add(store, has_project=False)
    storing.add_argument("action", choices=("list", "prune"))
    storing.add_argument("--older-than", type=float, metavar="DAYS", help="unused for this long")
    moving = add(init)
    moving.add_argument("--write", action="store_true", help="change the project; no file is lost")
    source = moving.add_mutually_exclusive_group()
    source.add_argument("--archfit-url", metavar="URL", help="where builds get archfit")
    source.add_argument("--copy", action="store_true", help="put a copy of archfit in the project")
    add(schema, has_project=False)
    planning = add(plan)
    planning.add_argument("--commands", action="store_true", help="also list every command line")
    for sub in (add(doctor), planning):
        sub.add_argument("--json", action="store_true", help="print JSON")
    add(render).add_argument("--out", type=Path, required=True, metavar="DIR")
    add(requirements).add_argument(
        "--all", action="store_true", help="also the torch and toolkit that this machine has"
    )
    tuning, locking = add(tune), add(lock)
    tuning.add_argument("--ray", metavar="ADDRESS", help="spread the work over this Ray cluster")
    tuning.add_argument("--all", action="store_true", help="list every candidate, not the winners")
    for sub in (tuning, locking):
        sub.add_argument(
            "--out", type=Path, metavar="FILE", help=f"default: the project's {LOCK_FILE}"
        )
        sub.add_argument("--force", action="store_true", help="even if that loses its tuning")
    mode = locking.add_mutually_exclusive_group()
    mode.add_argument("--merge", type=Path, nargs="+", metavar="LOCK", help="join these locks")
    mode.add_argument("--update", action="store_true", help="keep the tuning, take this torch")
    locking.add_argument(
        "--no-project", action="store_true", help="only targets, torch and toolkit, for install"
    )
    add(cache).add_argument("action", choices=("info", "clean"))
    for sub in commands.choices.values():
        sub.set_defaults(flags=[flag for flag in sub._option_string_actions if flag[1] == "-"])
    return parser
