"""Keeps passwords and tokens out of what archfit prints and stores."""

import os
import re
from collections.abc import Mapping

MASK = "****"
_NAME = r"\w*(?:(?:TOKEN|KEY|PASS|AUTH|_PAT)(?![A-Z])|SECRET|PASS(?:WORD|WD|PHRASE)|CREDENTIAL)\w*"
_AFTER_A_NAME = re.compile(rf"(\b{_NAME}=[\\\"']*)(?!VALUE\b)[^\s\"'\\&]+", re.I)
_LOGIN_IN_URL = re.compile(r"(?<=://)(?!git@|(\$\{\w+\}:?)+@)[^/\s]+(?=@)")
_QUERY_IN_URL = re.compile(r"(://[^\s?]+\?)[^\s#'\"]+")
# Long enough, and mixed enough, to be a token whatever it is called.
_RANDOM = re.compile(r"[^\W_]{20}|(?=[^\W\d_]*\d)(?=\d*[^\W\d_])[^\W_]{6}")
_SHORTEST = 6  # masking every "1" or "true" would garble the text and hide nothing


def _secret_variables(environ: Mapping[str, str]) -> dict[str, str]:
    """The longest first, since one value may hold another."""
    named = [(name, value) for name, value in environ.items() if re.fullmatch(_NAME, name, re.I)]
    secret = (pair for pair in named if len(pair[1]) >= _SHORTEST and not os.path.exists(pair[1]))
    return dict(sorted(secret, key=lambda pair: -len(pair[1])))


def masked(text: str) -> str:
    """Hides logins and queries in URLs, and values whose variable or macro is named as a secret."""
    for value in _secret_variables(os.environ).values():
        text = text.replace(value, MASK)
    text = _QUERY_IN_URL.sub(rf"\1{MASK}", _LOGIN_IN_URL.sub(MASK, text))
    return _AFTER_A_NAME.sub(rf"\1{MASK}", text)


def may_be_secret(name: str, value: str) -> bool:
    """Whether a variable or a setting must stay out of a record. In doubt, it must."""
    words = (word for word in re.split(r"[\s:,=]|(?<!\S)-[ILB]", value) if not os.path.exists(word))
    return masked(f"{name}={value}") != f"{name}={value}" or any(map(_RANDOM.search, words))


def without_secrets(url: str, environ: Mapping[str, str]) -> str:
    """A secret that a variable holds becomes `${NAME}`, as pip's files write it. Others go."""
    for name, value in _secret_variables(environ).items():
        url = url.replace(value, f"${{{name}}}")
    login = _LOGIN_IN_URL.search(url)
    if login and not re.fullmatch(r"[\w.-]+:\$\{\w+\}", login[0]):
        url = url.replace(f"{login[0]}@", "", 1)
    return url.partition("?")[0]
