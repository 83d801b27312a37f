"""Gives one module other methods than its class has, and leaves the class alone.

The methods go into the module's own `__dict__`, where Python looks first. So `type(module)`,
`super()` and every look-up by class behave as they did, and no other module is affected.
"""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from archfit_ops._torch import DYNAMO_FOLLOWS_OBJECTS, traceable_reference

FORM = "_archfit_form"
_FORMS: dict[str, "Form"] = {}


class Form:
    """A set of methods. Pickles hold its name, which must therefore never change.

    Copies and pickles leave out the attributes in `derived`, and `derive` makes them again.
    """

    def __init__(
        self,
        name: str,
        methods: Mapping[str, Callable[..., Any]],
        derived: Sequence[str] = (),
        derive: Callable[[Any], None] = lambda module: None,
    ) -> None:
        copying = {"__reduce_ex__": _reduce, "_replicate_for_data_parallel": replicate}
        self.name = name
        self.methods: dict[str, Any] = {**copying, **methods}
        self.derived, self.derive = derived, derive
        _FORMS[name] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return form_named, (self.name,)


class Method:
    """A form's method on one module.

    It refers to the module weakly. A bound method would make a cycle, and a deleted model would
    then hold its GPU memory until the next garbage collection.
    """

    __slots__ = ("form", "function", "name", "original", "reference")

    def __init__(self, module: nn.Module, form: Form, name: str) -> None:
        self.reference, self.form, self.name = traceable_reference(module), form, name
        self.function, self.original = form.methods[name], getattr(type(module), name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module = self.reference()
        if module is None:
            raise ReferenceError(
                f"this {self.name} belongs to a module that no longer exists; "
                "keep the module in a variable for as long as you use its method"
            )
        if not DYNAMO_FOLLOWS_OBJECTS and torch.compiler.is_compiling():
            return self.function(module, *args, **kwargs)
        current = getattr(type(module), self.name)
        # Somebody has patched or changed the class since, or has kept a method of an earlier form.
        if current is not self.original or getattr(module, FORM, None) is not self.form:
            return current(module, *args, **kwargs)
        return self.function(module, *args, **kwargs)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(MethodType(self.original, self))

    @property
    def __name__(self) -> str:
        return self.name

    @property
    def __code__(self) -> Any:
        """torch.export reads this, to say where a program came from."""
        return self.original.__code__

    def __reduce__(self) -> tuple[Any, ...]:
        return method, (self.reference(), self.form, self.name)


@functools.cache
def _method_class(cls: type) -> type[Method]:
    """Dynamo limits the compilations of each code object, so classes must not share one."""
    call = FunctionType(Method.__call__.__code__.replace(), globals())
    return type("Method", (Method,), {"__call__": call, "__slots__": ()})


# Pickled models name the next three functions, so they must keep their names and their module.


def form_named(name: str) -> Form:
    if name not in _FORMS:
        raise RuntimeError(f"this model has a {name!r} layer, which needs a later archfit-ops")
    return _FORMS[name]


def method(module: nn.Module, form: Form, name: str) -> Method:
    cls: type = type(module)
    return _method_class(cls)(module, form, name)


def blank(cls: type[nn.Module]) -> nn.Module:
    """Returns an empty module that takes its form again once it is given its state."""
    return blank_then(cls, _take_form_again)


def blank_then(cls: type[nn.Module], finish: Callable[[Any], None]) -> nn.Module:
    module = cls.__new__(cls)

    def restore(state: Any) -> None:
        del vars(module)["__setstate__"]
        cls.__setstate__(module, state)
        finish(module)

    vars(module)["__setstate__"] = restore
    return module


def _reduce(module: Any, protocol: int) -> tuple[Any, ...]:
    cls: Any = type(module)
    reduced = cls.__reduce_ex__(module, max(protocol, 2))
    state = {k: v for k, v in reduced[2].items() if k not in vars(module)[FORM].derived}
    return blank, (cls,), state, *reduced[3:]


def replicate(module: Any) -> Any:
    replica = type(module)._replicate_for_data_parallel(module)
    _bind(replica, vars(module)[FORM])
    return replica


def _take_form_again(module: nn.Module) -> None:
    form = vars(module)[FORM]
    _bind(module, form)  # a shallow copy still holds the original's methods
    form.derive(module)


def _place_of(module: nn.Module, name: str) -> str:
    """accelerate's hooks, which `device_map` adds, wrap `forward` and keep the original aside."""
    return "_old_forward" if name == "forward" and "_hf_hook" in vars(module) else name


def _is_unreplaced(module: nn.Module, name: str) -> bool:
    found = vars(module).get(_place_of(module, name))
    if found is None or isinstance(found, Method):
        return True
    return getattr(found, "__func__", None) is getattr(type(module), name)


def _bind(module: nn.Module, form: Form) -> None:
    for name in form.methods:
        if _is_unreplaced(module, name):
            vars(module)[_place_of(module, name)] = method(module, form, name)
    vars(module)[FORM] = form


def form_of(module: object) -> Form | None:
    return None if module is None else module.__dict__.get(FORM)


def set_form(module: nn.Module, form: Form | None) -> None:
    """With None, the module gets its class's methods back."""
    own = vars(module)
    if earlier := own.pop(FORM, None):
        for name in earlier.methods:
            if isinstance(own.get(place := _place_of(module, name)), Method):
                del own[place]
                if place != name:
                    own[place] = MethodType(type(module).forward, module)
        for name in earlier.derived:
            own.pop(name, None)
    if form is not None:
        _bind(module, form)


def own_forward(module: nn.Module, x: Tensor) -> Tensor:
    """Runs the `forward` of the module's class."""
    y: Tensor = type(module).forward(module, x)
    return y


def runs_own_forward(module: nn.Module) -> bool:
    """Whether the module's `forward` is its class's, or that of its form."""
    return _is_unreplaced(module, "forward")


def is_unobserved(module: Any) -> bool:
    """Whether nobody could tell if it was called: it has no hook, and no replaced `forward`."""
    if module._forward_hooks or module._forward_pre_hooks:
        return False
    forward = module.__dict__.get("forward")
    return forward is None or (
        isinstance(forward, Method) and forward.original is type(module).forward
    )


def can_take_form(cls: type) -> bool:
    """Whether `forward` is a plain method, and the class is copied in the usual way."""
    special = {"__reduce__", "__reduce_ex__", "__deepcopy__", "__new__"}
    is_plain = inspect.isfunction(inspect.getattr_static(cls, "forward"))
    return is_plain and all(special.isdisjoint(vars(base)) for base in cls.__mro__[:-1])
