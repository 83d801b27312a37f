"""Recognises the nodes that have an int8 form, whether written as modules or as functions."""

import operator
from typing import Any

import torch
from torch import fx, nn
from torch.nn import functional

from archfit_ops.fusion.static.symbolic_run import is_torch_layer
from archfit_ops.fusion.static.symbols import add_assign
from archfit_ops.layers.forms import can_bypass, is_unpatched
from archfit_ops.operators.checks import FLOAT_DTYPES

_ACTIVATIONS: dict[object, str] = {
    **dict.fromkeys((nn.ReLU, "relu", "relu_"), "relu"),
    **dict.fromkeys((functional.relu, torch.relu, torch.relu_), "relu"),
    **dict.fromkeys((nn.ReLU6, functional.relu6), "relu6"),
}
_ADDITIONS = (operator.add, torch.add, "add", "add_", add_assign)
_NEVER_MAKE_NAN = {"add", "add_assign", "mul", "mean", "cat", "concat", "interpolate", "pad"}
_NEVER_MAKE_NAN |= {"relu", "relu6", "silu", "gelu", "sigmoid", "hardswish", "max_pool2d"}
_NEVER_MAKE_NAN |= {"avg_pool2d", "adaptive_avg_pool2d", "reshape", "permute", "contiguous"}
_MAKE_NEW_VALUES = {nn.Conv2d, nn.BatchNorm2d, "size", "dim"}
_MAKE_NEW_VALUES |= {operator.add, operator.sub, operator.mul, operator.truediv}
_NORM_TENSORS = ("running_mean", "running_var", "weight", "bias")
_POOL_SETTINGS = ("kernel_size", "stride", "padding", "dilation", "ceil_mode", "return_indices")


def _layer(node: fx.Node, root: nn.Module) -> Any:
    """Returns the module that the node calls, or None."""
    return root.get_submodule(str(node.target)) if node.op == "call_module" else None


def _operation(node: fx.Node, root: nn.Module) -> object:
    """Returns the module class, function or method name that the node calls.

    Returns None if its first argument is not a node, or if the module is hooked or patched.
    """
    if not (node.op.startswith("call") and node.args and isinstance(node.args[0], fx.Node)):
        return None
    if (layer := _layer(node, root)) is None:
        return node.target
    return type(layer) if can_bypass(layer) and is_unpatched(_definer(layer)) else None


def _definer(layer: nn.Module) -> type:
    """Returns the class that defines the layer's `forward`."""
    return next(cls for cls in type(layer).__mro__ if "forward" in vars(cls))


def source(node: fx.Node) -> fx.Node:
    """Returns the node's first argument."""
    assert isinstance(node.args[0], fx.Node)
    return node.args[0]


def is_convolution(node: fx.Node, root: nn.Module) -> bool:
    return _operation(node, root) is nn.Conv2d


def activation(node: fx.Node, root: nn.Module) -> str | None:
    """Returns "relu" or "relu6" if the node is that activation, or else None."""
    return _ACTIVATIONS.get(_operation(node, root))


def _is_detectors_norm(cls: Any) -> bool:
    """Returns whether this is the unpatched FrozenBatchNorm2d that torchvision's detectors use."""
    name = f"{cls.__module__}.{cls.__name__}" if isinstance(cls, type) else None
    return name == "torchvision.ops.misc.FrozenBatchNorm2d" and is_unpatched(cls)


def norm(node: fx.Node, root: nn.Module) -> str | None:
    """Returns the path of the BatchNorm whose running statistics the node applies, or None."""
    operation = _operation(node, root)
    if operation is nn.BatchNorm2d or _is_detectors_norm(operation):
        path = str(node.target)
    elif operation is functional.batch_norm:  # as in a subclass that adds an activation
        given = dict(zip(_NORM_TENSORS, node.args[1:], strict=False)) | node.kwargs
        path = str(getattr(given["running_mean"], "target", "")).rpartition(".")[0]
        is_own = getattr(given["running_mean"], "op", None) == "get_attr" and all(
            getattr(given[name], "target", None) == f"{path}.{name}" for name in _NORM_TENSORS
        )
        owner = root.get_submodule(path) if is_own else None
        if not isinstance(owner, nn.BatchNorm2d) or given["training"] or given["eps"] != owner.eps:
            return None
    else:
        return None
    tensors = [getattr(root.get_submodule(path), name) for name in _NORM_TENSORS]
    dtypes = [None if tensor is None else tensor.dtype for tensor in tensors]
    first = dtypes[0]
    is_regular = first in FLOAT_DTYPES and dtypes in ([first] * 4, [first, first, None, None])
    return path if is_regular else None


def other_addend(node: fx.Node, own: fx.Node, root: nn.Module) -> fx.Node | None:
    """Returns what the node adds to `own`, or None if it is not an addition that can be fused."""
    if _operation(node, root) not in _ADDITIONS or len(node.args) != 2 or node.kwargs:
        return None
    other = node.args[node.args[0] is own]
    overwrites_other = node.target in ("add_", add_assign) and other is node.args[0]
    return (
        other if isinstance(other, fx.Node) and other is not own and not overwrites_other else None
    )


def max_pool(node: fx.Node, root: nn.Module) -> tuple[Any, ...] | None:
    """Returns the arguments for the `max_pool` operator if the node is a max pooling, or None."""
    operation = _operation(node, root)
    given: dict[str, Any]
    if operation is nn.MaxPool2d:
        given = {name: getattr(_layer(node, root), name) for name in _POOL_SETTINGS}
    elif operation is functional.max_pool2d and len(node.all_input_nodes) == 1:
        given = dict(zip(_POOL_SETTINGS, node.args[1:], strict=False)) | node.kwargs
    else:
        return None
    if given.get("return_indices"):
        return None
    given["stride"] = given["stride"] or given["kernel_size"]
    return *(_pair(given[name]) for name in _POOL_SETTINGS[:4]), bool(given["ceil_mode"])


def _pair(value: Any) -> tuple[int, int]:
    values = [value] if isinstance(value, int) else value
    return values[0], values[-1]


def is_concatenation(node: fx.Node) -> bool:
    """Returns whether the node concatenates a literal list of nodes along a constant dimension."""
    if node.target not in (torch.cat, torch.concat) or not node.args:
        return False
    parts = node.args[0]
    return isinstance(parts, list | tuple) and set(parts) == set(node.all_input_nodes)


def makes_new_value(node: fx.Node, root: nn.Module) -> bool:
    """Returns whether the node is known neither to write to an input nor to return its view."""
    if node.target is getattr:
        return node.args[1] in ("shape", "ndim", "dtype", "device")
    return _operation(node, root) in _MAKE_NEW_VALUES


def only_passes_nan_on(node: fx.Node, root: nn.Module) -> bool:
    """Returns whether the node's result can hold NaN only if one of its inputs is not finite."""
    if (layer := _layer(node, root)) is not None:
        return is_torch_layer(layer) and can_bypass(layer)
    return getattr(node.target, "__name__", node.target) in _NEVER_MAKE_NAN
