"""Fuses a GroupNorm and its activation into the quantizer of the convolution that follows.

Each release of torch decomposes a GroupNorm into different operators. So this module matches no
pattern: it collects the nodes that torch marks as coming from a GroupNorm, and looks at their
inputs.
"""

from typing import Any

import torch
from torch.fx import Node

from archfit_ops._reference import GROUP_NORM_ACTIVATIONS
from archfit_ops.fusion.inductor.editing import (
    call,
    call_for_items,
    is_call,
    is_like,
    replace_results,
)
from archfit_ops.fusion.inductor.graph_patterns import (
    PLAIN_ACTIVATIONS,
    Bindings,
    matches,
    without_casts,
)
from archfit_ops.operators.fakes import HALF_DTYPES
from archfit_ops.operators.image_fakes import can_fuse_group_norm
from archfit_ops.operators.registration import ops

aten = torch.ops.aten
_ARITHMETIC = (aten.add.Tensor, aten.mul.Tensor, aten.addcmul.default)
_ACTIVATIONS = [pair for pair in PLAIN_ACTIVATIONS if pair[0] in GROUP_NORM_ACTIVATIONS]
_ACTIVATIONS.append(("identity", "x"))


def _without_copies(node: Any) -> Any:
    while is_call(node := without_casts(node), aten.clone.default):
        node = node.args[0]
    return node


def _image_in(samples: Node) -> Node | None:
    """Returns the image of which each row of `samples` is one channels-last sample."""
    is_flat = samples.target in (aten.reshape.default, aten.view.default)
    pixels: Any = _without_copies(samples.args[0]) if is_flat else None
    if is_call(pixels, aten.permute.default) and pixels.args[1] == [0, 2, 3, 1]:
        image: Node = pixels.args[0]
        shape = image.meta["val"].shape
        is_unshared = len(image.users) == len(pixels.users) == 1
        if is_unshared and is_like(samples, image, (shape[0], shape[1] * shape[2] * shape[3])):
            return image
    return None


def _steps_of_group_norm(result: Node) -> set[Node]:
    """Returns the nodes that a GroupNorm was decomposed into, given its result."""
    steps, pending = set(), [result]
    while pending:
        node = pending.pop()
        # The metadata holds a copy of the operator, so it has to be compared by name.
        origin = str(node.meta.get("original_aten"))
        if node not in steps and origin == "aten.native_group_norm.default":
            steps.add(node)
            pending += node.all_input_nodes
    return steps


def _role(vector: Node, steps: set[Node]) -> str | None:
    """Returns "weight" if the GroupNorm multiplies by the vector, or "bias" if it adds it.

    The first arithmetic on the vector decides. One that is used more than once gives None.
    """
    users = [user for user in vector.users if user in steps]
    if len(users) != 1 or users[0].args.count(vector) != 1:
        return None
    step = users[0]
    if step.target not in _ARITHMETIC:
        return _role(step, steps)
    is_added = step.target is aten.add.Tensor or (
        step.target is aten.addcmul.default and step.args[0] is vector
    )
    return "bias" if is_added else "weight"


def _group_norm(result: Node, like: Node) -> Bindings | None:
    """Returns the arguments of the GroupNorm that gives `result`, or None if it cannot be fused."""
    steps = _steps_of_group_norm(result)
    moments = [step for step in steps if step.target is aten.var_mean.correction]
    roots = [step for step in steps if step.target is aten.rsqrt.default]
    if len(moments) != 1 or len(roots) != 1:
        return None
    found = next(matches((aten.rsqrt, (aten.add, "variance", "eps")), roots[0], {}), {})
    found["groups"] = moments[0].all_input_nodes[0].meta["val"].shape[1]
    for source in {source for step in steps for source in step.all_input_nodes} - steps:
        if isinstance(value := source.meta["val"], torch.Tensor):
            role = _role(source, steps) if value.dim() == 1 else "x"
            own = _without_copies(source)
            shape = like.meta["val"].shape[slice(None) if role == "x" else slice(1, 2)]
            if not role or found.setdefault(role, own) is not own or not is_like(own, like, shape):
                return None
    is_whole = (
        "x" in found and isinstance(found.get("eps"), float) and isinstance(found["groups"], int)
    )
    return found if is_whole and can_fuse_group_norm(like.meta["val"], found["groups"]) else None


def _split_shift(x: Node) -> tuple[Node, Node | None]:
    """Splits `image + shift` into its operands, or returns (x, None) if x is no such sum.

    A shift has one value for each sample and channel, as a time embedding does.
    """
    is_sum = is_call(x, aten.add.Tensor) and not x.kwargs
    orders: Any = (x.args, x.args[::-1]) if is_sum else ()
    for image, shift in orders:
        if is_like(image, x) and is_like(shift, x, (*x.meta["val"].shape[:2], 1, 1)):
            return image, call(x.graph, aten.squeeze.dims, shift, [2, 3])
    return x, None


def fuse_group_norm(quantize: Node, samples: Node) -> bool:
    """Fuses the GroupNorm that makes the quantizer's input, and returns whether there was one."""
    if (image := _image_in(samples)) is None or image.meta["val"].dtype not in HALF_DTYPES:
        return False
    for activation, pattern in _ACTIVATIONS:
        for inner in matches(pattern, _without_copies(image), {}):
            if found := _group_norm(inner["x"], image):
                _fuse(quantize, found, activation)
                return True
    return False


def _fuse(quantize: Node, found: Bindings, activation: str) -> None:
    graph = quantize.graph
    with graph.inserting_before(quantize):
        x, shift = _split_shift(found["x"])
        if not x.meta["val"].is_contiguous(memory_format=torch.channels_last):
            # Inductor can make this copy in the kernel that computes x.
            x = call(graph, aten.clone.default, x, memory_format=torch.channels_last)
        terms = found.get("weight"), found.get("bias"), found["groups"], found["eps"], activation
        q, scale = call_for_items(graph, ops.group_norm_quantize.default, x, shift, *terms)
        pixels = call(graph, aten.permute.default, q, [0, 2, 3, 1])
        rows = call(graph, aten.reshape.default, pixels, quantize.all_input_nodes[0].args[1])
    replace_results(quantize, [rows, scale])
