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
        prog="archfit",
        description="Builds PyTorch CUDA extensions for your GPUs, torch and CUDA toolkit.",
        epilog="Run `archfit COMMAND --help` for a command's options.",
    )
    parser.add_argument("--version", action="version", version=f"archfit {VERSION}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(command: Command, has_project: bool = True) -> argparse.ArgumentParser:
        sub = commands.add_parser(
            command.__name__, help=command.__doc__, description=command.__doc__, allow_abbrev=False
        )
        sub.set_defaults(command=command)
        about = "Each can also be set in the environment, as in ARCHFIT_CUDA_HOME for --cuda-home."
        if has_project and command is not init:
            about += " Pass the options that a project declares in the same form: --KEY VALUE."
        if has_project:
            sub.add_argument(
                "--project",
                type=Path,
                default=Path(),
                metavar="DIR",
                help="the project's directory (default: the current one)",
            )
        group = sub.add_argument_group("settings", about)
        for key, setting in FIELDS.items():
            group.add_argument(f"--{key}", dest=key, metavar="X", help=setting.metadata["meaning"])
        return sub

    installing, wheels = add(install, has_project=False), add(wheel, has_project=False)
    for sub in (installing, wheels):
        sub.usage = "%(prog)s [options] [pip's options] REQUIREMENT..."
        sub.epilog = "Any other argument goes to pip, such as -r, -e and -i."
        sub.set_defaults(for_pip=[], config_settings=[], as_is=[], rebuild=[], patch=[], env=[])
        sub.add_argument(
            "-C",
            "--config-settings",
            action="append",
            metavar="KEY=VALUE",
            help="set an archfit setting, a project's option, or another build backend's setting",
        )
        sub.add_argument(
            "--as-is",
            action="append",
            metavar="NAME",
            help="take this package's wheel unchecked, or let it build itself as with plain pip",
        )
        sub.add_argument(
            "--patch",
            action="append",
            metavar="NAME=FILE",
            help="apply this patch to a copy of the package's source before building it",
        )
        sub.add_argument(
            "--env",
            action="append",
            metavar="NAME:KEY=VALUE",
            help="set an environment variable for this package's build only",
        )
        sub.add_argument(
            "--no-sources",
            action="store_true",
            help="ignore the URLs and indexes in a package's [tool.uv.sources]",
        )
    installing.add_argument(
        "--reinstall",
        action="store_true",
        help="install the named packages even if they are installed and fit this machine",
    )
    installing.add_argument(
        "--rebuild",
        action="append",
        metavar="NAME",
        help="rebuild an installed package from the same source, for the current torch and GPUs",
    )
    add(check, has_project=False)
    storing = add(store, has_project=False)
    storing.add_argument(
        "action", choices=("list", "prune"), help="list the builds, or remove old ones"
    )
    storing.add_argument(
        "--older-than",
        type=float,
        metavar="DAYS",
        help="for prune: remove the builds that have not been used for this many days",
    )
    converting = add(init)
    converting.add_argument(
        "--write",
        action="store_true",
        help="save the result instead of printing it, and keep the old files under new names",
    )
    source = converting.add_mutually_exclusive_group()
    source.add_argument(
        "--archfit-url",
        metavar="URL",
        help="make the project's builds fetch archfit from this git or wheel URL",
    )
    source.add_argument(
        "--copy",
        action="store_true",
        help="copy archfit into the project, even if it was installed from a git server",
    )
    add(schema, has_project=False)
    planning = add(plan)
    planning.add_argument(
        "--commands", action="store_true", help="also print the compiler and linker commands"
    )
    for sub in (add(doctor), planning):
        sub.add_argument("--json", action="store_true", help="print JSON")
    rendering = add(render)
    rendering.epilog = "With --torch-version and --archs, it needs no torch or CUDA toolkit."
    rendering.add_argument(
        "--out", type=Path, required=True, metavar="DIR", help="where to write the files"
    )
    add(requirements).add_argument(
        "--all",
        action="store_true",
        help="list torch and the CUDA toolkit even if they are already installed",
    )
    tuning, locking = add(tune), add(lock)
    tuning.add_argument("--ray", metavar="ADDRESS", help="spread the work over this Ray cluster")
    tuning.add_argument(
        "--all", action="store_true", help="list every variant, not only the fastest"
    )
    for sub in (tuning, locking):
        sub.add_argument(
            "--out",
            type=Path,
            metavar="FILE",
            help=f"the file to write (default: the project's lock, or {LOCK_FILE})",
        )
        sub.add_argument(
            "--force",
            action="store_true",
            help="overwrite the lock even if tuning results are lost",
        )
    mode = locking.add_mutually_exclusive_group()
    mode.add_argument(
        "--merge", type=Path, nargs="+", metavar="LOCK", help="merge these lock files into one"
    )
    mode.add_argument(
        "--update",
        action="store_true",
        help="pin the current torch and toolkit instead, and keep the tuning results",
    )
    locking.add_argument(
        "--no-project",
        action="store_true",
        help="pin only the GPUs, torch and toolkit, for use with `archfit install --lock`",
    )
    add(cache).add_argument(
        "action", choices=("info", "clean"), help="show the cache's size, or empty it"
    )
    for sub in commands.choices.values():
        sub.set_defaults(flags=[flag for flag in sub._option_string_actions if flag[1] == "-"])
    return parser
