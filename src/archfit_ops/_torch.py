"""What this package needs from torch that torch does not publish, apart from Inductor's.

`nn.Module`'s `_parameters`, `_buffers` and `_modules` are read directly everywhere, since the
public ways to them cost too much host time.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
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
_MODULE_METHODS = {name: vars(nn.Module)[name] for name in ("__call__", "__getattr__")}
FEED_FORWARD_METHOD = "_ff_block"  # of torch's transformer layers
NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl
_set_tracing_state: Any = vars(torch._C)["_set_tracing_state"]  # torch's stubs leave it out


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
    """Before 2.7, only an export sets `_is_compiling_flag`. In a strict one, Dynamo is asked."""
    flags = vars(torch.compiler)
    dynamo = sys.modules.get("torch._dynamo.symbolic_convert")
    translator = getattr(dynamo.tls, "current_tx", None) if dynamo else None
    is_flagged = flags.get("_is_exporting_flag", flags["_is_compiling_flag"])
    return bool(is_flagged or (translator and translator.export))


# This is all that `assume_constant_result` does, without its slow import of Dynamo.
vars(_is_old_torch_exporting)["_dynamo_marked_constant"] = True


def has_global_hooks() -> bool:
    return bool(torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks)


@contextlib.contextmanager
def untraced() -> Iterator[None]:
    """Sets aside modes such as `with torch.device(...)`, and torch.export's patches of Module."""
    count = torch._C._len_torch_function_stack()
    modes = [torch._C._pop_torch_function_stack() for _ in range(count)]
    patched = {}
    if torch.compiler.is_compiling():
        patched = {name: vars(nn.Module)[name] for name in _MODULE_METHODS}
    try:
        for name in patched:
            setattr(nn.Module, name, _MODULE_METHODS[name])
        with torch._C._EnableTorchFunction():  # Dynamo turns it off while it checks its guards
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
    """Returns what torch.export's placeholders stand for, or meta tensors where that is unknown."""
    kinds = set(map(type, tensors))
    if FunctionalTensor in kinds:  # an old torch wraps its placeholders once more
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


def guarded_answers(answer: Callable[[str], bool]) -> Any:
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
    if guard := getattr(torch._C, "_set_storage_data_ptr_access_error_msg", None):
        guard(tensor.untyped_storage()._cdata, message)


def add_load_hook(module: nn.Module, hook: Callable[..., None], first: bool = False) -> None:
    """Makes `load_state_dict` call `hook(module, state_dict, prefix, ...)` once, beforehand."""
    hooks: Any = module._load_state_dict_pre_hooks
    if hook not in (getattr(each, "hook", each) for each in hooks.values()):
        hooks[_key_of(hook)] = torch_module._WrappedHook(hook, module)
        hooks.move_to_end(_key_of(hook), last=not first)


def add_hook_after_loading(module: nn.Module, hook: Callable[..., None]) -> None:
    """Makes `load_state_dict` call `hook(module, ...)` once, afterwards."""
    hooks: Any = module._load_state_dict_post_hooks
    if hook not in hooks.values():
        hooks[_key_of(hook)] = hook


def _key_of(hook: Callable[..., None]) -> str:
    """torch numbers hooks afresh in each process, so a new one can displace an unpickled one."""
    return f"{hook.__module__}.{hook.__name__}"
