"""The commands that inspect or convert a project, or inspect the machine.

The commands' docstrings are their `--help` texts.
"""

import argparse
import importlib.util
import json
import shlex
import sys
from dataclasses import replace

from archfit.compiling.cache.entries import KINDS, Cache
from archfit.config.json_schema import pyproject_schema
from archfit.config.loading import is_project, require_installable
from archfit.config.project import Project
from archfit.config.settings import FIELDS, Given
from archfit.planning.inputs import Inputs, gather_inputs, to_rewrite_lock
from archfit.planning.plan import Plan
from archfit.planning.planner import make_plan, make_render_plan
from archfit.planning.requirements import build_requirements
from archfit.planning.summary import as_json, show_extensions, show_plan
from archfit.planning.units import units_of
from archfit.rendering.renderer import Renderer
from archfit.rendering.user_folder import write_rendered
from archfit.support.console import say, show_table
from archfit.support.errors import ArchfitError, missing_extra, unknown


def inputs_with_optional_project(args: argparse.Namespace, given: Given) -> Inputs:
    """Returns the inputs for a command that needs no project, with a project's settings if any."""
    project = args.project if is_project(args.project) else Project(args.project)
    return gather_inputs(project, given, with_lock=False)


def reviewed_plan(inputs: Inputs, enforce_lock: bool = True) -> Plan:
    """Returns the plan, after checking that the lock's tuning choices are still valid."""
    build_plan = make_plan(inputs, enforce_lock)
    if not (build_plan.tuning or build_plan.stale):
        return build_plan
    from archfit.tuner.lock_review import review_without_building

    return review_without_building(build_plan, enforce_lock)


def init(args: argparse.Namespace, given: Given) -> None:
    """convert a project's setup.py to a pyproject.toml that builds with archfit"""
    if importlib.util.find_spec("tomlkit") is None:
        raise missing_extra("archfit init", "tomlkit", "cli")
    from archfit.init import command

    for key in given.keys() - FIELDS.keys():
        raise unknown("argument", f"--{key}", args.flags)
    command.init(args.project, given, args.write, args.archfit_url, args.copy)


def schema(args: argparse.Namespace, given: Given) -> None:
    """print the JSON schema of [tool.archfit], for editors"""
    print(json.dumps(pyproject_schema(), indent=2))


def doctor(args: argparse.Namespace, given: Given) -> int:
    """check the GPUs, driver, torch, CUDA toolkits and compilers, and try a small build"""
    from archfit.doctor import diagnose

    diagnosis = diagnose(args.project, given)
    if args.json:
        print(json.dumps(diagnosis.as_json(), indent=2))
    else:
        diagnosis.show()
    return 0


def plan(args: argparse.Namespace, given: Given) -> None:
    """show which GPUs, tools and sources a project's build would use, without building it"""
    from archfit.build import check_prerequisites
    from archfit.compiling.preview import commands_of

    build_plan = reviewed_plan(gather_inputs(args.project, given))
    require_installable(args.project)
    commands = commands_of(build_plan) if args.commands else []
    try:
        check_prerequisites(build_plan)
    except ArchfitError as error:  # the rest of the plan is still worth seeing
        build_plan = replace(
            build_plan, notices=(*build_plan.notices, f"warning: the build would stop: {error}")
        )
    if args.json:
        listed = [{"for": label, "arguments": words} for label, words in commands]
        print(
            json.dumps(
                as_json(build_plan) | ({"commands": listed} if args.commands else {}), indent=2
            )
        )
        return
    show_plan(build_plan, sys.stdout)
    show_extensions(build_plan)
    for label, words in commands:
        print(f"\n# {' '.join(label.split())}\n{shlex.join(words)}")


def render(args: argparse.Namespace, given: Given) -> None:
    """render a project's templates to a directory, without building it"""
    inputs = gather_inputs(args.project, given)
    render_plan = (
        make_render_plan(inputs) if inputs.settings.torch_version else reviewed_plan(inputs)
    )
    if inputs.settings.torch_version and render_plan.tuning:
        say("the lock is not checked for changed headers, since --torch-version runs no compiler")
    for notice in render_plan.notices:
        say(notice)
    print(*write_rendered(args.out, Renderer(render_plan).texts(units_of(render_plan))), sep="\n")


def requirements(args: argparse.Namespace, given: Given) -> None:
    """print the packages that a project's build needs, for example for an offline build"""
    # The project's lock may not exist yet, since `archfit tune` needs these requirements first.
    inputs = to_rewrite_lock(gather_inputs(args.project, given, with_lock=False))
    print(*inputs.project.build_requires, *build_requirements(inputs, args.all), sep="\n")


def cache(args: argparse.Namespace, given: Given) -> None:
    """show the size of the cache of compiled objects and tuning results, or empty it"""
    inputs = inputs_with_optional_project(args, given)
    kept = Cache(inputs.machine.cache_dir)
    if args.action == "clean":
        say(f"freed {kept.trim(0) / 1e6:.1f} MB in {kept.directory}")
        return
    sizes = {kind: [size for _, size, _ in kept.files(kind)] for kind in KINDS}
    rows = [(kind, str(len(found)), f"{sum(found) / 1e6:.1f}") for kind, found in sizes.items()]
    title = f"{kept.directory} (at most {inputs.settings.cache_size:g} GB)"
    show_table(title, ("kind", "entries", "MB"), rows)
