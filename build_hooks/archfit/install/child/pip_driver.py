"""Runs pip's own `install` or `wheel` command, and lets archfit decide and build along the way.

Every private interface of pip that archfit uses is in this module. Its arguments come through the
channel, so that no other process can see a password among them.
"""

import base64
import contextlib
import copy
import functools
import importlib
import importlib.util
import logging
import os
import pickle
import runpy
import sys
from collections.abc import Iterator
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from .channel import ask

RUNNER = "pip/__pip-runner__.py"  # This script runs that copy of pip in any interpreter.
_OTHER_DESTINATIONS = ("target_dir", "prefix_path", "root_path")
_REPORTED = (*_OTHER_DESTINATIONS, "dry_run", "wheel_dir", "trusted_hosts", "build_constraints")
# These options say what the user installs and where, so they are reset to fetch build requirements.
_RESET_FOR_A_FETCH: dict[str, Any] = {
    **{name: [] for name in ("requirements", "editables", "dependency_groups")},
    "requirements_from_scripts": [],
    **dict.fromkeys((*_OTHER_DESTINATIONS, "json_report_file", "log", "config_settings", "python")),
    **dict.fromkeys(("use_user_site", "dry_run", "require_hashes", "upgrade", "compile"), False),
    **dict.fromkeys(("ignore_dependencies", "only_dependencies", "warn_about_conflicts"), False),
    **dict.fromkeys(("force_reinstall", "ignore_installed"), False),
}


class _DeferredError(Exception):
    """Says that a source needs another package to give its metadata. The text is its name."""


def _pip(name: str) -> Any:
    return importlib.import_module(f"pip._internal.{name}")


def _vendored(name: str) -> Any:
    return importlib.import_module(f"pip._vendor.{name}")


def _canonical(name: str) -> str:
    return str(_vendored("packaging.utils").canonicalize_name(name))


def _replace(owner: object, name: str, replacement: object) -> None:
    """Sets an attribute that must exist, so that a pip which has renamed it fails loudly."""
    getattr(owner, name)
    setattr(owner, name, replacement)


def _call_hook(caller: Any, hook: str, arguments: dict[str, Any]) -> Any:
    """Replaces pip's call to a build backend with a request to archfit."""
    if hook == "_supported_features":
        return ["build_editable"]
    answer = ask(
        "metadata" if hook.startswith("prepare_metadata") else "wheel",
        source=caller.source_dir,
        directory=arguments.get("wheel_directory") or arguments["metadata_directory"],
        editable=hook.endswith("editable"),
        config=arguments["config_settings"] or {},
    )
    if isinstance(answer, dict):
        raise _DeferredError(answer["deferred"])
    return answer


def _constraint(text: str) -> Any:
    return _pip("req.constructors").install_req_from_line(text, constraint=True)


def _places(options: Any) -> dict[str, list[str]]:
    """Returns where pip looks for packages: its indexes and its --find-links."""
    indexes = [] if options.no_index else [options.index_url, *options.extra_index_urls]
    links = [os.path.abspath(p) if os.path.exists(p) else p for p in options.find_links]
    return {"indexes": indexes, "links": links}


def _set_places(options: Any, indexes: list[str], links: list[str]) -> None:
    options.no_index, options.find_links = not indexes, list(links)
    options.index_url, *options.extra_index_urls = indexes or [options.index_url]


def _read_conda_files() -> None:
    """Patches pip to accept a conda environment file as a requirements file.

    Relative paths start at the file's folder, because conda runs pip there.
    """
    files, commands = _pip("req.req_file"), _pip("cli.req_command")
    get_content, parse, suffixes = (
        files.get_file_content,
        files.parse_requirements,
        (".yml", ".yaml"),
    )

    def content_of(name: str, *args: Any, **more: Any) -> tuple[str, str]:
        place, text = get_content(name, *args, **more)
        return place, ask("conda_file", path=name, text=text) if name.endswith(suffixes) else text

    def parse_there(name: str, **more: Any) -> Iterator[Any]:
        if not (name.endswith(suffixes) and os.path.isfile(name)):
            yield from parse(name, **more)
            return
        before, path, finder = os.getcwd(), os.path.abspath(name), more["finder"]
        known = len(finder.find_links)
        os.chdir(os.path.dirname(path))
        try:
            yield from parse(path, **more)
            for urls in (finder.find_links, finder.index_urls):
                start = known if urls is finder.find_links else 0
                urls[start:] = [
                    os.path.abspath(u) if os.path.exists(u) else u for u in urls[start:]
                ]
        finally:
            os.chdir(before)

    _replace(files, "get_file_content", content_of)
    _replace(commands, "parse_requirements", parse_there)


def _accept_local_labels() -> None:
    """Patches pip to accept an sdist whose script adds a local label, as in 1.0+cu130.

    pip would discard that sdist, and then each older one, for differing from its file's name.
    """
    kind = _pip("resolution.resolvelib.candidates").LinkCandidate
    check = kind._check_metadata_consistency

    def check_release(self: Any, dist: Any) -> None:
        release = _vendored("packaging.version").parse(dist.version.public)
        if self._version == release and not self.source_link.is_wheel:
            self._version = dist.version
        check(self, dist)

    _replace(kind, "_check_metadata_consistency", check_release)


def _keep_to_own_indexes(finder: Any, own_places: dict[str, Any], make_finder: Any) -> None:
    """Makes `finder` look for each package in `own_places` only on that package's own index."""
    finder_for = functools.cache(lambda name: make_finder(own_places[name]))

    def route(method: str, usual: Any, project_name: str, *args: Any, **more: Any) -> Any:
        name = _canonical(project_name)
        find = getattr(finder_for(name), method) if name in own_places else usual
        return find(project_name, *args, **more)

    for method in ("find_all_candidates", "find_best_candidate"):
        _replace(finder, method, functools.partial(route, method, getattr(finder, method)))


class _RequirementFactory:
    """Wraps pip's factory of requirements, to leave out the sources that archfit has deferred."""

    def __init__(self, factory: Any) -> None:
        self.deferred: set[Any] = set()  # the names and links of the deferred sources
        # Each pair is a project's link and a dependency that its [tool.uv.sources] redirects.
        self.sourced: set[tuple[Any, str]] = set()
        self._factory, self._make_candidate = factory, factory._make_candidate_from_link
        _replace(factory, "_make_candidate_from_link", self._candidate)
        if make := getattr(factory, "_make_requirements_from_install_req", None):
            self._original_make, factory._make_requirements_from_install_req = make, self.make
        else:  # before pip 23.3
            make_one = factory._make_requirement_from_install_req
            self._original_make = lambda *args: filter(None, [make_one(*args)])
            factory._make_requirement_from_install_req = lambda *a, **k: next(
                iter(self.make(*a, **k)), None
            )

    def _candidate(self, *args: Any, **more: Any) -> Any:
        try:
            return self._make_candidate(*args, **more)
        except _DeferredError:
            self._defer(more["name"])
            raise

    def _defer(self, *keys: Any) -> None:
        self.deferred.update(filter(None, keys))
        # Otherwise pip would think that the source is still being built.
        self._factory.preparer.build_tracker.cleanup()

    def make(self, wanted: Any, requested_extras: Any = ()) -> list[Any]:
        name = wanted.name and _canonical(wanted.name)
        if (wanted.link or name) in self.deferred:
            return []
        if (getattr(wanted.comes_from, "link", None), name) in self.sourced:
            wanted.req = copy.copy(wanted.req)  # uv takes whichever version the source has
            wanted.req.specifier = type(wanted.req.specifier)()
        try:
            return list(self._original_make(wanted, requested_extras))
        except _DeferredError as error:
            self._defer(wanted.link, name or _canonical(str(error)))
            return []


def _is_project(wanted: Any) -> bool:
    return bool(wanted.link and (wanted.link.is_vcs or wanted.link.is_existing_dir()))


def _from_uv_sources(
    roots: list[Any], requirements: _RequirementFactory, kept: list[str]
) -> list[Any]:
    """Returns the dependencies that local and git projects take from a path or a URL.

    The caller puts them first among the root requirements, so no index is asked for those names.
    """
    constructors, added, seen = _pip("req.constructors"), [], set()
    direct = [r for r in roots if r.link and not r.constraint and r.match_markers()]
    made = {r: requirements.make(r) for r in direct}
    chosen = {each.project_name: r for r in direct for each in made[r]}
    waiting = [(r, frozenset(r.extras)) for r in direct]
    for wanted, extras in waiting:
        found = requirements.make(wanted) if _is_project(wanted) else []
        candidate = found[0].get_candidate_lookup()[0] if found else None
        if candidate is None or (wanted.link, extras) in seen:
            continue
        seen.add((wanted.link, extras))
        project = getattr(candidate, "base", candidate)
        own = project.get_install_requirement()
        needs = [
            r for r in project.dist.iter_dependencies(extras) if _canonical(r.name) not in kept
        ]
        origins = ask(
            "sources",
            source=os.path.abspath(own.unpacked_source_directory),
            clone=[own.source_dir, own.link.url] if own.link.is_vcs and not own.editable else None,
            needs=[_canonical(r.name) for r in needs if not r.url],
            extras=sorted(extras),
        )
        requirements.sourced.update((own.link, name) for name in origins)
        for needed in needs:
            name = _canonical(needed.name)
            url, editable = (needed.url, False) if needed.url else origins.get(name, (None, False))
            if url and name not in chosen:
                make = getattr(
                    constructors, f"install_req_from_{'editable' if editable else 'line'}"
                )
                chosen[name] = make(url, comes_from=own)
                chosen[name].req = _constraint(name).req  # so pip checks the name of what it finds
                added += [] if needed.url else [chosen[name]]
            if name in chosen:
                waiting.append((chosen[name], frozenset(needed.extras)))
    return added


class _SatisfiedSummary:
    """Merges pip's "already satisfied" lines for dependencies into one. torch alone has thirty."""

    def __init__(self) -> None:
        self._logger, self._names = _pip("operations.prepare").logger, set[str]()
        if not self._logger.isEnabledFor(_pip("utils._log").VERBOSE):
            self._logger.addFilter(self._is_shown)

    def _is_shown(self, record: logging.LogRecord) -> bool:
        if not (isinstance(record.args, tuple) and record.args[:1] == ("already satisfied",)):
            return True
        wanted: Any = record.args[1]
        self._names.update([_canonical(wanted.name)] if wanted.comes_from else [])
        return not wanted.comes_from  # one from the command line keeps its own line

    def report(self, kept: set[str]) -> None:
        if count := len(self._names & kept):
            self._logger.info("Requirements already satisfied: %d (-v lists them)", count)


class _ResolveLoop:
    """Wraps pip's resolver, and reruns it until archfit accepts all that pip keeps or installs."""

    def __init__(
        self, resolver: Any, task: dict[str, Any], options: Any, ignores_installed: bool
    ) -> None:
        self._resolver, self._resolve, self._factory = resolver, resolver.resolve, resolver.factory
        self._installed = dict(self._factory._installed_dists)
        self._options, self._ignores_installed, self._has_torch = (
            options,
            ignores_installed,
            "torch" in task["kept"],
        )
        self._task, self._requirements = task, _RequirementFactory(self._factory)
        self._satisfied = _SatisfiedSummary()
        is_forced = ignores_installed or getattr(options, "force_reinstall", False)
        self._hidden = self._installed.keys() - task["kept"] if is_forced else set()
        for name in self._installed.keys() & task["built_here"]:
            self._forget_torch_pin(self._installed[name])

    @staticmethod
    def _forget_torch_pin(installed: Any) -> None:
        """Hides from pip the torch requirement of an installed package that archfit built.

        After a torch upgrade the package needs a rebuild, and not another release.
        """
        listed = installed.iter_dependencies
        installed.iter_dependencies = lambda *a, **k: (
            r for r in listed(*a, **k) if r.name != "torch"
        )

    def _must_inspect(self, name: str, wheel: Any, chosen: dict[str, Any]) -> bool:
        """Returns whether a dry run must download this wheel for archfit to inspect."""
        # Any wheel may hold the module that a deferred source lacks.
        if self._requirements.deferred:
            return self._has_torch or "torch" not in chosen
        is_pure = wheel.link.filename.endswith("-none-any.whl")
        return self._has_torch and (not is_pure or "torch" in self._needs(name))

    def _needs(self, name: str) -> list[str]:
        """Returns the names of the package's direct dependencies in the resolver's result."""
        result = self._resolver._result
        nodes = (node for node, each in result.mapping.items() if each.project_name == name)
        children = (child for node in nodes for child in result.graph.iter_children(node))
        return sorted({child.partition("[")[0] for child in children} - {name})

    def _has_sdist(self, candidate: Any, own: Any) -> bool:
        """Returns whether pip could take an sdist of the same release in place of this wheel.

        If the requirement lists hashes, the sdist's must be among them.
        """
        hashes = own.hashes(trust_internet=False)
        return not own.original_link and any(
            other.version == candidate.version
            and not (other.link.is_wheel or other.link.is_yanked)
            and (not hashes or other.link.is_hash_allowed(hashes))
            for other in self._factory._finder.find_all_candidates(candidate.project_name)
        )

    def _download(self, new: dict[str, Any], chosen: dict[str, Any]) -> None:
        wanted = list(new.values())
        if getattr(self._options, "dry_run", False):
            wanted = [
                r for n, r in new.items() if not r.is_wheel or self._must_inspect(n, r, chosen)
            ]
        self._factory.preparer.prepare_linked_requirements_more(wanted)
        for requirement in wanted:
            requirement.needs_more_preparation = False

    def _describe(
        self, name: str, candidate: Any, named: dict[str, bool], found: Any
    ) -> dict[str, Any]:
        own = candidate.get_install_requirement()
        is_new = own is not None and name in found.requirements
        is_source = is_new and not own.is_wheel
        return {
            "name": name,
            "version": str(candidate.version),
            "is_named": name in named or bool(own and own.user_supplied),
            "names_its_file": named.get(name) or bool(own and (own.original_link or own.editable)),
            "is_new": is_new,
            "url": own.original_link.url if is_new and own.original_link else None,
            "archive": own.local_file_path if is_new and not own.link.is_existing_dir() else None,
            "source": os.path.abspath(own.unpacked_source_directory) if is_source else None,
            "needs": self._needs(name),
            "has_sdist": is_new and own.is_wheel and self._has_sdist(candidate, own),
            "own_places": self._task["own_places"].get(name),
        }

    def _resolve_without_deferred(self, roots: list[Any], more: dict[str, Any]) -> Any:
        """Runs pip's resolver, and starts it again whenever archfit defers a source."""
        seen = {k: v for k, v in self._installed.items() if k not in self._hidden}
        _replace(self._factory, "_installed_dists", seen)
        added = []
        if not (self._task["fetch"] or self._options.ignore_dependencies):
            added = _from_uv_sources(roots, self._requirements, self._task["kept"])
            self._task["own_places"].update(ask("own_places"))
        # Requirements with a link go first, or pip would ask an index for their names.
        roots = sorted([*added, *roots], key=lambda root: not (added and root.link))
        while True:
            with contextlib.suppress(_DeferredError):
                return self._resolve(roots, **more)

    def __call__(self, roots: list[Any], **more: Any) -> Any:
        applying = (r for r in roots if r.name and not r.constraint and r.match_markers())
        named, pins = {_canonical(r.name): r.has_hash_options for r in applying}, list[Any]()
        while True:
            found = self._resolve_without_deferred([*roots, *pins], more)
            chosen = self._resolver._result.mapping
            chosen = {n: c for n, c in chosen.items() if n == c.project_name and n[0] != "<"}
            self._download(found.requirements, chosen)
            described = [self._describe(n, c, named, found) for n, c in chosen.items()]
            if not (refused := ask("resolved", packages=described) or []):
                if not self._requirements.deferred or (constraints := ask("stage")) is None:
                    break
                pins += map(_constraint, constraints)
                self._requirements.deferred.clear()
            for name in refused:
                pins.append(_constraint(f"{name}=={chosen[name].version.public}"))
                self._hidden.add(name)
                if name in found.requirements:  # pip then tries the next file of that release
                    self._factory._build_failures[chosen[name].source_link] = None
        self._satisfied.report(chosen.keys() - found.requirements.keys())
        for name, path in ({} if self._task["fetch"] else ask("accepted")).items():
            wheel = found.requirements[name]  # archfit has added binaries to a copy of it
            wheel.link, wheel.local_file_path = _pip("models.link").Link(Path(path).as_uri()), path
        self._factory._installed_dists = {} if self._ignores_installed else self._installed
        for name in self._hidden & found.requirements.keys():
            old = self._factory.get_dist_to_uninstall(chosen[name])
            found.requirements[name].should_reinstall = old is not None
        return found


def _patch_command(command: Any, task: dict[str, Any]) -> None:
    """Patches how pip's command reads its options and requirements, and makes its resolver."""
    parser, get_requirements = command.parser, command.get_requirements
    make_resolver, configured = command.make_resolver, _places(parser.get_default_values())

    def parse_args(arguments: list[str]) -> tuple[Any, list[str]]:
        options = parser.get_default_values()
        # A rebuild's URLs may lack logins that pip's configuration has.
        if places := task["places"]:
            urls = (*configured["indexes"], *configured["links"])
            known = {_pip("utils.misc").remove_auth_from_url(url): url for url in urls}
            _set_places(options, **{k: [known.get(u, u) for u in v] for k, v in places.items()})
        options, requirements = parser.parse_args(arguments, options)
        if fetch := task["fetch"]:
            _prepare_fetch(options, **fetch)
        ask("parsed", given=[name for name, value in vars(options).items() if value])
        command.is_isolated, options.build_isolation = options.build_isolation, True
        options.use_pep517, options.check_build_deps = True, False
        options.disable_pip_version_check, options.python = True, None
        if "legacy-resolver" in options.deprecated_features_enabled:
            ask("parsed", given=["legacy_resolver"])
        # Otherwise `-e git+...` would be cloned into the environment.
        if getattr(options, "dry_run", False):
            options.src_dir = os.path.join(os.environ["TMPDIR"], "src")
        return options, requirements

    def requirements_of(arguments: list[str], options: Any, finder: Any, session: Any) -> Any:
        found = get_requirements(arguments, options, finder, session)
        # Requirements files may have changed these options.
        _set_places(options, list(finder.index_urls), finder.find_links)
        options.trusted_hosts = list(finder.trusted_hosts)
        options.prefer_binary = finder.prefer_binary
        options.pre = getattr(finder, "allow_all_prereleases", False)
        options.release_control = getattr(finder, "release_control", None)
        ask(
            "options",
            pickled=base64.b64encode(pickle.dumps(vars(options))).decode(),
            places=_places(options),
            configured=[*configured["indexes"], *configured["links"]],
            is_isolated=command.is_isolated,
            only_binary=sorted(options.format_control.only_binary),
            markers=_vendored("packaging.markers").default_environment(),
            **{name: getattr(options, name, None) for name in _REPORTED},
        )
        options.build_isolation = False  # archfit makes the environments

        def finder_for(places: dict[str, list[str]]) -> Any:
            _set_places(own := copy.copy(options), **places)
            return command._build_package_finder(
                own, session, ignore_requires_python=options.ignore_requires_python
            )

        _keep_to_own_indexes(finder, task["own_places"], finder_for)
        return [*found, *map(_constraint, task["pins"])]

    def resolver_of(**arguments: Any) -> Any:
        options = arguments["options"]
        is_elsewhere = any(getattr(options, name, None) for name in _OTHER_DESTINATIONS)
        ignores_installed = arguments.get("ignore_installed", False) and not is_elsewhere
        # pip would reuse a wheel that it once built, whatever torch or GPU that was for.
        arguments |= {"wheel_cache": None, "force_reinstall": False}
        arguments |= {"ignore_installed": False} if ignores_installed else {}
        resolver = make_resolver(**arguments)
        _replace(resolver, "resolve", _ResolveLoop(resolver, task, options, ignores_installed))
        return resolver

    _replace(command, "parse_args", parse_args)
    _replace(command, "get_requirements", requirements_of)
    _replace(command, "make_resolver", resolver_of)
    _replace(parser, "error", lambda text: ask("usage_error", text=text, flags=[*parser._long_opt]))


def _prepare_fetch(options: Any, pickled: str | None, takes_any_wheel: bool) -> None:
    """Changes `options` to those of the user's command, adapted to fetch build requirements.

    As in pip's own isolated builds, build constraints apply and the command's -c files do not.
    """
    constraints = options.constraints  # Older pips apply the configured constraints to builds too.
    vars(options).update(pickle.loads(base64.b64decode(pickled)) if pickled else {})
    vars(options).update(_RESET_FOR_A_FETCH)
    for_builds = getattr(options, "build_constraints", None)
    for_builds = (
        os.environ.get("PIP_BUILD_CONSTRAINT", "").split() if for_builds is None else for_builds
    )
    options.constraints = [*constraints, *for_builds]
    os.environ["_PIP_IN_BUILD_IGNORE_CONSTRAINTS"] = "1"
    if takes_any_wheel:
        options.format_control.no_binary.clear()


def _mask_urls_in_messages() -> None:
    """Masks secrets in the URLs that pip prints. pip hides a login, but not a token elsewhere."""
    secrets = runpy.run_path(str(Path(__file__).parents[2] / "support" / "secrets.py"))
    masked, formatter = secrets["with_urls_masked"], _pip("utils.logging").IndentingFormatter
    plain_format, plain_write = formatter.format, sys.stderr.write
    formatter.format = lambda self, record: masked(plain_format(self, record))
    # pip's boxed errors do not go through the formatter.
    _replace(sys.stderr, "write", lambda text: plain_write(masked(text)))


def main() -> None:
    task = ask("task")
    # Import archfit's own pip, whether or not the environment has another.
    spec = PathFinder.find_spec("pip", [task["pip"]])
    assert spec and spec.loader, "archfit has found it there"
    spec.loader.exec_module(sys.modules.setdefault("pip", importlib.util.module_from_spec(spec)))
    _replace(_vendored("pyproject_hooks").BuildBackendHookCaller, "_call_hook", _call_hook)
    _replace(_pip("wheel_builder"), "_should_cache", lambda _: False)
    _mask_urls_in_messages()
    _pip("utils.deprecation").install_warning_logger()
    command = _pip("commands").create_command(
        task["command"], isolated="--isolated" in task["arguments"]
    )
    _read_conda_files()
    _accept_local_labels()
    _patch_command(command, task)
    sys.exit(command.main(task["arguments"]))
