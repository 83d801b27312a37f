"""Finds calls of `type` in a `forward`'s bytecode, which a symbol cannot intercept.

A test such as `type(x) is Tensor` goes another way for a symbol than for a tensor. Calls in
branches that do not run count too, since one may run later and record the same steps.
"""

import contextlib
import dis
import functools
import inspect
import sys
from collections.abc import Iterator
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from torch import nn

from archfit_ops.fusion.static.symbols import Tape

_TRUSTED = {"torch", "archfit_ops", *sys.stdlib_module_names}
_JUMPS = {*dis.hasjrel, *dis.hasjabs}


def _is_trusted(scope: dict[str, Any]) -> bool:
    return str(scope.get("__name__")).partition(".")[0] in _TRUSTED


def _only_raises(rest: list[dis.Instruction]) -> bool:
    """Returns whether these instructions reach a `raise` before any jump or return."""
    ends = (i for i in rest if i.opcode in _JUMPS or i.opname.startswith(("RAISE", "RETURN")))
    return next(ends, rest[-1]).opname.startswith("RAISE")


@functools.lru_cache(maxsize=1024)
def _calls_type(code: CodeType) -> bool:
    """Returns whether the code calls `type` in a way that may steer a branch.

    `type(self)`, `type(self.setting)` and a call in an error's message do not count.
    """
    found = list(dis.get_instructions(code)) if "type" in code.co_names else []
    for index, instruction in enumerate(found):
        if instruction.opname == "LOAD_GLOBAL" and instruction.argval == "type":
            rest = [each for each in found[index + 1 :] if each.opname != "PUSH_NULL"]
            after = next(each for each in rest[1:] if each.opname != "LOAD_ATTR")
            is_of_self = rest[0].argval == "self" and "CALL" in after.opname
            if not is_of_self and not _only_raises(rest):
                return True
    return False


def _reaches_type(code: CodeType, scope: dict[str, Any], cls: type, seen: set[CodeType]) -> bool:
    """Returns whether the code, or a function that it may call, calls `type`.

    It follows inner functions, and the named functions that are global or that belong to `cls` or
    to a global class or module.
    """
    if code in seen or _is_trusted(scope):
        return False
    seen.add(code)
    reached = [(each, scope) for each in code.co_consts if type(each) is CodeType]
    named = map(scope.get, code.co_names)
    owners = [cls, *(each for each in named if issubclass(type(each), type | ModuleType))]
    for name in code.co_names:
        for value in (scope.get(name), *(inspect.getattr_static(o, name, None) for o in owners)):
            function = value.__func__ if isinstance(value, staticmethod | classmethod) else value
            if type(function) is FunctionType:
                reached.append((function.__code__, function.__globals__))
    return _calls_type(code) or any(_reaches_type(*each, cls, seen) for each in reached)


@contextlib.contextmanager
def recording_type_calls(tape: Tape) -> Iterator[None]:
    """Records a type check on the tape for each function that is entered and may call `type`."""

    def on_call(frame: FrameType, *_: Any) -> None:
        if _is_trusted(frame.f_globals):
            return
        owner = type(frame.f_locals.get("self"))
        cls = owner if issubclass(owner, nn.Module) else object
        if _reaches_type(frame.f_code, frame.f_globals, cls, set()):
            tape.type_checks[id(frame.f_code), -1] = tape.path

    outer = sys.gettrace()
    sys.settrace(on_call)
    try:
        yield
    finally:
        sys.settrace(outer)
