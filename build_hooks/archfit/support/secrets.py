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
# A bare `key=` is usually Python's, and `KEY=VALUE` is how messages spell a form.
_AFTER_A_NAME = re.compile(
    rf"""(\b(?!(?-i:key)=){_NAME}=)(?!VALUE\b)(\\*"[^"\n]*"|'[^'\n]*'|[^\s'&]+)""", re.I
)
_LOGIN_IN_URL = re.compile(r"(?<=://)(?!git@|(\$\{\w+\}:?)+@)[^/\s]+(?=@)")
_QUERY_IN_URL = re.compile(r"(://[^\s?]+\?)[^\s#'\"]+")
# Long enough, or mixed enough, to be a token whatever it is called. `float16` is neither.
_RANDOM = re.compile(r"[^\W_]{20}|(?=[^\W_]{6})([a-z]+\d+[a-z]|\d+[a-z]+\d)", re.I)
_SHORTEST = 6  # masking every "1" or "true" would garble the text and hide nothing
_LONG_TOKEN = 16
_given: dict[str, str] = {}


def watch_for(name: str, value: str) -> None:
    """Treats a value from the command line as a variable of that name would be treated."""
    _given[re.sub(r"\W", "_", name)] = value


def _secret_variables(environ: Mapping[str, str]) -> dict[str, str]:
    """The longest first, since one value may hold another."""
    named = [pair for pair in environ.items() if re.match(f"{_NAME}=", "=".join(pair), re.I)]
    secret = (pair for pair in named if len(pair[1]) >= _SHORTEST and not os.path.exists(pair[1]))
    return dict(sorted(secret, key=lambda pair: -len(pair[1])))


def masked(text: str) -> str:
    """Hides logins and queries in URLs, and values whose variable or macro is named as a secret."""
    for value in _secret_variables({**os.environ, **_given}).values():
        text = text.replace(value, MASK)
    text = _QUERY_IN_URL.sub(rf"\1{MASK}", _LOGIN_IN_URL.sub(MASK, text))
    return _AFTER_A_NAME.sub(rf"\1{MASK}", text)


def with_urls_masked(text: str) -> str:
    """For pip's lines, where `tiktoken==1` is no secret, and a retry names a URL's path alone."""
    if "Looking in " in text:  # that comes first, so the tokens in its paths are known from then on
        for url in re.findall(r"https?://[^\s,]+", text):
            for part in urlsplit(url).path.split("/"):
                if _is_token(part, os.environ):
                    watch_for(f"TOKEN_{len(_given)}", part)
    words = re.sub(r"(/[^\s?]*\?)[^\s#'\"]+", rf"\1{MASK}", text)
    return re.sub(r"(?<!\S)[^\s/]*/\S*", lambda word: masked(word[0]), words)


def _is_token(part: str, environ: Mapping[str, str]) -> bool:
    """Whether this part of a URL's path may be secret."""
    holders = [name for name, value in environ.items() if value == part and len(part) >= _SHORTEST]
    if len(part) >= _LONG_TOKEN and (holders or _RANDOM.search(part)):
        return True
    return any(may_be_secret(name, part) for name in holders)


def may_be_secret(name: str, value: str) -> bool:
    """Whether a variable or a setting must stay out of a record. In doubt, it must."""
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
    """A part that may be secret becomes `${NAME}`, as pip's files write it.

    The name is that of the variable which holds it, or else is made from the host's. URLs that
    share an `invented`, which has the made names by their values, get no name for two values.
    """
    parts = urlsplit(url)
    if not parts.hostname:
        return url
    names = {value: name for name, value in environ.items() if len(value) >= _SHORTEST}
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
