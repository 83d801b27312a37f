"""Which of a package's hard-coded GPU flags are kept."""

import pytest

from archfit.gpu.targets import join, parse_targets
from archfit.install.builders.gencode import select_codes, split_codes
from support.fakes import CAPABILITIES


def pairs(*names):
    return " ".join(f"-gencode arch=compute_{name},code=sm_{name}" for name in names)


def select(flags, targets):
    codes, others = split_codes(["-O3", *flags.split(), "-lineinfo"])
    assert others == ["-O3", "-lineinfo"]
    return select_codes(codes, parse_targets(targets, ""), CAPABILITIES[13])


@pytest.mark.parametrize(
    ("flags", "targets", "kept"),
    [
        (pairs(75, 80, 87, 90, 100), "9.0", "90,sm_90"),
        (pairs(75, 80, 87, 90, 100), "8.6 8.9", "80,sm_80"),
        (pairs(75, 80, 87, 90, 100), "8.7", "87,sm_87"),
        (pairs(80, 90, "90a"), "9.0", "90a,sm_90a"),
        (pairs("100f", "120f"), "10.3", "100f,sm_100f"),
        (pairs(80, 90), "9.0+PTX", "90,compute_90 90,sm_90"),
        ("--generate-code=arch=compute_80,code=[sm_80,compute_80]", "9.0", "80,sm_90"),
        ("-gencode=arch=compute_80,code=sm_86", "8.6", "80,sm_86"),
        ("-arch sm_80", "8.0", "80,sm_80"),
        ("-arch=compute_80 -code=sm_80,sm_90", "9.0", "80,sm_90"),
        (pairs(75, 80, "90a"), "9.0+PTX", "80,compute_80 90a,sm_90a"),
        (pairs("90a"), "9.0+PTX", "90a,compute_90a 90a,sm_90a"),
        ("-arch=sm_90a", "9.0+PTX", "90,compute_90 90a,sm_90a"),
        ("-arch=sm_90a", "12.0", "90,sm_120"),
        ("-arch=native", "8.9", "89,sm_89"),
        ("", "8.0 9.0a", "80,sm_80 90a,sm_90a"),
    ],
)
def test_what_serves_the_targets_is_kept(flags, targets, kept):
    selection = select(flags, targets)
    spelled = (code.flag.removeprefix("-gencode=arch=compute_") for code in selection.codes)
    assert " ".join(spelled).replace("code=", "") == kept
    assert not selection.added and not selection.unserved


@pytest.mark.parametrize(
    ("flags", "target"), [(pairs(80, 90), "12.0"), (pairs(80, "90a"), "10.0"), (pairs(70), "7.5")]
)
def test_a_target_that_nothing_serves_is_added(flags, target):
    selection = select(flags, target)
    assert join(selection.targets) == join(selection.added) == target


def test_code_for_particular_gpus_is_never_built_for_others():
    selection = select(pairs("90a", "100a"), "8.0 10.0")
    assert (join(selection.targets), join(selection.unserved)) == ("10.0a", "8.0")
