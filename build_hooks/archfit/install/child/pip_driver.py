"""Runs pip's own `install` or `wheel` command, and lets archfit decide and build along the way.

Every private interface of pip that archfit uses is in this module. Its arguments come through the
channel, so that no other process can see a password among them.
"""

import base64
import importlib
import importlib.util
import os
import pickle
import runpy
import sys
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from .channel import ask

_ELSEWHERE = ("target_dir", "prefix_path", "root_path")
_REPORTED = (*_ELSEWHERE, "dry_run", "trusted_hosts", "build_constraints")
# They say what the user installs and where, so they must not steer the fetch of a build's tools.
_RESET_FOR_A_FETCH: dict[str, Any] = {
    **{name: [] for name in ("requirements", "editables", "dependency_groups")},
    "requirements_from_scripts": [],
    **dict.fromkeys((*_ELSEWHERE, "json_report_file", "log", "config_settings", "python")),
    **dict.fromkeys(("use_user_site", "dry_run", "require_hashes", "upgrade", "compile"), False),
    **dict.fromkeys(("ignore_dependencies", "only_dependencies", "warn_about_conflicts"), False),
    **dict.fromkeys(("force_reinstall", "ignore_installed"), False),
}


def _pip(name: str) -> Any:
    return importlib.import_module(f"pip._internal.{name}")


def _replace(owner: object, name: str, replacement: object) -> None:
    """Fails on a pip that lacks the name, where adding it would change nothing."""
    getattr(owner, name)
    setattr(owner, name, replacement)


def _call_hook(caller: Any, hook: str, arguments: dict[str, Any]) -> Any:
    if hook == "_supported_features":
        return ["build_editable"]
    return ask(
        "metadata" if hook.startswith("prepare_metadata") else "wheel",
        source=caller.source_dir,
        directory=arguments.get("wheel_directory") or arguments["metadata_directory"],
        editable=hook.endswith("editable"),
        config=arguments["config_settings"] or {},
    )


def _constraint(text: str) -> Any:
    return _pip("req.constructors").install_req_from_line(text, constraint=True)


def _places(options: Any) -> dict[str, list[str]]:
    indexes = [] if options.no_index else [options.index_url, *options.extra_index_urls]
    links = [os.path.abspath(p) if os.path.exists(p) else p for p in options.find_links]
    return {"indexes": indexes, "links": links}


def _set_places(options: Any, indexes: list[str], links: list[str]) -> None:
    options.no_index, options.find_links = not indexes, list(links)
    options.index_url, *options.extra_index_urls = indexes or [options.index_url]


class _Resolving:
    """Resolves again until archfit accepts what pip would keep and what it would install."""

    def __init__(self, resolver: Any, task: dict[str, Any], options: Any, ignores: bool) -> None:
        self._resolver, self._resolve, self._factory = resolver, resolver.resolve, resolver.factory
        self._installed = dict(self._factory._installed_dists)
        self._options, self._ignores, self._has_torch = options, ignores, "torch" in task["kept"]
        is_forced = ignores or getattr(options, "force_reinstall", False)
        self._hidden = self._installed.keys() - task["kept"] if is_forced else set()
        for name in self._installed.keys() & task["built_here"]:
            self._forget_torch_pin(self._installed[name])

    @staticmethod
    def _forget_torch_pin(installed: Any) -> None:
        """After a torch upgrade the package needs a rebuild, and not another release."""
        listed = installed.iter_dependencies
        installed.iter_dependencies = lambda *a, **k: (
            r for r in listed(*a, **k) if r.name != "torch"
        )

    def _download(self, wanted: list[Any]) -> None:
        if getattr(self._options, "dry_run", False):  # then only what archfit must look into
            binary = (r for r in wanted if not r.link.filename.endswith("-none-any.whl"))
            wanted = [r for r in binary if self._has_torch or not r.is_wheel]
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
        }

    def __call__(self, roots: list[Any], **more: Any) -> Any:
        canonical = importlib.import_module("pip._vendor.packaging.utils").canonicalize_name
        applying = (r for r in roots if r.name and not r.constraint and r.match_markers())
        named, pins = {canonical(r.name): r.has_hash_options for r in applying}, list[Any]()
        while True:
            seen = {k: v for k, v in self._installed.items() if k not in self._hidden}
            _replace(self._factory, "_installed_dists", seen)
            found = self._resolve([*roots, *pins], **more)
            self._download(list(found.requirements.values()))
            chosen = self._resolver._result.mapping
            chosen = {n: c for n, c in chosen.items() if n == c.project_name and n[0] != "<"}
            described = [self._describe(n, c, named, found) for n, c in chosen.items()]
            if not (refused := ask("resolved", packages=described)):
                break
            for name in refused:
                pins.append(_constraint(f"{name}=={chosen[name].version.public}"))
                self._hidden.add(name)
                if name in found.requirements:  # pip then tries the next file of that release
                    self._factory._build_failures[chosen[name].source_link] = None
        self._factory._installed_dists = {} if self._ignores else self._installed
        for name in self._hidden & found.requirements.keys():
            old = self._factory.get_dist_to_uninstall(chosen[name])
            found.requirements[name].should_reinstall = old is not None
        return found


def _drive(command: Any, task: dict[str, Any]) -> None:
    parser, get_requirements = command.parser, command.get_requirements
    make_resolver, configured = command.make_resolver, _places(parser.get_default_values())

    def parse_args(arguments: list[str]) -> tuple[Any, list[str]]:
        options = parser.get_default_values()
        if places := task["places"]:  # the configuration may hold their passwords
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
        if getattr(options, "dry_run", False):  # else `-e git+...` is cloned into the environment
            options.src_dir = os.path.join(os.environ["TMPDIR"], "src")
        return options, requirements

    def requirements_of(arguments: list[str], options: Any, finder: Any, session: Any) -> Any:
        found = get_requirements(arguments, options, finder, session)
        # Requirements files may have added to these.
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
            **{name: getattr(options, name, None) for name in _REPORTED},
        )
        options.build_isolation = False  # archfit makes the environments
        return [*found, *map(_constraint, task["pins"])]

    def resolver_of(**arguments: Any) -> Any:
        options = arguments["options"]
        is_elsewhere = any(getattr(options, name, None) for name in _ELSEWHERE)
        ignores = arguments.get("ignore_installed", False) and not is_elsewhere
        # pip would reuse a wheel that it once built, whatever torch or GPU that was for.
        arguments |= {"wheel_cache": None, "force_reinstall": False}
        arguments |= {"ignore_installed": False} if ignores else {}
        resolver = make_resolver(**arguments)
        _replace(resolver, "resolve", _Resolving(resolver, task, options, ignores))
        return resolver

    _replace(command, "parse_args", parse_args)
    _replace(command, "get_requirements", requirements_of)
    _replace(command, "make_resolver", resolver_of)
    _replace(parser, "error", lambda text: ask("mistake", text=text, flags=[*parser._long_opt]))


def _prepare_fetch(options: Any, pickled: str | None, takes_any_wheel: bool) -> None:
    """Takes the user's options, and as in pip's own builds, only the constraints for builds."""
    constraints = options.constraints  # older pips apply those of the configuration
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
    """pip hides a URL's login, but not a token in its path or its query."""
    secrets = runpy.run_path(str(Path(__file__).parents[2] / "support" / "secrets.py"))
    masked, formatter = secrets["with_urls_masked"], _pip("utils.logging").IndentingFormatter
    plain_format, plain_write = formatter.format, sys.stderr.write
    formatter.format = lambda self, record: masked(plain_format(self, record))
    # pip's boxed errors do not go through the formatter.
    _replace(sys.stderr, "write", lambda text: plain_write(masked(text)))


def main() -> None:
    task = ask("task")
    # archfit's own pip, whichever the environment has.
    spec = PathFinder.find_spec("pip", [task["pip"]])
    assert spec and spec.loader, "archfit has found it there"
    spec.loader.exec_module(sys.modules.setdefault("pip", importlib.util.module_from_spec(spec)))
    hooks = importlib.import_module("pip._vendor.pyproject_hooks")
    _replace(hooks.BuildBackendHookCaller, "_call_hook", _call_hook)
    _replace(_pip("wheel_builder"), "_should_cache", lambda _: False)
    _mask_urls_in_messages()
    _pip("utils.deprecation").install_warning_logger()
    command = _pip("commands").create_command(
        task["command"], isolated="--isolated" in task["arguments"]
    )
    _drive(command, task)
    sys.exit(command.main(task["arguments"]))
