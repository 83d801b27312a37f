"""Runs `archfit install`, `archfit install --rebuild` and `archfit wheel`."""

import contextlib
import os
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from packaging.utils import canonicalize_name

from archfit.check.installed import direct_source, record_of
from archfit.check.receipts import OWN_PREFIX, Receipt, receipt_of, write_receipt
from archfit.check.report import source_arguments, why_not_replaceable
from archfit.check.verdicts import FitChecker
from archfit.config.settings import FIELDS, Given
from archfit.install.builds import Builds, PackageBuildError
from archfit.install.changes import Changes, changes_for, recorded_changes
from archfit.install.channel import Topics
from archfit.install.node import Node, open_node
from archfit.install.recording import receipt_for
from archfit.install.resolution import Resolution
from archfit.support.activity import ACTIVITY, BUILT, phase
from archfit.support.console import display, say
from archfit.support.errors import ArchfitError

_REVIEWING = "planning and judging packages"


@dataclass(frozen=True)
class Request:
    """Holds the arguments of one command. The last four fields are for a rebuild."""

    arguments: Sequence[str]  # pip's arguments, which archfit passes on unread
    given: Given  # settings, and options of archfit projects
    as_is: Sequence[str] = ()
    reinstall: bool = False
    changes: Mapping[str, Changes] = field(default_factory=dict)  # --patch and --env, by name
    uses_sources: bool = True  # whether to follow [tool.uv.sources]
    config: Mapping[str, Any] = field(default_factory=dict)  # --config-settings for the backend
    places: Mapping[str, list[str]] | None = None  # the recorded indexes and --find-links
    # A package's own index from [tool.uv.sources] is here, under the package's name.
    own_places: Mapping[str, Mapping[str, list[str]]] = field(default_factory=dict)
    expected: str | None = None  # the name that the source's package must still have


def _with_display(answer: Callable[..., object]) -> Callable[..., object]:
    """Wraps a handler to show archfit's live display, since pip is silent while it waits."""
    return phase(_REVIEWING)(display()(answer))


def run_pip(command: str, request: Request, environ: Mapping[str, str] = os.environ) -> None:
    """Runs pip's `install` or `wheel` command, with archfit doing the builds.

    pip installs nothing until every build has succeeded.
    """
    options = {key: value for key, value in request.given.items() if key not in FIELDS}
    started, before, ACTIVITY.packages = time.monotonic(), ACTIVITY.seconds(), {}
    with (
        phase(_REVIEWING),
        open_node(request.given, environ) as node,
        contextlib.closing(
            Builds(node, options, request.as_is, request.changes, request.uses_sources)
        ) as builds,
    ):
        resolution = Resolution(node, builds, request.reinstall)
        node.pip.own_places.update(request.own_places)

        def metadata(config: Mapping[str, Any], **details: Any) -> str | dict[str, str]:
            config = {**config, **request.config}
            try:
                return builds.metadata(config=config, known_as=request.expected, **details)
            except PackageBuildError as error:
                if not resolution.staging.defer(error):
                    raise
                return {"deferred": error.name}

        def resolved(packages: list[Mapping[str, Any]]) -> list[str]:
            is_absent = request.expected and all(p["name"] != request.expected for p in packages)
            if is_absent and not resolution.staging.deferred:
                raise ArchfitError(
                    f"the source that {request.expected} came from now holds another package",
                    "name its present source: archfit install --reinstall REQUIREMENT",
                )
            return resolution.review(packages)

        topics: Topics = {
            "metadata": _with_display(metadata),
            "sources": builds.sources,
            "resolved": _with_display(resolved),
            "stage": _with_display(resolution.staging.stage_for_deferred),
            "accepted": _with_display(resolution.accept),
            "wheel": _with_display(resolution.build),
        }
        if not node.pip.run(command, request.arguments, request.places, topics):
            raise _failure(command, resolution.unfit_wheels, builds)
        names = (package.builder.name for package in builds.packages.values())
        seen = {*map(canonicalize_name, names), *(package.name for package in resolution.packages)}
        for name in sorted(builds.as_is - seen):
            say(f"warning: --as-is {name} had no effect: no package here has that name")
        pip_options = node.pip.options
        is_elsewhere = pip_options.target_dir or pip_options.prefix_path or pip_options.root_path
        if command == "install" and not (pip_options.dry_run or is_elsewhere):
            _after_installing(node, builds, resolution)
    if BUILT in ACTIVITY.packages.values():
        say(f"{time.monotonic() - started:.1f} s in all: {ACTIVITY.spent_since(before)}")


def _failure(command: str, refused: Mapping[str, str], builds: Builds) -> ArchfitError:
    if refused:
        unchanged = [name for name in sorted(refused) if not builds.changes_of(name)]
        return ArchfitError(
            "\n  ".join(["pip finds no other wheel or sdist in its place:", *refused.values()]),
            "name a release that fits, or the source by its folder or git URL"
            + "".join(f"; --as-is {name} takes the wheel as it is" for name in unchanged[:1]),
        )
    return ArchfitError(
        f"pip {command} failed, as it says above",
        "correct what it names. If that is a conflict with the installed torch or its "
        "libraries, which always stay, pick another release or pass --no-deps",
    )


def _after_installing(before: Node, builds: Builds, resolution: Resolution) -> None:
    """Writes a receipt for each new extension, and warns of the packages that do not fit.

    A mismatch is not an error, since an image may be built for other GPUs than its builder has.
    """
    node = before.with_variables({})  # Probe again, because pip may have installed torch.
    gpus = before.asked_gpus
    # A broken driver must not fail here: naming the targets is the way to build without one.
    with contextlib.suppress(ArchfitError):
        gpus = tuple(gpu.target for gpu in before.machine.driver.gpus) or gpus
    installed = node.installed()
    checker = FitChecker(node.machine, gpus, installed)
    for package in resolution.packages:
        if package.name not in installed:
            continue
        verdict = checker.verdict_on(installed[package.name])
        if package.is_new and (verdict or builds.changes_of(package.name)):
            checksum = resolution.checksums.get(package.name, "")
            receipt = receipt_for(before, builds, package, checksum)
            compiled_nothing = package.name in resolution.first_imports.compiled_nothing
            write_receipt(
                installed[package.name], replace(receipt, asks_for_nothing=compiled_nothing)
            )
            verdict = None if compiled_nothing else verdict
        if verdict and verdict.is_misfit:
            say(f"warning: {package.name} does not fit: {verdict.reason}; see archfit check")


def rebuild(name: str, request: Request) -> None:
    """Installs a package again from the same source, with its first build's settings."""
    with open_node(request.given) as node:
        installed = node.installed().get(canonicalize_name(name))
        if installed is None:
            raise ArchfitError(
                f"{name} is not installed in {node.user.prefix}", "check the name, or --python"
            )
        if problem := why_not_replaceable(installed, node.user):
            raise ArchfitError(*problem)
        verdict = FitChecker(node.machine, (), node.installed()).verdict_on(installed)
        arguments = source_arguments(installed, bool(verdict and verdict.needs_another_release))
        if arguments is None:
            raise ArchfitError(
                f"the source that {name} came from is unknown, or it is gone",
                "name it yourself: archfit install --reinstall REQUIREMENT",
            )
        receipt = receipt_of(installed) or Receipt()
        key = canonicalize_name(name)
        added = changes_for([key], request.changes)
        receipt.require_secrets(name, {**os.environ, **added.variables}, request.config)
        recorded = dict((record_of(installed, node.user) or {}).get("settings", {}))
        if node.asked_targets.value and node.asked_targets.origin != "gpus":
            recorded.pop("archs", None)
        if receipt.sha256 and not direct_source(installed):
            path = node.new_folder() / "requirements.txt"  # pip takes a hash only from a file
            path.write_text(f"{arguments.pop()} --hash=sha256:{receipt.sha256}\n")
            arguments.append(f"--requirement={path}")
        if receipt.login:  # pip leaves it out of its own record of the URL
            arguments[-1] = arguments[-1].replace("://", f"://{receipt.login_with(os.environ)}@", 1)
        _explain_variables(name, receipt, added)
        places = receipt.places_with(os.environ)
        own = {
            kind.removeprefix(OWN_PREFIX): places.pop(kind)
            for kind in [*places]
            if OWN_PREFIX in kind
        }
        changes = recorded_changes(receipt, os.environ).without(added) | added
        again = replace(
            request,
            arguments=[*receipt.arguments, *arguments, *request.arguments],
            given={**recorded, **receipt.settings, **request.given},
            as_is=[*request.as_is, *receipt.as_is],
            reinstall=True,
            changes={key: changes} if changes else {},
            expected=key,
            config={**receipt.config, **request.config},
            places=places,
            own_places={key: own} if own else {},
        )
        variables = {**os.environ, **receipt.variables}
        run_pip("install", again, {k: v for k, v in variables.items() if v is not None})


def _explain_variables(name: str, receipt: Receipt, added: Changes) -> None:
    """Says which of today's variables a rebuild ignores, and which secret ones it takes."""
    for variable, value in receipt.variables.items():
        if os.environ.get(variable, value) != value:
            say(
                f"ignoring today's {variable}, since {name} was built "
                f"{'without it' if value is None else 'with another value'}; "
                "archfit install --reinstall REQUIREMENT uses today's"
            )
    own = (variable for variable, value in receipt.own_variables.items() if value is None)
    for variable in sorted({*receipt.secret_variables, *own} - {*added.variables}):
        say(f"using today's {variable}, since the one that {name} was built with may be secret")
