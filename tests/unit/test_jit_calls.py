"""Which packages compile as they are imported, by their code alone."""

import pytest

from archfit.check.first_import import JitUse, jit_use_of_wheel
from archfit.install.child.jit_hook import key_of
from support.packages import pure_wheel
from support.projects import write_files

LOAD = "import os\nfrom torch.utils.cpp_extension import load\n"
HELPER = f"{LOAD}def build():\n    return load('x', [])\n"
AT_IMPORT, AT_CALL, NEVER = JitUse(["p.ops"]), JitUse([], True), JitUse()


@pytest.mark.parametrize(
    ("code", "others", "expected"),
    [
        (f"{LOAD}load()", {}, AT_IMPORT),
        ("import torch\ntorch.utils.cpp_extension.load_inline()", {}, AT_IMPORT),
        (
            "from torch.utils import cpp_extension as c\nclass A: b = c._jit_compile()",
            {},
            AT_IMPORT,
        ),
        (f"{HELPER}try: import p._C\nexcept ImportError: build()", {}, AT_IMPORT),
        (f"{LOAD}class B:\n def a(self): self.b()\n def b(self): load()\nB().a()", {}, AT_IMPORT),
        ("from .tools import build\nbuild()", {"p/tools.py": HELPER}, AT_IMPORT),
        (
            "from . import build as b\nb()",
            {"p/__init__.py": "from p.tools import build", "p/tools.py": HELPER},
            AT_IMPORT,
        ),
        (f"{LOAD}if not os.getenv('NO_JIT'): load()", {}, AT_IMPORT),
        (f"{LOAD}if int(os.environ.get('IS_SET', '0')): load()", {}, AT_IMPORT),
        (f"{LOAD}JIT = os.getenv('JIT')\nif JIT == 'True': load()", {}, NEVER),
        (HELPER, {}, AT_CALL),
        (f"{HELPER}if __name__ == '__main__': build()", {}, AT_CALL),
        (f"{LOAD}load()", {"p/_C.so": "\0libc10.so\0"}, NEVER),
        ("from json import load  # not cpp_extension's\nload()", {}, NEVER),
        (f"{LOAD}load(", {"p/tests/a.py": f"{LOAD}load()"}, NEVER),
    ],
)
def test_what_compiles_when(tmp_path, code, others, expected):
    pure_wheel(tmp_path, "dist", files={"p/ops.py": code, **others})
    assert jit_use_of_wheel(next(tmp_path.iterdir()), {"IS_SET": "1"}) == expected


def test_a_request_is_the_same_on_another_machine_but_not_with_other_flags(tmp_path):
    def key(site, flags, source="", own="include"):
        root = write_files(tmp_path / site, {"p/k.cu": source})
        asked = dict.fromkeys(("extra_cflags", "extra_ldflags", "is_python_module"))
        asked |= {"name": "x", "sources": [root / "p/k.cu"], "extra_cuda_cflags": flags}
        asked["extra_include_paths"] = [root / "p" / own, root / "torch"]
        return key_of(asked, root, ["p"])

    first = key("one", ["-O3", "-gencode", "arch=compute_80,code=sm_80", "-I", "/cuda/include"])
    assert first == key("two", ["-O3 -arch=sm_90", "-INone/include"])
    others = (key("two", ["-O2"]), key("two", ["-O3"], "//"), key("two", ["-O3"], own="other"))
    assert first not in others
