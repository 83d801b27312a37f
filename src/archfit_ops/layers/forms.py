"""Overrides the methods of one module without changing its class.

A set of overriding methods, such as those of a frozen Linear, is called a form. The methods go into
the module's own `__dict__`, where Python looks first. So `type(module)`, `super()` and every
look-up by class are unchanged, and no other module is affected.
"""

import functools
import inspect
import weakref
from collections.abc import Callable, Mapping, Sequence
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from archfit_ops._compat.accelerate import ORIGINAL_FORWARD, has_accelerate_hook
from archfit_ops._compat.torch import (
    DYNAMO_FOLLOWS_OBJECTS,
    REPLICATE_METHOD,
    has_forward_hooks,
    replicate_with_class_method,
)

FORM = "_archfit_form"
_REPLACED = "_archfit_replaced"  # the class's `forward` when the module was given its form
# A module also holds its form's name, since compiled code checks a string more cheaply on each call
# than an object that modules share.
_FORM_NAME = "_archfit_form_name"
_FORMS: dict[str, "Form"] = {}
_FUNCTIONS: set[object] = set()


class Form:
    """A named set of methods that override a module's own.

    Pickles hold the name, which must therefore never change. Copies and pickles of a module leave
    out the attributes in `derived`, and `derive(module)` makes them again.
    """

    def __init__(
        self,
        name: str,
        methods: Mapping[str, Callable[..., Any]],
        derived: Sequence[str] = (),
        derive: Callable[[Any], None] = lambda module: None,
    ) -> None:
        copying = {"__reduce_ex__": _reduce, REPLICATE_METHOD: replicate}
        self.name = name
        self.methods: dict[str, Any] = {**copying, **methods}
        self.derived, self.derive = (*derived, _REPLACED, _FORM_NAME), derive
        _FORMS[name] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return form_named, (self.name,)


class Handle:
    """A weak reference to a module, to which a form's methods are bound in place of the module.

    Methods that were bound to the module would make a cycle, and a deleted model would then hold
    its GPU memory until the next garbage collection. Pickled models name this class.
    """

    def __init__(self, module: nn.Module) -> None:
        self.reference = weakref.ref(module)

    def __getattr__(self, name: str) -> MethodType:
        """Returns a form's method, since pickle restores a bound method by looking up its name."""
        cls: type = type(vars(self)["reference"]())
        if not any(name in form.methods for form in _FORMS.values()):
            raise AttributeError(name)
        return MethodType(_function(cls, name, getattr(cls, name)), self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Handle, (self.reference(),)


def _call(owner: Any, /, *args: Any, _method_name: str, **kwargs: Any) -> Any:
    """Calls the method of the module's form, or that of its class if the form does not apply.

    `owner` is a `Handle`, or the module itself on an old torch or after accelerate has rebound the
    method.
    """
    module = owner.reference() if isinstance(owner, Handle) else owner
    if module is None:
        raise ReferenceError(
            f"this {_method_name} belongs to a module that no longer exists; "
            "keep the module in a variable for as long as you use its method"
        )
    form = _FORMS.get(getattr(module, _FORM_NAME, ""))
    of_class = getattr(type(module), _method_name)
    if form is None or _method_name not in form.methods:
        return of_class(module, *args, **kwargs)
    can_compare = DYNAMO_FOLLOWS_OBJECTS or not torch.compiler.is_compiling()
    if _method_name == "forward" and can_compare and of_class is not getattr(module, _REPLACED):
        # The class has been patched or swapped since the module was given its form.
        return of_class(module, *args, **kwargs)
    return form.methods[_method_name](module, *args, **kwargs)


@functools.cache
def _function(cls: type, name: str, original: Any) -> Any:
    """Returns a copy of `_call` for one class, whose modules can then share compiled code.

    Dynamo limits the compilations of each code object, so different classes must not share one.
    """
    function = FunctionType(_call.__code__.replace(), globals(), name)
    function.__kwdefaults__ = {"_method_name": name}
    # Only the signature is copied. With `functools.wraps`, code that unwraps the method would reach
    # the class's method and bypass the form.
    vars(function)["__signature__"] = inspect.signature(original)
    _FUNCTIONS.add(function)
    return function


def is_form_method(method: object) -> bool:
    return type(method) is MethodType and method.__func__ in _FUNCTIONS


def _owner_of(method: MethodType) -> object:
    owner = method.__self__
    return owner.reference() if isinstance(owner, Handle) else owner


# Pickled models name the next two functions, so they must keep their names and their module.


def form_named(name: str) -> Form:
    if name not in _FORMS:
        raise RuntimeError(f"this model has a {name!r} layer, which needs a later archfit-ops")
    return _FORMS[name]


def blank(cls: type[nn.Module]) -> nn.Module:
    """Returns an empty module for unpickling, which gets its form back along with its state."""
    return blank_with_callback(cls, _take_form_again)


def blank_with_callback(cls: type[nn.Module], finish: Callable[[Any], None]) -> nn.Module:
    """Returns an empty module for unpickling, and calls `finish(module)` once its state is set."""
    module = cls.__new__(cls)

    def restore(state: Any) -> None:
        del vars(module)["__setstate__"]
        cls.__setstate__(module, state)
        finish(module)

    vars(module)["__setstate__"] = restore
    return module


def _reduce(module: Any, protocol: int) -> tuple[Any, ...]:
    """Implements `__reduce_ex__`, leaving out the form's methods and derived attributes.

    Once unpickled, those methods would look like a user's own replacements.
    """
    cls: Any = type(module)
    own, form = vars(module), vars(module)[FORM]
    places = (_attribute_for(module, name) for name in form.methods)
    bound = (p for p in places if is_form_method(own.get(p)) and _owner_of(own[p]) is module)
    left_out = {*form.derived, *bound}
    reduced = cls.__reduce_ex__(module, max(protocol, 2))
    state = {k: v for k, v in reduced[2].items() if k not in left_out}
    if own[_REPLACED] is not cls.forward:  # the copy must run the new `forward` too
        state[_REPLACED] = None
    return blank, (cls,), state, *reduced[3:]


def replicate(module: Any) -> Any:
    """Returns DataParallel's replica of the module, with the form's methods bound to it."""
    replica = replicate_with_class_method(module)
    _bind(replica, vars(module)[FORM])
    return replica


def _take_form_again(module: nn.Module) -> None:
    """Binds the form's methods to a module that has just been unpickled or copied."""
    own, form = vars(module), vars(module)[FORM]
    # Some pickles hold this entry, and restore it as `object`'s method instead of the form's.
    own.pop("__reduce_ex__", None)
    borrowed = {k: v for k, v in own.items() if is_form_method(v) and _owner_of(v) is not module}
    _bind(module, form)
    own.update(borrowed)
    form.derive(module)


def _attribute_for(module: nn.Module, name: str) -> str:
    """Returns the attribute under which the module keeps its method `name`.

    accelerate's hooks, which a `device_map` adds, wrap `forward` and keep the original elsewhere.
    """
    return ORIGINAL_FORWARD if name == "forward" and has_accelerate_hook(module) else name


def _is_unreplaced(module: nn.Module, name: str) -> bool:
    """Whether the module's method `name` is its class's or a form's, and not a user's own."""
    found = vars(module).get(_attribute_for(module, name))
    if found is None or is_form_method(found):
        return True
    return hasattr(found, "__func__") and found.__func__ is getattr(type(module), name)


def _bind(module: nn.Module, form: Form) -> None:
    cls: type = type(module)
    owner = Handle(module) if DYNAMO_FOLLOWS_OBJECTS else module
    for name in form.methods:
        if _is_unreplaced(module, name):
            vars(module)[_attribute_for(module, name)] = MethodType(
                _function(cls, name, getattr(cls, name)), owner
            )
    vars(module).update({FORM: form, _FORM_NAME: form.name})
    vars(module).setdefault(_REPLACED, type(module).forward)


def form_of(module: object) -> Form | None:
    return None if module is None else module.__dict__.get(FORM)


def set_form(module: nn.Module, form: Form | None) -> None:
    """Replaces the module's form. With None, the module gets its class's methods back."""
    own = vars(module)
    if earlier := own.pop(FORM, None):
        for name in earlier.methods:
            if is_form_method(own.get(place := _attribute_for(module, name))):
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


def runs_form(module: Any) -> bool:
    """Whether the module's `forward` attribute runs its form's `forward`, with no wrapper."""
    own = module.__dict__
    return is_form_method(own.get("forward")) and own.get(_REPLACED) is type(module).forward


def is_hooked(module: Any) -> bool:
    """Whether the module has a forward hook, or a replaced `forward`."""
    if has_forward_hooks(module):
        return True
    return "forward" in module.__dict__ and not runs_form(module)


def can_bypass(module: Any) -> bool:
    """Whether calling the module runs only its `forward`, so that fusion may skip the call."""
    return type(module).__call__ is nn.Module.__call__ and not is_hooked(module)


def is_unpatched(cls: Any) -> bool:
    """Whether a library's class still has the `forward` that it came with."""
    home: str | None = getattr(getattr(cls, "forward", None), "__globals__", {}).get("__name__")
    return bool(home == cls.__module__)


def can_take_form(cls: type) -> bool:
    """Whether `forward` is a plain method, and the class is copied in the usual way."""
    special = {"__reduce__", "__reduce_ex__", "__deepcopy__", "__new__"}
    is_plain = inspect.isfunction(inspect.getattr_static(cls, "forward"))
    return is_plain and all(special.isdisjoint(vars(base)) for base in cls.__mro__[:-1])
