"""Finds whether an environment variable is an on/off switch for setup.py, and its default."""

import ast
from collections.abc import Iterator, Sequence

from archfit.config.options import SPELLINGS
from archfit.init.runs import Run, Scenario, ScenarioGenerator

NO_EFFECT = "no value that was tried changes an extension"
_MARKER = "73571"  # easy to recognize if setup.py copies a variable's value into the build


def _defaults_of(variable: str, nodes: Sequence[ast.AST]) -> Iterator[str]:
    """Yields the defaults that the code gives, in calls like `os.getenv(variable, default)`."""
    for call in (node for node in nodes if isinstance(node, ast.Call) and len(node.args) == 2):
        name, default = (getattr(argument, "value", None) for argument in call.args)
        if name == variable and isinstance(default, str | int):
            yield str(default)


def as_switch(
    variable: str, baseline: Run, code: Sequence[bytes]
) -> ScenarioGenerator[tuple[bool, Run] | str]:
    """Returns a switch's default and the run with the opposite value, or why it is not a switch."""
    marked = yield Scenario(variables={variable: _MARKER})
    if _MARKER in repr((marked.modules, marked.metadata)):
        return "setup.py copies its value into the build"
    nodes = [node for text in code for node in ast.walk(ast.parse(text))]
    texts = {n.value for n in nodes if isinstance(n, ast.Constant) and isinstance(n.value, str)}
    why_not = NO_EFFECT
    keeps: set[bool] = set()
    changes: dict[bool, Run] = {}
    for state, spellings in SPELLINGS.items():
        for value in sorted({spellings[0], *(t for t in texts if t.lower() in spellings)}):
            run = yield Scenario(variables={variable: value})
            if run.failed:
                why_not = f"with the value {value} setup.py fails: {run.error}"
            elif run.modules != baseline.modules:
                changes.setdefault(state, run)
            else:
                keeps.add(state)
                why_not = (
                    why_not if run.metadata == baseline.metadata else "it changes only metadata"
                )
    if not changes:
        return why_not
    others = [run.modules for run in (*changes.values(), marked) if not run.failed]
    plain = ("", *SPELLINGS[True], *SPELLINGS[False])
    if any(modules not in (baseline.modules, others[0]) for modules in others) or any(
        default.lower() not in plain for default in _defaults_of(variable, nodes)
    ):
        return "it has more values than on and off"
    # A script that compares with "ON" treats "1" as off. If values of both kinds change the build,
    # the default is on only if a true value, and no false one, left the build unchanged.
    default = True not in changes or (False in changes and keeps == {True})
    return default, changes[not default]
