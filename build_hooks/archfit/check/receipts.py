"""`archfit-install.json`: where an installed package came from, and what its build was given.

A wheel is the same on every node, so this is written beside it after the install. It holds no
secret, only the names of those that a rebuild must be given.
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
OWN_PREFIX = "own_"  # begins the keys of the places that only the package itself may come from
_VARIABLE = re.compile(r"\$\{(\w+)\}")


@dataclass(frozen=True)
class Receipt:
    sha256: str = ""  # of the sdist
    places: Mapping[str, list[str]] | None = None  # pip's indexes and links, and the package's own
    places_digest: str = ""  # tells apart those whose secret parts alone differ
    login: str = ""  # for the URL that it was installed from, with variables for its secrets
    arguments: tuple[str, ...] = ()  # pip's others that shaped the build
    as_is: tuple[str, ...] = ()  # the name that --as-is knew it by
    settings: Mapping[str, str] = field(default_factory=dict)
    variables: Mapping[str, str | None] = field(default_factory=dict)  # None: read, and not set
    config: Mapping[str, Any] = field(default_factory=dict)  # its --config-settings
    secret_variables: tuple[str, ...] = ()
    secret_config: tuple[str, ...] = ()
    patches: tuple[Mapping[str, str], ...] = ()  # the name and the text of each --patch
    own_variables: Mapping[str, str | None] = field(default_factory=dict)  # --env; None: secret
    asks_for_nothing: bool = False  # its code can compile at import, but was seen not to

    def missing_secrets(self, environ: Mapping[str, str], config: Mapping[str, Any]) -> list[str]:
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
                "give it again, with the same command",
            )

    def places_with(self, environ: Mapping[str, str]) -> dict[str, list[str]]:
        return {
            key: [_filled(url, environ) for url in urls]
            for key, urls in (self.places or {}).items()
        }

    def login_with(self, environ: Mapping[str, str]) -> str:
        return _filled(self.login, environ)


def _filled(text: str, environ: Mapping[str, str]) -> str:
    return _VARIABLE.sub(lambda name: environ[name[1]], text)


def receipt_of(distribution: Distribution) -> Receipt | None:
    """A damaged one says no more than a missing one."""
    with contextlib.suppress(ValueError, LookupError, TypeError):
        stored = json.loads(distribution.read_text(_FILE) or "{}")
        return Receipt(**stored["receipt"]) if stored["format"] == _FORMAT else None
    return None


def write_receipt(distribution: Distribution, receipt: Receipt) -> None:
    """It is added to the list of the package's files, so that pip removes it with them."""
    for listing in files_of(distribution, r"^[^/]+\.dist-info/RECORD$"):
        text = json.dumps({"format": _FORMAT, "receipt": asdict(receipt)}, indent=1)
        write_atomically(listing.with_name(_FILE), text.encode())
        write_atomically(
            listing, listing.read_bytes() + f"{listing.parent.name}/{_FILE},,\n".encode()
        )
