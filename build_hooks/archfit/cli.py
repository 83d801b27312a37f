"""The `archfit` command."""

import argparse
import functools
import json
import shlex
import signal
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from archfit.compiling.store import KINDS, Store
from archfit.config.json_schema import pyproject_schema
from archfit.config.loading import is_project, require_installable
from archfit.config.lock_merging import merge_locks
from archfit.config.lock_writing import LOCK_FILE, require_lock_or_nothing, write_lock
from archfit.config.project import Project
from archfit.config.settings import FIELDS, PYPROJECT, Given
from archfit.planning.inputs import Inputs, gather, to_rewrite_lock
from archfit.planning.plan import Plan
from archfit.planning.planner import make_blueprint, make_plan
from archfit.planning.replay import lock_of
from archfit.planning.requirements import build_requirements
from archfit.planning.summary import announce, as_json, show_extensions
from archfit.planning.units import units_of
from archfit.rendering.renderer import Renderer
from archfit.rendering.user_folder import write_rendered
from archfit.support.console import say, show_table
from archfit.support.errors import ArchfitError, reported, unknown

if TYPE_CHECKING:
    from archfit.adopting.requests import Request

Command = Callable[[argparse.Namespace, Given], int | None]

_NEEDLESS_FLAGS_OF_PIP = {
    "--no-build-isolation": "archfit always builds against the installed torch",
    "--no-cache-dir": "archfit never uses the wheels that pip has built and cached",
}


def _anywhere(args: argparse.Namespace, given: Given) -> Inputs:
    """For commands that need no project, but heed its settings where there is one."""
    project = args.project if is_project(args.project) else Project(args.project)
    return gather(project, given, with_lock=False)


def _plan(inputs: Inputs, enforce_lock: bool = True) -> Plan:
    made = make_plan(inputs, enforce_lock)
    if not (made.tuning or made.stale):
        return made
    from archfit.tuner.lock_review import review_without_building

    return review_without_building(made, enforce_lock)


def _request(args: argparse.Namespace) -> "Request":
    from archfit.adopting.requests import Request

    if not (args.requirements or args.files or args.editable):
        raise ArchfitError("no requirement is named", "name a package, a path, a URL or -r FILE")
    for_pip = [*args.pip_options, *(f"--editable={path}" for path in args.editable)]
    return Request(args.requirements, args.files, args.index_options, for_pip, args.as_is)


def install(args: argparse.Namespace, given: Given) -> None:
    """build anyone's CUDA packages for this machine, unchanged, and install them"""
    from archfit.adopting import commands

    commands.install(_request(args), given, args.reinstall, args.dry_run)


def wheel(args: argparse.Namespace, given: Given) -> None:
    """build as install does, and write the wheels to a directory"""
    from archfit.adopting import commands

    commands.build_wheels(_request(args), given, args.wheel_dir)


def check(args: argparse.Namespace, given: Given) -> int:
    """list the installed extensions that no longer fit this torch or these GPUs"""
    from archfit.adopting import commands

    return 1 if commands.check(given) else 0


def init(args: argparse.Namespace, given: Given) -> None:
    """print, or write, the pyproject.toml that replaces a project's setup.py"""
    from archfit.adopting.migrating import command

    for key in given.keys() - FIELDS.keys():
        raise unknown("argument", f"--{key}", args.flags)
    command.init(args.project, given, args.write, args.archfit_url, args.copy)


def schema(args: argparse.Namespace, given: Given) -> None:
    """print a JSON schema of [tool.archfit], for editors"""
    print(json.dumps(pyproject_schema(), indent=2))


def doctor(args: argparse.Namespace, given: Given) -> int:
    """report GPUs, driver, torch, toolkits, compilers and limits, and try a small build"""
    from archfit.doctor import diagnose

    diagnosis = diagnose(args.project, given)
    if args.json:
        print(json.dumps(diagnosis.as_json(), indent=2))
    else:
        diagnosis.show()
    return 0


def plan(args: argparse.Namespace, given: Given) -> None:
    """show every decision, and what is built and left out; compiles nothing"""
    from archfit.build import check_prerequisites
    from archfit.compiling.preview import commands_of

    if isinstance(args.commands, str):  # a project may have an option of that name
        given, args.commands = {**given, "commands": args.commands}, False
    made = _plan(gather(args.project, given))
    require_installable(args.project)
    commands = commands_of(made) if args.commands else []
    try:
        check_prerequisites(made)
    except ArchfitError as error:  # the rest of the plan is still worth seeing
        made = replace(made, notices=(*made.notices, f"warning: the build would stop: {error}"))
    if args.json:
        listed = [{"for": label, "arguments": words} for label, words in commands]
        print(json.dumps(as_json(made) | ({"commands": listed} if args.commands else {}), indent=2))
        return
    announce(made, sys.stdout)
    show_extensions(made)
    for label, words in commands:
        print(f"\n# {' '.join(label.split())}\n{shlex.join(words)}")


def render(args: argparse.Namespace, given: Given) -> None:
    """write the rendered files; with --torch-version and --archs it needs no torch or toolkit"""
    inputs = gather(args.project, given)
    blueprint = make_blueprint(inputs) if inputs.settings.torch_version else _plan(inputs)
    if inputs.settings.torch_version and blueprint.tuning:
        say("with torch-version no compiler runs, so the lock's headers are not checked")
    for notice in blueprint.notices:
        say(notice)
    print(*write_rendered(args.out, Renderer(blueprint).texts(units_of(blueprint))), sep="\n")


def requirements(args: argparse.Namespace, given: Given) -> None:
    """print what a build would ask for, to fill a wheelhouse or to equip a node"""
    inputs = to_rewrite_lock(gather(args.project, given, with_lock=False))  # `tune` comes later
    print(*inputs.project.build_requires, *build_requirements(inputs, args.all), sep="\n")


def _named_by_project(inputs: Inputs) -> Path | None:
    return inputs.settings.lock if inputs.settings.origin("lock") == PYPROJECT else None


def _to_write_lock(args: argparse.Namespace, given: Given) -> tuple[Inputs, Path]:
    inputs = gather(args.project, given, with_lock=False)
    out = args.out or _named_by_project(inputs) or args.project / LOCK_FILE
    require_lock_or_nothing(out, args.force)  # now, not after an hour of measuring
    return to_rewrite_lock(inputs, out, args.force), out


def tune(args: argparse.Namespace, given: Given) -> None:
    """measure the candidates, print the table and write the lock"""
    from archfit.tuner.api import tune_project

    inputs, out = _to_write_lock(args, given)
    report = tune_project(inputs, args.ray)
    show_table("archfit tune", *report.table(everything=args.all))
    say(report.summary())
    report.write_lock(out, args.force)


def lock(args: argparse.Namespace, given: Given) -> None:
    """write the lock without tuning, merge locks, or move one to this torch and toolkit"""
    if not args.merge and (args.no_project or (args.update and not is_project(args.project))):
        from archfit.adopting import commands

        old = (_anywhere(args, given).settings.lock or Path(LOCK_FILE)) if args.update else None
        out = args.out or old or Path(LOCK_FILE)
        write_lock(out, commands.lock_of_machine(given, old), args.force)
    elif args.merge:
        out = args.out or _named_by_project(_anywhere(args, given)) or args.project / LOCK_FILE
        write_lock(out, merge_locks(args.merge), args.force)
    else:
        if args.update:
            inputs = gather(args.project, given, with_lock=False)
            path = inputs.settings.lock or args.project / LOCK_FILE
            inputs = replace(gather(inputs.project, {**given, "lock": path}), rewrites_lock=True)
            out = args.out or path
        else:
            inputs, out = _to_write_lock(args, given)
        made = _plan(inputs, enforce_lock=not args.update)
        made.require_installed()
        announce(made)
        write_lock(out, lock_of(made), args.force, [stale.table for stale in made.stale])
    say(f"wrote {out}")


def cache(args: argparse.Namespace, given: Given) -> None:
    """show or empty the object and tuning cache"""
    inputs = _anywhere(args, given)
    store = Store(inputs.machine.cache_dir)
    if args.action == "clean":
        say(f"freed {store.trim(0) / 1e6:.1f} MB in {store.directory}")
        return
    sizes = {kind: [size for _, size, _ in store.files(kind)] for kind in KINDS}
    rows = [(kind, str(len(found)), f"{sum(found) / 1e6:.1f}") for kind, found in sizes.items()]
    title = f"{store.directory} (at most {inputs.settings.cache_size:g} GB)"
    show_table(title, ("kind", "entries", "MB"), rows)


def _add_request_arguments(sub: argparse.ArgumentParser) -> None:
    sub.add_argument("requirements", nargs="*", metavar="REQUIREMENT", help="anything pip takes")
    sub.set_defaults(files=[], editable=[], pairs=[], index_options=[], pip_options=[])
    sub.add_argument(
        "-r", "--requirement", dest="files", action="append", type=Path, metavar="FILE"
    )
    sub.add_argument(
        "-C", dest="pairs", action="append", metavar="KEY=VALUE", help="a setting or an option"
    )
    sub.add_argument(
        "--as-is", action="append", default=[], metavar="NAME", help="let it build itself"
    )
    group = sub.add_argument_group("passed to pip")
    for *names, dest, metavar in (
        ("-c", "--constraint", "pip_options", "FILE"),
        ("-i", "--index-url", "index_options", "URL"),
        ("--extra-index-url", "index_options", "URL"),
        ("-f", "--find-links", "index_options", "URL"),
        ("--no-binary", "index_options", "NAME"),
    ):
        spelled = functools.partial("{}={}".format, names[-1])
        group.add_argument(*names, dest=dest, action="append", type=spelled, metavar=metavar)
    for flag, dest in (("--no-index", "index_options"), ("--no-deps", "pip_options")):
        group.add_argument(flag, dest=dest, action="append_const", const=flag)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="archfit", description="Fits a CUDA extension to a machine."
    )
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
        _add_request_arguments(sub)
    installing.add_argument("-e", "--editable", action="append", metavar="PATH")
    installing.add_argument(
        "-U", "--upgrade", dest="pip_options", action="append_const", const="--upgrade"
    )
    installing.add_argument("--reinstall", action="store_true", help="even those that fit")
    installing.add_argument("--dry-run", action="store_true", help="show the plans, and stop")
    wheels.add_argument("-w", "--wheel-dir", type=Path, required=True, metavar="DIR")
    add(check, has_project=False)
    moving = add(init)
    moving.add_argument("--write", action="store_true", help="change the project; no file is lost")
    source = moving.add_mutually_exclusive_group()
    source.add_argument("--archfit-url", metavar="URL", help="where builds get archfit")
    source.add_argument("--copy", action="store_true", help="put a copy of archfit in the project")
    add(schema, has_project=False)
    planning = add(plan)
    planning.add_argument(
        "--commands", nargs="?", const=True, metavar="X", help="alone: also every command line"
    )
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


def _project_options(words: list[str]) -> dict[str, Any]:
    options, remaining = {}, iter(words)
    for word in remaining:
        key, has_value, attached = word.removeprefix("--").partition("=")
        value = attached if has_value else next(remaining, None)
        if not word.startswith("--") or value is None:
            raise ArchfitError(f"cannot use the argument {word!r}", "write settings as --KEY VALUE")
        options[key] = value
    return options


def _without_project(args: argparse.Namespace, words: list[str]) -> dict[str, str]:
    """Requirements may follow any flag. Options need -C, as their values would look like those."""
    for word in words:
        if why := _NEEDLESS_FLAGS_OF_PIP.get(word):
            raise ArchfitError(f"cannot use {word}", f"leave it out; {why}")
        if word.startswith("-") or "requirements" not in args:
            raise unknown("argument", word, args.flags)
        args.requirements.append(word)
    pairs = [pair.partition("=") for pair in getattr(args, "pairs", ())]
    for key, has_value, _ in pairs:
        if not has_value:
            raise ArchfitError(f"cannot use -C {key}", "write it as -C KEY=VALUE")
    return {key: value for key, _, value in pairs}


def main(argv: Sequence[str] | None = None) -> int:
    args, rest = _parser().parse_known_args(argv)
    # Unwinding ends the workers and compilers; a scheduler's SIGTERM would not.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with reported():
            given = {key: value for key in FIELDS if (value := getattr(args, key))}
            more = _project_options(rest) if "project" in args else _without_project(args, rest)
            return args.command(args, {**given, **more}) or 0
    except KeyboardInterrupt:
        say("interrupted; the same command resumes from the cache")
        return 130
