"""Runs a module's own `forward` on symbols, to record what it would compute at this moment.

Each run reads afresh any Python state that `forward` depends on, such as a global or an object's
field. So no list of such state is needed, and none could be complete.
"""

import contextlib
import functools
import gc
import operator
import threading
import weakref
from collections.abc import Container, Iterator, Mapping
from typing import Any

from torch import nn
from torch.jit import ScriptModule

from archfit_ops._compat.torch import (
    CALL_METHOD,
    buffer_dict,
    child_dict,
    parameter_dict,
    set_contents,
    untraced,
)
from archfit_ops.fusion.static.symbols import Step, Symbol, Tape, UncapturableError
from archfit_ops.fusion.static.type_calls import recording_type_calls
from archfit_ops.layers.forms import is_form_method, is_hooked

PROGRAM = "_archfit_program"
_running = threading.local()


def is_torch_layer(module: nn.Module) -> bool:
    """Returns whether the module is one of torch's own layers, which take images in any layout."""
    is_from_torch = type(module).__module__.startswith("torch.nn.")
    return is_from_torch and not isinstance(module, nn.Sequential)


def _is_non_convolutional(module: nn.Module) -> bool:
    """Returns whether the module has weights but no convolution or BatchNorm.

    Such a module, a transformer block for example, has its own fusions and gains nothing from being
    traced.
    """
    has_images = any(isinstance(m, nn.Conv2d | nn.BatchNorm2d) for m in module.modules())
    return not has_images and bool([*module.parameters(), *module.buffers()])


class _SymbolicTensors(Mapping[str, Any]):
    """Replaces a module's parameter or buffer dict, and returns a symbol for each tensor read."""

    def __init__(self, real: Mapping[str, Any], path: str) -> None:
        self.real, self.prefix = real, f"{path}." if path else ""

    def __getitem__(self, name: str) -> Any:
        if self.real[name] is None:
            return None
        return _running.tape.record("get_attr", self.prefix + name, (), {})

    def __contains__(self, name: object) -> bool:
        return name in self.real

    def __iter__(self) -> Iterator[str]:
        return iter(self.real)

    def __len__(self) -> int:
        return len(self.real)


def _call_leaf(path: str, /, *args: Any, **kwargs: Any) -> Any:
    """Records a call of the module at `path`, without running its `forward`."""
    return _running.tape.record("call_module", path, args, kwargs)


def _enter(reference: Any, path: str, /, *args: Any, **kwargs: Any) -> Any:
    """Runs a copied module's `forward` on symbols, and fails if that sets one of its attributes."""
    copied, tape = reference(), _running.tape
    attributes = copied.__dict__
    before, outer, tape.path = list(attributes.values()), tape.path, path
    tape.steps.append(("enter", path, (), {}))
    try:
        result = type(copied).forward(copied, *args, **kwargs)
    except UncapturableError:
        raise
    except Exception as error:  # a forward may fail on symbols in any way
        cause = str(error).partition("\n")[0].partition(". ")[0] or type(error).__name__
        tape.fail(f"it cannot be traced: {cause}")
    if len(attributes) != len(before) or not all(map(operator.is_, attributes.values(), before)):
        for name in list(attributes)[len(before) :]:
            del attributes[name]
        attributes.update(zip(list(attributes), before, strict=False))
        tape.fail("its forward changes the module")
    tape.path = outer
    return result


class SymbolicModel:
    """A copy of a module tree, in evaluation mode, whose leaves only record their calls.

    The copied modules share their lists, dicts and other objects with the real ones.
    """

    def __init__(self, root: nn.Module, opaque: Container[str]) -> None:
        """`opaque` has the paths of children to call without looking inside."""
        self._opaque, self._copies = opaque, dict[int, nn.Module]()
        self.hooked: set[str] = set()
        self.has_leaked = False
        self._root = self._copy(root, "")

    def _copy(self, module: nn.Module, path: str) -> nn.Module:
        if id(module) in self._copies:  # a module that is registered twice keeps its first path
            return self._copies[id(module)]
        if path and isinstance(module, ScriptModule):  # it has no Python attributes to copy
            self.hooked.add(path)
            leaf = nn.Module()
            vars(leaf)["forward"] = functools.partial(_call_leaf, path)
            vars(leaf)[CALL_METHOD] = leaf.forward
            return leaf
        copied = self._copies[id(module)] = object.__new__(type(module))
        own = vars(copied)
        own.update((k, v) for k, v in vars(module).items() if not is_form_method(v))
        children = {
            name: None if child is None else self._copy(child, f"{path}.{name}".removeprefix("."))
            for name, child in child_dict(module).items()
        }
        own.update(children, training=False)
        parameters, buffers = parameter_dict(module), buffer_dict(module)
        set_contents(
            copied, children, _SymbolicTensors(parameters, path), _SymbolicTensors(buffers, path)
        )
        own.pop(PROGRAM, None)
        if path and is_hooked(module):
            self.hooked.add(path)
        is_opaque = path in self._opaque or path in self.hooked
        if path and (is_opaque or is_torch_layer(module) or _is_non_convolutional(module)):
            own[CALL_METHOD] = own["forward"] = functools.partial(_call_leaf, path)
        else:  # the root is traced even if hooked, since its hooks run around the graph
            own[CALL_METHOD] = functools.partial(_enter, weakref.ref(copied), path)
        return copied

    def record_steps(self, find_type_calls: bool = False) -> list[Step]:
        """Returns the steps that `forward` takes for one image, or raises `UncapturableError`.

        `find_type_calls` also searches its bytecode for calls of `type`, which is too slow to do on
        every call.
        """
        outer, tape = getattr(_running, "tape", None), Tape()
        _running.tape = tape
        try:
            with (
                untraced(),
                recording_type_calls(tape) if find_type_calls else contextlib.nullcontext(),
            ):
                call = vars(self._root)[CALL_METHOD]
                result = call(tape.record("placeholder", "image", (), {}))
            tape.record("output", "output", (result,), {})
        except UncapturableError:
            pass  # the tape has the failure, and its traceback would keep the symbols alive
        finally:
            _running.tape, result = outer, None
        steps, failure, checks, texts = tape.steps, tape.failure, tape.type_checks, tape.texts
        weak_tape = weakref.ref(tape)
        del tape
        if weak_tape() is not None and _remove_symbols(weak_tape):
            self.has_leaked = True
            failure = failure or ("its forward keeps a tensor after it returns", "")
        for path in checks.values():
            failure = failure or ("it asks for the type of a value", path)
        for path in texts.values():
            failure = failure or ("it turns a tensor or its size into text", path)
        if failure:
            raise UncapturableError(*failure)
        return steps


def _remove_symbols(tape: weakref.ref[Tape]) -> bool:
    """Removes a tape's symbols from the lists and dicts where `forward` has left them.

    Returns whether any symbol was still alive.
    """
    gc.collect()
    symbols = tuple(each for each in gc.get_referrers(tape()) if type(each) is Symbol)
    for holder in gc.get_referrers(*symbols) if symbols else ():
        if type(holder) is list:
            holder[:] = [item for item in holder if type(item) is not Symbol]
        elif isinstance(holder, dict):
            for key in [key for key, item in holder.items() if type(item) is Symbol]:
                del holder[key]
    return bool(symbols)
