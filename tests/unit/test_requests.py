"""Reading what `archfit install` was asked for."""

import pytest

from archfit.adopting.requests import Request

WHEEL = "my_ops-1.0+cu130-py3-none-any.whl"


@pytest.mark.parametrize(
    ("text", "url", "extras"),
    [
        (WHEEL, "{here}/my_ops-1.0%2Bcu130-py3-none-any.whl", set()),
        (f"a b/{WHEEL}[x]", "{here}/a%20b/my_ops-1.0%2Bcu130-py3-none-any.whl", {"x"}),
        (f"file:///{WHEEL}#sha256=00 ; os_name != 'x'", f"file:///{WHEEL}#sha256=00", set()),
        (f"my-ops[x] @ file:///{WHEEL}", f"file:///{WHEEL}", {"x"}),
    ],
)
def test_a_wheel_file_names_its_package(tmp_path, monkeypatch, text, url, extras):
    monkeypatch.chdir(tmp_path)
    (named,) = Request([text]).named({})
    assert named.name == "my-ops" and named.requirement.extras == extras
    assert named.requirement.url == url.format(here=tmp_path.as_uri())


def test_a_wheel_for_other_machines_is_not_named():
    assert Request([f"{WHEEL}; os_name == 'x'"]).named({}) == []
