"""Writes a ninja graph of steps and runs it, reporting each step as it ends."""

import shlex
import subprocess
from collections.abc import Generator, Sequence
from dataclasses import dataclass

from archfit.compiling.step import Step
from archfit.planning.plan import Plan
from archfit.support.errors import ArchfitError
from archfit.support.files import write_if_changed

_MARK = "archfit-finished "
# They are already on the command lines, where the cache can see them.
_FLAG_VARIABLES = ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS")
_RULE = """\
rule run
  command = $line > $out.log 2>&1; status=$$?; echo $$status > $out.status; exit $$status
  description = $index
"""


@dataclass(frozen=True)
class Outcome:
    step: Step
    status: int
    printed: str


def graph_of(steps: Sequence[Step]) -> str:
    edges = []
    for index, step in enumerate(steps):
        line = shlex.join(step.command)
        if "\n" in line:
            raise ArchfitError(
                f"a flag, macro or path of {step.label} holds a line break",
                "remove it; a template can carry any text, through the cpp filter",
            )
        edges.append(
            f"build {step.output}: run\n  index = {index}\n  line = {line.replace('$', '$$')}\n"
        )
    return "\n".join([_RULE, *edges])


def _outcome(plan: Plan, step: Step) -> Outcome:
    try:
        printed = (plan.build_dir / f"{step.output}.log").read_text(errors="replace")
        return Outcome(step, int((plan.build_dir / f"{step.output}.status").read_text()), printed)
    except (OSError, ValueError):
        return Outcome(step, 1, "error: it left no result; is the disk full?")


def run_graph(plan: Plan, steps: Sequence[Step], jobs: int) -> Generator[Outcome, None, None]:
    """Closing the generator ends the compilers that are still running."""
    assert plan.tools.ninja, "open_runner has checked"
    for step in steps:
        # The cache has judged these by content; a leftover's age must not overrule it.
        for suffix in ("", ".status", ".d"):
            (plan.build_dir / (step.output + suffix)).unlink(missing_ok=True)
    write_if_changed(plan.build_dir / "build.ninja", graph_of(steps))
    (plan.build_dir / ".ninja_log").unlink(missing_ok=True)
    (plan.build_dir / "tmp").mkdir(exist_ok=True)
    environ = {name: value for name, value in plan.environ.items() if name not in _FLAG_VARIABLES}
    # A relative TMPDIR: nvcc cannot cope with a space in it.
    environ |= {"NINJA_STATUS": _MARK, "TMPDIR": "tmp", "LC_ALL": "C", "MAKEFLAGS": ""}
    with subprocess.Popen(
        [plan.tools.ninja, "-j", str(jobs), "-k", "0"],
        cwd=plan.build_dir,
        env=environ,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    ) as ninja:
        assert ninja.stdout
        pending, last_line = dict(enumerate(steps)), ""
        try:
            for line in ninja.stdout:
                if line.startswith(_MARK):
                    yield _outcome(plan, pending.pop(int(line.removeprefix(_MARK))))
                else:
                    last_line = line.strip()
        finally:
            if pending:
                ninja.terminate()
        if pending:
            raise ArchfitError(f"ninja stopped early: {last_line}", "check for free disk space")
