"""Prints `archfit check`'s report: each package that does not fit, and a command to fix it."""

import os
import shlex
import shutil
import sys
from collections.abc import Iterable, Mapping, Sequence
from importlib.metadata import Distribution
from pathlib import Path

from packaging.version import Version

from archfit.check.installed import came_from_an_index, direct_source, distributions_in, record_of
from archfit.check.receipts import receipt_of
from archfit.check.verdicts import FitChecker, Verdict
from archfit.gpu.targets import Target, normalize_targets, parse_targets
from archfit.probes.environments import Environment
from archfit.probes.machine import Machine
from archfit.support.console import say, show_table
from archfit.support.secrets import masked


def _requirement(distribution: Distribution, needs_another: bool) -> str:
    """Returns a requirement for the installed release, or the bare name if `needs_another`.

    With the bare name, pip looks for a release that accepts the installed torch.
    """
    name = distribution.name
    return name if needs_another else f"{name}=={Version(distribution.version).public}"


def source_arguments(distribution: Distribution, needs_another_release: bool) -> list[str] | None:
    """Returns pip's arguments to reinstall a package from its source, or None if it is unknown."""
    if direct := direct_source(distribution):
        return ["--no-deps", *direct]
    if not (came_from_an_index(distribution) and (receipt := receipt_of(distribution))):
        return None
    if needs_another_release and not receipt.sha256:
        return [_requirement(distribution, True)]
    building = [f"--no-binary={distribution.name}"] if receipt.sha256 else []
    return ["--no-deps", *building, _requirement(distribution, False)]


def why_not_replaceable(distribution: Distribution, user: Environment) -> tuple[str, str] | None:
    """Returns a problem and its fix if pip cannot safely replace the package, or else None.

    That is the case in a folder on PYTHONPATH, such as one that `--target` filled: pip's `--target
    --upgrade` would delete other packages' files.
    """
    folder = os.path.abspath(str(distribution.locate_file("")))
    in_front = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    is_own = Path(folder) in user.sites or "-e" in (direct_source(distribution) or ())
    if is_own or folder not in map(os.path.abspath, in_front):
        return None
    return (
        f"{distribution.name} is in {folder}, on PYTHONPATH, where pip cannot replace it alone",
        "if that is another environment's, name that one with --python; "
        "else run the install that filled it again, with a new --target",
    )


def _install_command(
    machine: Machine, gpus: Sequence[Target], misfits: Iterable[Distribution], words: Iterable[str]
) -> str:
    """Returns an `archfit install` command line that ends in `words`.

    It builds for `gpus`, and for any targets that the earlier builds were explicitly given. With no
    `gpus`, it keeps all of their targets.
    """
    user = machine.environment
    script = shutil.which("archfit", path=machine.environ.get("PATH"))
    command = ["archfit"] if script else [sys.executable, "-m", "archfit"]
    command += ["install", *(["--python", user.python] if user.python != sys.executable else [])]
    records = filter(None, (record_of(distribution, user) for distribution in misfits))
    kept = (name for r in records if "archs" in r["settings"] or not gpus for name in r["targets"])
    if targets := normalize_targets([*gpus, *parse_targets(" ".join(set(kept)), "a record")]):
        command += ["--archs", ",".join(map(str, targets))]
    return f"  {shlex.join([*command, *words])}"


def _show_fixes(
    machine: Machine, gpus: Sequence[Target], misfits: Mapping[Distribution, Verdict]
) -> None:
    """Prints the commands that rebuild the packages that do not fit.

    A package of unknown origin gets a command of its own, because only the user can tell whether
    the index has the same package under that name.
    """
    known = []
    for distribution, verdict in misfits.items():
        name, receipt = distribution.name, receipt_of(distribution)
        if problem := why_not_replaceable(distribution, machine.environment):
            print(*problem, sep=":\n  ")
            continue
        if source_arguments(distribution, verdict.needs_another_release) is None:
            settings = (record_of(distribution, machine.environment) or {}).get("settings", {})
            words = [w for k, v in settings.items() if k != "archs" for w in ("-C", f"{k}={v}")]
            another = verdict.needs_another_release
            words += [*([] if another else ["--reinstall"]), _requirement(distribution, another)]
            print(
                f"Where the source of {name} came from is unknown, or it is gone. That name may be "
                "another package's on an index. If pip's index has this one, run the command "
                "below; else add its -i or -f, or put its folder or URL in place of the last word.",
                masked(_install_command(machine, gpus, [distribution], words)),
                sep="\n",
            )
            continue
        if receipt and (missing := receipt.missing_secrets(machine.environ, {})):
            print(  # a separate command, since the same secret may differ between packages
                f"Rebuilding {name} needs {' and '.join(missing)}, whose value is not recorded:",
                _install_command(machine, gpus, [distribution], ["--rebuild", name]),
                sep="\n",
            )
            continue
        known.append(distribution)
        if receipt is None:
            print(f"The variables that {name} was built with are unknown: set any that it needs.")
    if known:
        words = [word for distribution in known for word in ("--rebuild", distribution.name)]
        which = "them" if len(known) == len(misfits) else "the others"
        print(f"Rebuild {which} with:", _install_command(machine, gpus, known, words), sep="\n")


def check(machine: Machine, gpus: Sequence[Target]) -> bool:
    """Prints the report. Returns False if any installed package is known not to fit."""
    installed = distributions_in(*machine.environment.path)
    judge = FitChecker(machine, gpus, installed)
    verdicts = {
        d: v for _, d in sorted(installed.items()) if (v := judge.verdict_on(d)) and v.reason
    }
    if not gpus:
        say(f"{machine.driver.why_no_gpu}, so only torch is compared; --archs names GPUs")
    if not verdicts:
        print(f"Every installed extension fits{'' if gpus else ' this torch'}.")
    for is_known, title in ((False, "Not known:"), (True, "These no longer fit:")):
        rows = [
            (d.name, d.version, v.reason) for d, v in verdicts.items() if v.is_known == is_known
        ]
        if rows:
            show_table(title, ("package", "version", "why"), rows, sys.stdout)
    misfits = {distribution: v for distribution, v in verdicts.items() if v.is_misfit}
    _show_fixes(machine, gpus, misfits)
    return not misfits
