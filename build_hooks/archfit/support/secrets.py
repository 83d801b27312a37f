"""Keeps passwords and tokens out of what archfit prints and stores."""

import os
import re
from collections.abc import Mapping
from urllib.parse import urlsplit

MASK = "****"
_NAME = (
    r"\w*(?:(?:TOKEN|KEY|PASS|AUTH|_PAT|_PWD?)(?![A-Z])|SECRET|PASS(?:WORD|WD|PHRASE)|CREDENTIAL"
    r"|AUTHORI[SZ]ATION|COOKIE|(?:TOKEN|KEY)S(?!\w*=\d+\b))\w*"  # but MAX_TOKENS=4 is a count
)
# This skips `key=`, usually a Python argument, and `KEY=VALUE`, a placeholder in messages.
_SECRET_ASSIGNMENT = re.compile(
    rf"""(\b(?!(?-i:key)=){_NAME}=)(?!VALUE\b)(\\*"[^"\n]*"|'[^'\n]*'|[^\s'&]+)""", re.I
)
_LOGIN_IN_URL = re.compile(r"(?<=://)(?!git@|(\$\{\w+\}:?)+@)[^/\s]+(?=@)")
_QUERY_IN_URL = re.compile(r"(://[^\s?]+\?)[^\s#'\"]+")
# Text this long, or this mixed in letters and digits, may be a token. `float16` does not match.
_RANDOM = re.compile(r"[^\W_]{20}|(?=[^\W_]{6})([a-z]+\d+[a-z]|\d+[a-z]+\d)", re.I)
_MIN_SECRET_LENGTH = 6  # masking every "1" or "true" would garble the text and hide nothing
_LONG_TOKEN = 16
_given: dict[str, str] = {}


def watch_for(name: str, value: str) -> None:
    """Registers a value from the command line, to be masked like a variable of that name."""
    _given[re.sub(r"\W", "_", name)] = value


def _secret_variables(environ: Mapping[str, str]) -> dict[str, str]:
    """Returns the variables that look like secrets, longest first, as one may contain another."""
    named = [pair for pair in environ.items() if re.match(f"{_NAME}=", "=".join(pair), re.I)]
    secret = (
        pair for pair in named if len(pair[1]) >= _MIN_SECRET_LENGTH and not os.path.exists(pair[1])
    )
    return dict(sorted(secret, key=lambda pair: -len(pair[1])))


def masked(text: str) -> str:
    """Hides logins and queries in URLs, and values of variables or macros with secret names."""
    for value in _secret_variables({**os.environ, **_given}).values():
        text = text.replace(value, MASK)
    text = _QUERY_IN_URL.sub(rf"\1{MASK}", _LOGIN_IN_URL.sub(MASK, text))
    return _SECRET_ASSIGNMENT.sub(rf"\1{MASK}", text)


def with_urls_masked(text: str) -> str:
    """Masks only the URLs and paths in a line of pip's output.

    `masked` would take `tiktoken==1` for a secret, and would miss the query in a retry message,
    which shows a URL's path without its host.
    """
    if "Looking in " in text:  # pip lists its indexes first, so note their tokens for later lines
        for url in re.findall(r"https?://[^\s,]+", text):
            for part in urlsplit(url).path.split("/"):
                if _is_token(part, os.environ):
                    watch_for(f"TOKEN_{len(_given)}", part)
    words = re.sub(r"(/[^\s?]*\?)[^\s#'\"]+", rf"\1{MASK}", text)
    return re.sub(r"(?<!\S)[^\s/]*/\S*", lambda word: masked(word[0]), words)


def _is_token(part: str, environ: Mapping[str, str]) -> bool:
    """Returns whether this part of a URL's path may be a secret."""
    holders = [
        name for name, value in environ.items() if value == part and len(part) >= _MIN_SECRET_LENGTH
    ]
    if len(part) >= _LONG_TOKEN and (holders or _RANDOM.search(part)):
        return True
    return any(may_be_secret(name, part) for name in holders)


def may_be_secret(name: str, value: str) -> bool:
    """Returns whether a variable or setting must stay out of a record. In doubt, it says yes."""
    count = r"-D\w*(?:TOKEN|KEY)S\w*=\d+(?!\S)"
    words = re.split(rf"[\s:,=]|(?<!\S)(?:{count}|-[ILB]|-[mfW][\w=-]+)", value)
    others = [word for word in words if not os.path.exists(word)]
    is_named = re.search(rf"\b{_NAME}\b", f"{name}={' '.join(others)}", re.I)
    return bool(is_named) or masked(value) != value or any(map(_RANDOM.search, others))


def without_secrets(
    url: str,
    environ: Mapping[str, str],
    drops_login: bool = False,
    invented: dict[str, str] | None = None,
) -> str:
    """Returns the URL with each part that may be secret replaced by pip's `${NAME}` syntax.

    NAME is the environment variable that holds the value, or else is made up from the host's name.
    `invented` maps values to their made-up names: share it between calls, so that two secrets never
    get the same name.
    """
    parts = urlsplit(url)
    if not parts.hostname:
        return url
    names = {value: name for name, value in environ.items() if len(value) >= _MIN_SECRET_LENGTH}
    host = re.sub(r"\W", "_", parts.hostname).upper()

    made = {} if invented is None else invented

    def hidden(text: str, kind: str) -> str:
        name = f"{kind}_{host}"
        name += f"_{len(made) + 1}" if name in made.values() else ""
        return f"${{{names.get(text) or made.setdefault(text, name)}}}"

    login, _, address = parts.netloc.rpartition("@")
    user, colon, password = login.rpartition(":")
    if login:  # a token may stand in the place of the user's name
        is_plain = password and password != "x-oauth-basic" and not _RANDOM.search(user)
        login = (
            f"{user}{colon}{hidden(password, 'PASSWORD')}@"
            if is_plain
            else f"{hidden(login, 'LOGIN')}@"
        )
    path = "/".join(
        hidden(part, "TOKEN") if _is_token(part, environ) else part
        for part in parts.path.split("/")
    )
    query = f"?{hidden(parts.query, 'QUERY')}" if parts.query else ""
    return f"{parts.scheme}://{'' if drops_login else login}{address}{path}{query}"
