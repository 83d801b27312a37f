"""Defines symbolic tensors, which record operations so that a `forward` runs without computing.

They are like torch.fx's proxies, but cheap enough to run a whole network on every call.
"""

import dis
import functools
import operator
import sys
from collections import OrderedDict
from types import FrameType
from typing import Any, NoReturn

import torch
from torch import Tensor

from archfit_ops._compat.torch import TRACEABLE_ASSERT

# A step is one recorded operation. It has the op, target, args and kwargs of an fx node.
Step = tuple[str, Any, tuple[Any, ...], dict[str, Any]]
_CONSTANTS = (type(None), int, float, complex, str, type(...))
_TORCH_CONSTANTS = (torch.dtype, torch.device, torch.memory_format, torch.layout)
_UNPACK = dis.opmap["UNPACK_SEQUENCE"]


class UncapturableError(Exception):
    """Says why a module cannot be captured. `path` names the submodule at fault, if one is."""

    def __init__(self, reason: str, path: str = "") -> None:
        super().__init__(reason)
        self.path = path


class StepResult:
    """Stands for a step's result among a later step's arguments."""

    def __init__(self, index: int) -> None:
        self.index = index


# Results are interned, so that two recordings of the same steps compare equal.
_result = functools.cache(StepResult)


class Tape:
    """Records the steps of one run, and its first failure even if `forward` catches that."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.path = ""  # the path of the module that is running
        self.failure: tuple[str, str] | None = None
        self.type_checks: dict[tuple[int, int], str] = {}
        self.texts: dict[str, str] = {}  # each text made from a symbol, and the module's path

    def fail(self, reason: str) -> NoReturn:
        self.failure = self.failure or (reason, self.path)
        raise UncapturableError(*self.failure)

    def record(self, op: str, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Appends a step, and returns a symbol for its result."""
        if len(args) == 1 and type(args[0]) is Symbol:  # the usual case, taken quickly
            args = (args[0]._result,)
        else:
            args = self._encoded(args)
        self.steps.append((op, target, args, self._encoded(kwargs) if kwargs else {}))
        return Symbol(self, _result(len(self.steps) - 1))

    def _encoded(self, value: Any) -> Any:
        """Returns a copy of a value with each symbol replaced by its `StepResult`.

        Containers are copied, so that `forward` cannot change a recorded list afterwards.
        """
        cls = type(value)
        if cls is Symbol:
            return value._result
        if isinstance(value, _CONSTANTS + _TORCH_CONSTANTS):
            return value
        if cls in (tuple, list, torch.Size):
            return (list if cls is list else tuple)(map(self._encoded, value))
        if isinstance(value, tuple) and hasattr(cls, "_fields"):
            return cls(*map(self._encoded, value))
        if cls is slice:
            return slice(*self._encoded((value.start, value.stop, value.step)))
        if cls is dict:
            return {key: self._encoded(item) for key, item in value.items()}
        if cls is OrderedDict:  # torch.fx would turn it into a plain dict
            return self.record("call_function", OrderedDict, ([*value.items()],), {})._result
        if isinstance(value, Tensor):
            self.fail("it uses a tensor that is neither a parameter nor a buffer")
        return self.fail(f"it passes or returns a {cls.__name__}, which a graph cannot hold")


def _place(frame: FrameType) -> tuple[int, int]:
    """Returns a key for the instruction that a frame is running."""
    return id(frame), frame.f_lasti


class Symbol:
    """Stands for a tensor or another computed value, and records on its tape what is done to it."""

    __slots__ = ("_result", "_tape")

    def __init__(self, tape: Tape, result: StepResult) -> None:
        self._tape, self._result = tape, result

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Records a type check, since `isinstance` reads this and a tensor's class differs."""
        self._tape.type_checks[_place(sys._getframe(1))] = self._tape.path
        return Symbol

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        tape = _tape_in([args, kwargs or {}])
        assert tape is not None
        # torch's own parser of arguments has just asked for their types, which is harmless.
        tape.type_checks.pop(_place(sys._getframe(1)), None)
        if function is TRACEABLE_ASSERT:  # text in an assertion's message cannot steer a branch
            message = args[-1] if type(args[-1]) is str else ""
            tape.texts = {text: path for text, path in tape.texts.items() if text not in message}
        return tape.record("call_function", function, args, kwargs or {})

    def __repr__(self) -> str:
        """Records that the symbol became text. A tensor's text differs, and may steer a branch."""
        text = f"<value {self._result.index} at step {len(self._tape.steps)}>"
        self._tape.texts[text] = self._tape.path
        return text

    def __format__(self, _: str) -> str:
        return repr(self)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return self._tape.record("call_function", getattr, (self, name), {})

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Records a method call, in place of the attribute read that made this symbol."""
        tape = self._tape
        _, target, operands, _ = tape.steps[self._result.index]
        if target is not getattr:
            tape.fail("it calls a value that it has computed")
        tape.steps[self._result.index] = ("called", None, (), {})
        return tape.record("call_method", operands[1], (Symbol(tape, operands[0]), *args), kwargs)

    def __iter__(self) -> Any:
        """Allows only unpacking, as in `a, b = x.chunk(2)`, whose bytecode gives the item count."""
        frame = sys._getframe(1)
        instruction, count = frame.f_code.co_code[frame.f_lasti : frame.f_lasti + 2]
        if instruction != _UNPACK:
            self._refuse()
        return iter(
            [
                self._tape.record("call_function", operator.getitem, (self, i), {})
                for i in range(count)
            ]
        )

    def _refuse(self, *_: Any) -> NoReturn:
        self._tape.fail("its control flow depends on a tensor's values or sizes")

    __bool__ = __len__ = __int__ = __float__ = __index__ = __contains__ = __hash__ = _refuse


def _tape_in(value: Any) -> Tape | None:
    """Returns the tape of the first symbol in a nested value, or None."""
    if type(value) is Symbol:
        return value._tape
    items = value.values() if isinstance(value, dict) else value
    is_nested = isinstance(value, tuple | list | dict)
    return next(filter(None, map(_tape_in, items)), None) if is_nested else None


def add_assign(target: Any, value: Any) -> Any:
    """Does `target += value`. Stored fingerprints cover its name, which must not change."""
    return assign(target, value, "iadd")


def assign(target: Any, value: Any, operation: str) -> Any:
    """Does an in-place operation. Stored fingerprints cover its name, which must not change."""
    return getattr(operator, operation)(target, value)


def _define(name: str, function: Any, *extra: Any, swapped: bool = False) -> None:
    """Gives `Symbol` the special method `name`, which records a call of `function`."""

    def method(*args: Any) -> Any:
        operands = args[::-1] if swapped else args
        return args[0]._tape.record("call_function", function, (*operands, *extra), {})

    setattr(Symbol, f"__{name}__", method)


for _name in (
    "add",
    "sub",
    "mul",
    "truediv",
    "floordiv",
    "mod",
    "pow",
    "matmul",
    "and",
    "or",
    "xor",
):
    _function = getattr(operator, f"__{_name}__")
    _define(_name, _function)
    _define(f"r{_name}", _function, swapped=True)
    _define(f"i{_name}", assign, f"i{_name}")  # `x *= y` writes to x, unlike `x = x * y`
for _name in ("eq", "ne", "lt", "le", "gt", "ge", "neg", "pos", "abs", "invert", "getitem"):
    _define(_name, getattr(operator, _name))
_define("iadd", add_assign)
