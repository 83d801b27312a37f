"""What the linker's warnings become."""

from archfit.compiling.linking import check_symbols
from archfit.config.declarations import AdoptedExtension


def test_openmp_is_torchs_to_supply_and_another_symbol_is_not(capsys):
    names = ("GOMP_parallel", "omp_get_thread_num", "deflate")
    printed = "".join(f"a.o: warning: undefined reference to `{name}'\n" for name in names)
    check_symbols(AdoptedExtension("demo", ()), b"", printed)
    assert "demo uses deflate, which none" in capsys.readouterr().err
