"""Tests how pyproject.toml, setup.py and the settings are read."""

import pytest

from archfit.config.loading import load_project
from archfit.config.settings import FIELDS
from archfit.planning.units import units_of
from archfit.support.errors import ArchfitError
from support import fakes
from support.projects import extension, write_project
from support.shell import REPOSITORY


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("min-arch", "min_arch", "did you mean 'min-arch'"),
        ("sources =", 'nvcc-flag = ["-O2"]\nsources =', "did you mean 'nvcc-flags'"),
        ('archs = ["9.0a"]', 'arch = ["9.0a"]', r"(?s)sources\[3\].*did you mean 'archs'"),
        ('archs = ["9.0a"]', 'archs = "9.0a"', "make it a list"),
        ('archs = ["9.0a"]', 'archs = ["hoper"]', "not a GPU target"),
        ('layers = "a" }', 'layer = "a" }', "did you mean 'layers'"),
        ('layers = "a" }', 'layers = "z" }', "Valid: a, b, c"),
        ('"binding.cpp"', '"bind/*.cpp"', "matches no file"),
        ('"binding.cpp"', '"pyproject.toml"', "cannot compile"),
        ('name = "demo._C"', "", "lacks the key 'name'"),
        ("sources =", 'nvcc-flags = ["-arch=sm_80"]\nsources =', "archfit does itself"),
        ('torch = ">=2.4"', 'torch = "2.4"', "write a range"),
        ('torch = ">=2.4"', "torch = ", "not valid TOML"),
        ('layers = "a" }', 'fast = "true" }', "give a value like True"),
        ('"binding.cpp"', '"."', "matches no file"),
        ("sources =", "define-macros = { A = [1] }\nsources =", "make it a string"),
        ("fast = true", "jobs = 1", "one of archfit's own"),
    ],
)
def test_mistakes_are_named(project, edit, old, new, message):
    edit(old, new)
    with pytest.raises(ArchfitError, match=message):
        load_project(project)


def test_a_bom_and_crlf_change_nothing(project):
    clean, path = load_project(project), project / "pyproject.toml"
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert load_project(project) == clean


def test_setup_py_and_toml_give_the_same_extension(tmp_path):
    files = {"csrc/a.cpp": "", "csrc/deep/b.cpp": "", "csrc/k.cu": ""}
    sources = '"csrc/**/*.cpp", "csrc/*.cu", { path = "csrc/k.cu", archs = ["9.0a"] }'
    write_project(tmp_path / "toml", extension(sources, 'define-macros = ["A=1", "B"]'), files)
    files["setup.py"] = """
        from archfit import Extension, Source, setup
        sources = ["csrc/**/*.cpp", Source("csrc/k.cu", archs=["9.0a"])]
        setup(ext_modules=[Extension("demo._C", sources, define_macros=[("A", 1), ("B", None)])])
        """
    write_project(tmp_path / "script", "", files)
    (declared,) = load_project(tmp_path / "toml").config.extensions
    assert [source.path for source in declared.sources] == list(files)[:3]
    assert load_project(tmp_path / "script").config.extensions == (declared,)


def test_a_keyword_of_cudaextension_is_named(tmp_path):
    script = 'import archfit; archfit.Extension("x", [], extra_compile_args={})'
    with pytest.raises(ArchfitError, match=r"(?s)'extra_compile_args'.*cxx_flags"):
        load_project(write_project(tmp_path, "", {"setup.py": script}))


def test_precedence(project, edit):
    edit('package = "demo"', 'package = "demo"\njobs = 1')
    environ = {"MAX_JOBS": "2", "ARCHFIT_JOBS": "3"}
    assert fakes.plan(project, {"jobs": ["9", "4"]}, environ).jobs == 4
    assert fakes.plan(project, {"jobs": ""}, environ).jobs == 3
    assert fakes.plan(project, {}, {**environ, "ARCHFIT_JOBS": ""}).jobs == 2
    assert fakes.plan(project).jobs == 1


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"arch": "9.0"}, "did you mean 'archs'"),
        ({"tune": "fast"}, "Valid: full, off, quick"),
        ({"jobs": "0"}, "positive whole number"),
        ({"layers": "a,z"}, "Valid: a, b, c"),
        ({"fast": "maybe"}, "unknown value 'maybe'"),
        ({"local-version": "a b"}, "letters, digits and dots"),
    ],
)
def test_bad_settings(project, given, message):
    with pytest.raises(ArchfitError, match=message):
        fakes.plan(project, given)


def test_options_leave_sources_out(project):
    plan = fakes.plan(project, {"layers": ["b", "c"], "archs": "8.0"}, {"ARCHFIT_FAST": "off"})
    assert plan.options == {"layers": ["b", "c"], "title": "", "fast": False}
    assert [unit.name for unit in units_of(plan)] == ["binding.cpp", "ampere.cu"]


@pytest.mark.parametrize(
    ("gpu", "given", "built"), [("9.0", {}, 3), ("8.0", {}, 0), ("9.0", {"cuda": "off"}, 0)]
)
def test_a_whole_extension_can_be_for_some_gpus(project, edit, gpu, given, built):
    edit("sources =", 'archs = [">=9.0"]\nsources =')
    plan = fakes.plan(project, {**given, "layers": "b"}, driver=fakes.driver(gpu))
    assert len(units_of(plan)) == built


def test_the_docs_list_the_settings_as_the_model_has_them():
    page = (REPOSITORY / "docs" / "settings.md").read_text()
    for key, field in FIELDS.items():
        default = "" if field.default is None else f"`{field.default}`"
        also = ", ".join(f"`{name}`" for name in field.metadata["also"])
        assert f"| `{key}` | {field.metadata['meaning']} | {default} | {also} |" in page


@pytest.mark.parametrize(
    "sources",
    [
        '"./csrc/*.cpp", { path = "./csrc/fast.cpp", when = { fast = true } }',
        '{ path = "csrc/../csrc/fast.cpp", when = { fast = true } }, "csrc/*.cpp"',
        '"csrc/*.cpp", { path = "csrc/fa*.cpp", when = { fast = true } }',
        '{ path = "csrc/fa*.cpp", when = { fast = true } }, "csrc/*.cpp", "csrc/f*.cpp"',
        '"csrc/a.cpp", { path = "csrc/fast.cpp", when = { fast = true } }, "csrc/fast.cpp"',
    ],
)
def test_conditions_hold_however_entries_overlap(tmp_path, sources):
    files = {"csrc/a.cpp": "", "csrc/fast.cpp": ""}
    write_project(tmp_path, "options.fast = false" + extension(sources), files)
    assert [unit.name for unit in units_of(fakes.plan(tmp_path))] == ["csrc/a.cpp"]
    assert len(units_of(fakes.plan(tmp_path, {"fast": "on"}))) == 2


@pytest.mark.parametrize("title", [" ", '"', "''"])
def test_a_text_option_stays_text(project, edit, title):
    edit('title = ""', 'title = "default"')
    assert fakes.plan(project, {"title": title}).options["title"] == title
    assert fakes.plan(project, {"title": ""}).options["title"] == "default"


def test_a_repeated_entry_is_compiled_once(tmp_path):
    sources = '{ path = "a.cpp.j2", for-each = "sizes" }'
    write_project(tmp_path, "options.sizes = [1, 2, 1]" + extension(sources), {"a.cpp.j2": ""})
    assert [unit.context["item"] for unit in units_of(fakes.plan(tmp_path))] == [1, 2]
