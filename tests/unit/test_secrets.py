"""Tests that secrets are kept out of messages and records."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from archfit.support.secrets import masked, may_be_secret, with_urls_masked, without_secrets

passwords = st.text("XYZ0189%-_.~!@", min_size=1).map("Qq7".__add__)


@given(
    passwords, st.sampled_from(["https://u:{}@h/x", "git+https://{}@h/x@v1", "https://h/x?t={}"])
)
def test_a_password_in_a_url_is_never_kept(password, url):
    url = url.format(password)
    assert password not in masked(f"cannot fetch ({url}) now") + without_secrets(url, {})
    assert may_be_secret("PLACE", url)


@given(
    passwords,
    st.sampled_from(["-DKEY={}", "'-DAPI_TOKEN=\"{}\"'", "password={}", '-DTOKEN="a {}"']),
)
def test_a_value_that_is_named_as_a_secret_is_masked(password, flag):
    assert password not in masked(f"g++ {flag.format(password)} -c a.cpp")


@pytest.mark.parametrize(
    "text",
    [
        "git+ssh://git@h/x@v1",
        "git+https://h/x@v1",
        "-C KEY=VALUE",
        "MAX_TOKENS=4 AUTHOR=me sorted(x, key=len)",
    ],
)
def test_other_text_stays(text):
    assert masked(text) == text


@pytest.mark.parametrize(
    ("url", "recorded"),
    [
        ("https://me:firstone@h/se2cond/simple", "https://me:${PASSWORD}@h/${ENTITLEMENT}/simple"),
        ("https://h/XkQmZpLwRtYvBnHs/", "https://h/${FEED}/"),
        ("https://h/stable/simple", "https://h/stable/simple"),
        ("https://me:pw@a.b/whl/cu128", "https://me:${PASSWORD_A_B}@a.b/whl/cu128"),
        ("https://h/Zx81kq0PPa7719bc/simple", "https://h/${TOKEN_H}/simple"),
    ],
)
def test_a_recorded_url_names_its_secrets(url, recorded):
    environ = {"PASSWORD": "firstone", "ENTITLEMENT": "se2cond", "TOOLCHAIN": "stable"}
    assert without_secrets(url, environ | {"FEED": "XkQmZpLwRtYvBnHs"}) == recorded


def test_pips_lines_lose_their_secrets_alone(monkeypatch):
    monkeypatch.setattr("archfit.support.secrets._given", {})
    monkeypatch.setenv("MY_TOKEN", "S3CRET")
    lines = {
        "Looking in links: https://h/3f2b8c1e77aa41d0/": "Looking in links: https://h/****/",
        "Retrying: /3f2b8c1e77aa41d0/a.whl?sig=abc": "Retrying: /****/a.whl?****",
        "git clone https://h/S3CRET/x.git failed": "git clone https://h/****/x.git failed",
        "Collecting tiktoken==0.5 (from a/b.txt)": "Collecting tiktoken==0.5 (from a/b.txt)",
    }
    assert list(map(with_urls_masked, lines)) == list(lines.values())


def test_two_secrets_on_one_host_get_two_names():
    invented, tokens = {}, ["Zx81kq0PPa7719bc", "Yy81kq0PPa7719bc", "Zx81kq0PPa7719bc"]
    first, second, third = (without_secrets(f"https://h/{t}", {}, False, invented) for t in tokens)
    assert first == third != second


@pytest.mark.parametrize(
    ("name", "value", "is_secret"),
    [
        ("FP8", "1", False),
        ("MODE", "fast", False),
        ("CXXFLAGS", "-O2 -march=native -DVALUE=1 -I/usr/include", False),
        ("DTYPES", "float16,bfloat16", False),
        ("CFLAGS", "-mavx512f -march=znver3", False),
        ("MYSQL_PWD", "correct-horse", True),
        ("--build-option", "--token abcdefg", True),
        ("MY_TOKEN", "a", True),
        ("API_KEYS", "correct-horse", True),
        ("AUTHORIZATION", "Basic abc", True),
        ("DB_PW", "hunter", True),
        ("MAX_TOKENS", "4096", False),
        ("CXXFLAGS", "-O2 -DMAX_TOKENS=4", False),
        ("CXXFLAGS", "-DKEY=token", True),
        ("LICENCE", "abc123def", True),
    ],
)
def test_which_variables_are_recorded(name, value, is_secret):
    assert may_be_secret(name, value) == is_secret
