"""`archfit-install.json`: where an installed package came from, and what its build was given.

These facts differ between machines while the wheel does not, so the file is added to the .dist-info
folder after the install. It holds no secrets, only the names of those that a rebuild must be given.
"""

import contextlib
import json
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from importlib.metadata import Distribution
from typing import Any

from archfit.check.installed import files_of
from archfit.support.errors import ArchfitError
from archfit.support.files import write_atomically

_FILE = "archfit-install.json"
_FORMAT = 1
# This prefix marks the keys of `Receipt.places` that hold the package's own index, which
# `[tool.uv.sources]` names.
OWN_PREFIX = "own_"
_VARIABLE = re.compile(r"\$\{(\w+)\}")


@dataclass(frozen=True)
class Receipt:
    """Holds what `archfit install --rebuild` needs to repeat an install.

    The names of the fields are the keys of the stored file, so they must not change.
    """

    sha256: str = ""  # the sdist's hash
    # `places` lists where pip looked for packages: URLs under "indexes", and --find-links under
    # "links".
    places: Mapping[str, list[str]] | None = None
    places_digest: str = ""  # a hash of `places`, to tell apart URLs whose tokens alone differ
    login: str = ""  # the login in the package's URL, with ${NAME} in place of each secret
    arguments: tuple[str, ...] = ()  # other arguments of pip that affected the build
    as_is: tuple[str, ...] = ()  # the name under which --as-is selected the package, if it did
    settings: Mapping[str, str] = field(default_factory=dict)
    # `variables` holds the environment variables that the build may have read. None means unset.
    variables: Mapping[str, str | None] = field(default_factory=dict)
    config: Mapping[str, Any] = field(default_factory=dict)  # the backend's --config-settings
    secret_variables: tuple[str, ...] = ()
    secret_config: tuple[str, ...] = ()
    patches: tuple[Mapping[str, str], ...] = ()  # the name and the text of each --patch
    # `own_variables` holds those given with --env. None stands for a value that may be secret.
    own_variables: Mapping[str, str | None] = field(default_factory=dict)
    asks_for_nothing: bool = False  # the code seems to compile at import, but did not when run

    def missing_secrets(self, environ: Mapping[str, str], config: Mapping[str, Any]) -> list[str]:
        """Describes each secret that a rebuild needs and that is in neither argument."""
        urls = (url for each in (self.places or {}).values() for url in each)
        variables = dict.fromkeys(self.secret_variables, "")
        variables |= {name: "" for name, value in self.own_variables.items() if value is None}
        variables |= {name: f" (for {url})" for url in urls for name in _VARIABLE.findall(url)}
        variables |= dict.fromkeys(_VARIABLE.findall(self.login), " (for its URL's login)")
        return [
            *(
                f"the variable {name}{use}"
                for name, use in variables.items()
                if name not in environ
            ),
            *(f"-C {key}=VALUE" for key in self.secret_config if key not in config),
        ]

    def require_secrets(
        self, name: str, environ: Mapping[str, str], config: Mapping[str, Any]
    ) -> None:
        if missing := self.missing_secrets(environ, config):
            raise ArchfitError(
                f"{name} was installed with {' and '.join(missing)}, which may be secret "
                "and was not recorded",
                "supply what is missing, and run this command again",
            )

    def places_with(self, environ: Mapping[str, str]) -> dict[str, list[str]]:
        """Returns `places`, with each ${NAME} replaced by its value in `environ`."""
        return {
            key: [_filled(url, environ) for url in urls]
            for key, urls in (self.places or {}).items()
        }

    def login_with(self, environ: Mapping[str, str]) -> str:
        """Returns `login`, with each ${NAME} replaced by its value in `environ`."""
        return _filled(self.login, environ)


def _filled(text: str, environ: Mapping[str, str]) -> str:
    return _VARIABLE.sub(lambda name: environ[name[1]], text)


def receipt_of(distribution: Distribution) -> Receipt | None:
    """Returns the package's receipt, or None if it is missing, damaged or in another format."""
    with contextlib.suppress(ValueError, LookupError, TypeError):
        stored = json.loads(distribution.read_text(_FILE) or "{}")
        return Receipt(**stored["receipt"]) if stored["format"] == _FORMAT else None
    return None


def write_receipt(distribution: Distribution, receipt: Receipt) -> None:
    """Writes the receipt, and lists it in RECORD so that pip removes it with the package."""
    for listing in files_of(distribution, r"^[^/]+\.dist-info/RECORD$"):
        text = json.dumps({"format": _FORMAT, "receipt": asdict(receipt)}, indent=1)
        write_atomically(listing.with_name(_FILE), text.encode())
        write_atomically(
            listing, listing.read_bytes() + f"{listing.parent.name}/{_FILE},,\n".encode()
        )
