"""The private interfaces of torch that this package uses, apart from Inductor's.

Layers call many of these functions on every step, and Dynamo traces them, so keep them simple.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator, Mapping
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.nn.modules import module as torch_module
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only

__all__ = ["FakeTensor", "TorchDispatchMode", "tree_flatten", "tree_leaves", "tree_map_only"]

# torch 2.4's compiler cannot follow a weak reference or a method that is bound to another object,
# and misjudges whether two functions are one. 2.11 is the earliest that was seen to get it right.
DYNAMO_FOLLOWS_OBJECTS = torch.__version__ >= "2.11"
# torch 2.7 does not flag a strict export. 2.11 is the earliest that was seen to flag every one.
_FLAGS_EVERY_EXPORT = torch.__version__ >= "2.11"
_WHY_NOT_COMPILED = (
    {"msg": "int8 layers compile inside torch.func's transforms only under torch.no_grad()"}
    if torch.__version__ >= "2.11"
    else {}
)
_MODULE_METHODS = {name: vars(nn.Module)[name] for name in ("__call__", "__getattr__")}
FEED_FORWARD_METHOD = "_ff_block"  # a method of torch's transformer layers
CONV_FORWARD_METHOD = "_conv_forward"
APPLY_METHOD = "_apply"  # `to`, `half`, `cuda` and the like all call it
REPLICATE_METHOD = "_replicate_for_data_parallel"
CALL_METHOD = "_call_impl"  # `Module.__call__` calls it, and it runs the hooks and `forward`
CHILDREN_ATTRIBUTE = "_modules"
LOAD_HOOKS_PREFIX = "_load_state_dict_"  # starts the names of a module's load-hook attributes
COMPILED_CHILD = "_orig_mod"  # the name under which `torch.compile`'s wrapper holds the model
TRACEABLE_ASSERT: Any = torch._assert
# These modules define the functions of `torch` and `torch.nn.functional`.
FUNCTION_MODULES = ("torch", "torch._C._nn", "torch._jit_internal", "torch.nn.functional")
NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl
_set_tracing_state: Any = vars(torch._C)["_set_tracing_state"]  # torch's stubs leave it out


# The next three return a module's own dicts, which hold None for an entry that is not set. They
# cost far less host time than `getattr` or `named_buffers`, and a write to them runs no hook.


def child_dict(module: nn.Module) -> dict[str, Any]:
    return module._modules


def parameter_dict(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def buffer_dict(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def unsaved_buffer_names(module: nn.Module) -> set[str]:
    return module._non_persistent_buffers_set


def set_unsaved_buffer_names(module: nn.Module, names: set[str]) -> None:
    vars(module)["_non_persistent_buffers_set"] = names


def forward_pre_hooks(module: nn.Module) -> Mapping[int, Any]:
    return module._forward_pre_hooks


def forward_hooks(module: nn.Module) -> Mapping[int, Any]:
    return module._forward_hooks


def has_forward_hooks(module: nn.Module) -> bool:
    """Whether the module has a hook that runs before or after its `forward`."""
    return bool(module._forward_hooks or module._forward_pre_hooks)


def has_backward_hooks(module: nn.Module) -> bool:
    return bool(module._backward_hooks or module._backward_pre_hooks)


def set_contents(
    module: nn.Module,
    children: Mapping[str, Any],
    parameters: Mapping[str, Any],
    buffers: Mapping[str, Any],
) -> None:
    """Gives a shallow copy of a module other contents, and undoes any `module.compile()` for it."""
    vars(module).update(
        _modules=children, _parameters=parameters, _buffers=buffers, _compiled_call_impl=None
    )


def class_apply(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Moves or casts the module's tensors with its class's `_apply`."""
    return type(module)._apply(module, *args, **kwargs)


def replicate_with_class_method(module: nn.Module) -> Any:
    """Returns the shallow copy that the module's class makes for DataParallel."""
    return type(module)._replicate_for_data_parallel(module)


def is_replica(module: nn.Module) -> bool:
    """Whether the module is one of DataParallel's copies, whose `parameters()` yields nothing."""
    return hasattr(module, "_is_replica")


def without_compile_wrapper(model: nn.Module) -> nn.Module:
    """Returns the model inside a `torch.compile` wrapper, or else `model` itself."""
    return getattr(model, COMPILED_CHILD, model)


def conv_forward(conv: nn.Conv2d, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    y: Tensor = conv._conv_forward(x, weight, bias)
    return y


def padding_of_each_side(conv: nn.Conv2d) -> list[int]:
    """Returns the left, right, top and bottom padding, even if the layer's is "same"."""
    return conv._reversed_padding_repeated_twice


def is_view(tensor: Tensor) -> bool:
    return tensor._is_view()


def write_count(tensor: Tensor) -> int:
    """Returns autograd's version counter, which each write in place increases."""
    return tensor._version


def tensor_without_storage(cls: Any, shape: Any, **options: Any) -> Any:
    """Returns an instance of a subclass of Tensor that has a shape and a dtype, but no values."""
    return cls._make_wrapper_subclass(cls, shape, **options)


def assert_on_device(condition: Tensor, message: str) -> None:
    """Asserts without waiting for the GPU, which reports a failure at a later call."""
    torch._assert_async(condition, message)


def schema_of(operator: Any) -> Any:
    return operator._schema


def without_python_wrapper(operator: Any) -> Any:
    """Returns the C++ function behind an operator's overload, which is quicker to call."""
    return operator._op


def is_erased(node: fx.Node) -> bool:
    return node._erased


def is_guard_on_a_childs_class(name: str) -> bool:
    """Whether the Dynamo guard of this name checks the class of a module inside the model."""
    return name.startswith(("type(", "dict(type(")) and "._modules[" in name


def is_eager_inference() -> bool:
    """Whether nothing is being compiled, traced, differentiated, mapped or autocast."""
    return not (
        torch.compiler.is_compiling()
        or torch.is_grad_enabled()
        or torch._C._is_any_autocast_enabled()
        or forward_ad._current_level >= 0
        or torch._C._is_tracing()
        or torch._C._are_functorch_transforms_active()
    )


def is_in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def is_in_jit_trace() -> bool:
    return not torch.compiler.is_compiling() and torch._C._is_tracing()


def is_exporting() -> bool:
    """Whether torch.export is tracing."""
    if not torch.compiler.is_compiling():
        return False
    if not _FLAGS_EVERY_EXPORT:
        return _is_old_torch_exporting()
    # Some releases that have this flag take the public function to be true whenever they compile.
    flag = getattr(torch.compiler, "_is_exporting_flag", None)
    return torch.compiler.is_exporting() if flag is None else flag


def _is_old_torch_exporting() -> bool:
    """Whether torch.export is tracing, on a torch that does not flag every export.

    Before 2.7, only an export sets `_is_compiling_flag`. A strict export may set no flag, so
    Dynamo's current translator is asked too.
    """
    flags = vars(torch.compiler)
    dynamo = sys.modules.get("torch._dynamo.symbolic_convert")
    translator = getattr(dynamo.tls, "current_tx", None) if dynamo else None
    is_flagged = flags.get("_is_exporting_flag", flags["_is_compiling_flag"])
    return bool(is_flagged or (translator and translator.export))


# This is all that `assume_constant_result` does, without its slow import of Dynamo.
vars(_is_old_torch_exporting)["_dynamo_marked_constant"] = True


def is_in_func_transform() -> bool:
    """Whether the caller runs inside a transform of `torch.func`, such as `vmap` or `grad`."""
    return torch._C._are_functorch_transforms_active()


vars(is_in_func_transform)["_dynamo_marked_constant"] = True


def is_differentiated(tensor: Tensor) -> bool:
    """Whether autograd or a transform tracks the tensor, even underneath `vmap`'s wrapper."""
    if torch.compiler.is_compiling():
        # Dynamo cannot tell, so the transform must run eagerly. torch 2.4 takes no message.
        torch._dynamo.graph_break(**_WHY_NOT_COMPILED)
    while not tensor.requires_grad and torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor.requires_grad


def has_global_hooks() -> bool:
    return bool(torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks)


@contextlib.contextmanager
def untraced() -> Iterator[None]:
    """Suspends modes such as `with torch.device(...)`, and torch.export's patches of Module."""
    count = torch._C._len_torch_function_stack()
    modes = [torch._C._pop_torch_function_stack() for _ in range(count)]
    patched = {}
    if torch.compiler.is_compiling():
        patched = {name: vars(nn.Module)[name] for name in _MODULE_METHODS}
    try:
        for name in patched:
            setattr(nn.Module, name, _MODULE_METHODS[name])
        # Dynamo disables `__torch_function__` while it checks its guards.
        with torch._C._EnableTorchFunction():
            yield
    finally:
        for name, method in patched.items():
            setattr(nn.Module, name, method)
        for mode in reversed(modes):
            torch._C._push_on_torch_function_stack(mode)


@contextlib.contextmanager
def on_real_tensors() -> Iterator[None]:
    """Lets operators compute, unrecorded, even while torch.export or torch.jit traces."""
    if (tracer := torch._C._get_tracing_state()) is not None:
        _set_tracing_state(None)
    try:
        with torch._C.DisableTorchFunction(), _disable_current_modes():
            yield
    finally:
        if tracer is not None:
            _set_tracing_state(tracer)


def real_tensors(tensors: list[Tensor]) -> list[Tensor]:
    """Returns the real tensors behind torch.export's fake ones, or meta ones where unknown."""
    kinds = set(map(type, tensors))
    if FunctionalTensor in kinds:  # an old torch wraps its fake tensors once more
        return real_tensors([_without_wrapper(tensor) for tensor in tensors])
    if FakeTensor not in kinds:
        return tensors
    originals = {
        id(converter.tensor_memo.get(number)): original
        for mode in {t.fake_mode for t in tensors if isinstance(t, FakeTensor)}
        for converter in [mode.fake_tensor_converter.meta_converter]
        for original, number in converter.describer.lookup_tensor.items()
    }
    unknown = torch.empty(0, device="meta")
    return real_tensors(
        [originals.get(id(t), unknown) if isinstance(t, FakeTensor) else t for t in tensors]
    )


def _without_wrapper(tensor: Tensor) -> Tensor:
    if isinstance(tensor, FunctionalTensor):
        return torch._from_functional_tensor(tensor.elem)
    return tensor


def guarded_flags(answer: Callable[[str], bool]) -> Any:
    """Returns an object whose attribute `name` is `answer(name)`, even in compiled code.

    Dynamo does not trace into a Python module's `__getattr__`. It takes the result as a constant,
    and reads it again before each call of the compiled code, as a guard.
    """

    def read(name: str) -> bool:
        if name.startswith("_"):
            raise AttributeError(name)
        return answer(name)

    answers = ModuleType("answers")
    vars(answers)["__getattr__"] = read
    return answers


def refuse_access_to_storage(tensor: Tensor, message: str) -> None:
    """Makes reading the storage's data pointer raise `message`, if this torch supports that."""
    if guard := getattr(torch._C, "_set_storage_data_ptr_access_error_msg", None):
        guard(tensor.untyped_storage()._cdata, message)


def add_load_hook(module: nn.Module, hook: Callable[..., None], first: bool = False) -> None:
    """Makes `load_state_dict` call `hook(module, state_dict, prefix, ...)` before it loads.

    A hook that the module already has is not added again.
    """
    hooks: Any = module._load_state_dict_pre_hooks
    if hook not in (getattr(each, "hook", each) for each in hooks.values()):
        hooks[_key_of(hook)] = torch_module._WrappedHook(hook, module)
        hooks.move_to_end(_key_of(hook), last=not first)


def add_hook_after_loading(module: nn.Module, hook: Callable[..., None]) -> None:
    """Makes `load_state_dict` call `hook(module, ...)` after it loads, unless it already does."""
    hooks: Any = module._load_state_dict_post_hooks
    if hook not in hooks.values():
        hooks[_key_of(hook)] = hook


def _key_of(hook: Callable[..., None]) -> str:
    """Returns a key for the hook that is the same in every process.

    torch's own keys are numbers that restart in each process, so a new hook could displace an
    unpickled one.
    """
    return f"{hook.__module__}.{hook.__name__}"
