"""Decides what goes into an install's receipt, so that a rebuild can repeat the install."""

import os
import re
from collections.abc import Mapping
from dataclasses import asdict

from packaging.utils import canonicalize_name

from archfit.check.receipts import Receipt
from archfit.config.settings import FIELDS, variable_of
from archfit.install.builders.plain import Builder
from archfit.install.builds import Builds
from archfit.install.node import Node
from archfit.install.resolution import places_digest, places_to_record
from archfit.install.resolved import ResolvedPackage
from archfit.probes.compiler import COMPILER_VARIABLES, FLAG_VARIABLES
from archfit.support.secrets import may_be_secret, without_secrets

# A rebuild keeps these settings. The others describe the machine, or are in the build's record.
_KEPT_SETTINGS = re.compile(r"tune.*|local-version|cutlass-dir")
# These variables are not recorded: they describe the machine or the shell, or the plan sets them.
_MACHINE_VARIABLES = re.compile(
    r"PATH|HOME|USER|PWD|LANG|LC_\w+|TERM|SHELL|TMP(DIR)?|TEMP|LD_LIBRARY_PATH|CONDA_\w+"
    r"|VIRTUAL_ENV|CUDA_(HOME|PATH|VISIBLE_DEVICES)|PYTHON[A-Z]*|TORCH_CUDA_ARCH_LIST|MAX_JOBS"
    r"|(_?ARCHFIT|PIP|UV)_\w+|_|\w+_(proxy|PROXY)"
)


def _variables_of(builder: Builder, environ: Mapping[str, str]) -> dict[str, str | None]:
    """Returns the variables that may have affected a build, with None for those that are unset.

    Besides those that the script was seen to read, any that its build files mention count, because
    a script may pass its whole environment to another program.
    """
    named = {word for word in builder.original.words_in_scripts() if word.isupper()}
    prefixes = tuple(word for word in named if word.endswith("_") and word.strip("_"))
    is_set = {name for name in environ if name in named or name.startswith(prefixes)}
    is_set |= {*builder.variables_read, *COMPILER_VARIABLES} & set(environ)
    # An unset compiler variable is not recorded: a new torch may need one to be set for the
    # rebuild.
    even_if_unset = {*builder.variables_read, *FLAG_VARIABLES} - {*COMPILER_VARIABLES}
    names = (
        name for name in sorted(is_set | even_if_unset) if not _MACHINE_VARIABLES.fullmatch(name)
    )
    return {name: environ.get(name) for name in names}


def receipt_for(node: Node, builds: Builds, package: ResolvedPackage, checksum: str) -> Receipt:
    pip_options, settings = node.pip.options, node.settings
    builder = builds.packages[package.source].builder if package.source else None
    changes = builds.changes_of(package.name)
    variables = _variables_of(builder, node.environ) if builder else {}
    variables = {name: value for name, value in variables.items() if name not in changes.variables}
    config = dict(builder.config) if builder else {}
    secret_variables = [n for n, value in variables.items() if value and may_be_secret(n, value)]
    secret_config = [key for key, value in config.items() if may_be_secret(key, _as_text(value))]
    constraints = (
        os.path.abspath(f) for f in pip_options.build_constraints or () if os.path.isfile(f)
    )
    return Receipt(
        sha256=checksum,
        places=places_to_record(node, package),
        places_digest=places_digest(node, package),
        login=_login_in(without_secrets(package.url or "", node.environ)),
        arguments=(
            *(f"--trusted-host={host}" for host in pip_options.trusted_hosts or ()),
            *(f"--build-constraint={file}" for file in constraints),
            *([] if pip_options.is_isolated else ["--no-build-isolation"]),
        ),
        as_is=tuple(builds.as_is & {package.name, canonicalize_name(builder.name)})
        if builder
        else (),
        settings={
            key: str(getattr(settings, setting.name))
            for key, setting in FIELDS.items()
            if _KEPT_SETTINGS.fullmatch(key) and settings.origin(key) in (key, variable_of(key))
        },
        variables={n: value for n, value in variables.items() if n not in secret_variables},
        config={key: value for key, value in config.items() if key not in secret_config},
        secret_variables=tuple(secret_variables),
        secret_config=tuple(secret_config),
        patches=tuple(map(asdict, changes.patches)),
        own_variables={n: None if may_be_secret(n, v) else v for n, v in changes.variables.items()},
    )


def _login_in(url: str) -> str:
    found = re.match(r"[\w+]*https?://([^/]*)@", url)
    return found[1] if found else ""


def _as_text(value: str | list[str]) -> str:
    return value if isinstance(value, str) else " ".join(value)
