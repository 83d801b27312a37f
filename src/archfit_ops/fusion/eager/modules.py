"""Finds a fusion rule for each module, and runs that rule in place of the module's `forward`."""

import functools
from collections.abc import Container
from typing import Any

import torch
from torch import nn

from archfit_ops._compat.torch import child_dict
from archfit_ops.fusion.eager import source
from archfit_ops.fusion.eager.blocks import RULE, BlockRule, block_rule, rule_of
from archfit_ops.fusion.eager.chains import chain_rule
from archfit_ops.fusion.eager.children import EXCLUDED, NO_OPS_IN_INFERENCE
from archfit_ops.fusion.eager.feed_forward import feed_forward_rule
from archfit_ops.fusion.eager.norms import TORCH_NORMS, layer_norm_rule, norm_rule
from archfit_ops.fusion.eager.patch_embedding import patch_rule
from archfit_ops.fusion.eager.sequences import sequence_rule
from archfit_ops.fusion.eager.training import training_rule
from archfit_ops.layers.forms import Form, can_take_form, form_of, runs_own_forward, set_form
from archfit_ops.layers.frozen import is_frozen
from archfit_ops.layers.norms import INT8_BATCH_NORM
from archfit_ops.models.op_lists import BUILT
from archfit_ops.models.report import reason_of
from archfit_ops.models.selection import RAW_INPUT

_HELPERS = "_archfit_helpers"
# A class's methods are part of each cache key, since they may be patched.
_formula = functools.cache(lambda cls, methods, no_ops: source.formula(cls, no_ops))
_norm_rule = functools.cache(lambda cls, methods: norm_rule(cls))
_layer_norm_rule = functools.cache(lambda cls, methods: layer_norm_rule(cls))
_call_sequences = functools.cache(lambda cls, methods: source.call_sequences(cls))
_pipelines = functools.cache(lambda cls, methods: source.pipelines(cls))


def _forward(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Runs the module's rule, unless it is being compiled or a helper method has been replaced."""
    cls = type(module)
    if torch.compiler.is_compiling():  # a compiler gets the plain operators, and fuses them itself
        return cls.forward(module, *args, **kwargs)
    own = module.__dict__
    for name, helper in own[_HELPERS]:
        if name in own or getattr(cls, name) is not helper:
            return cls.forward(module, *args, **kwargs)
    return own[RULE](module, cls.forward, *args, **kwargs)


def _methods(cls: Any) -> tuple[object, ...]:
    return cls.forward, *source.helpers(cls)


def _training_rule_for(module: nn.Module, cls: Any) -> Any:
    has_norm = any(form_of(child) is INT8_BATCH_NORM for child in child_dict(module).values())
    return training_rule(module, cls, _pipelines(cls, _methods(cls))) if has_norm else None


def _rule_for(module: nn.Module, cls: Any) -> Any:
    if reason_of(module) == RAW_INPUT:
        return patch_rule(module)
    if (
        rule := _training_rule_for(module, cls)
        or sequence_rule(module)
        or feed_forward_rule(module)
    ):
        return rule
    if isinstance(module, nn.LayerNorm) and (rule := _layer_norm_rule(cls, _methods(cls))):
        return rule
    modules = child_dict(module).items()
    no_ops = frozenset(name for name, child in modules if type(child) in NO_OPS_IN_INFERENCE)
    return (
        _norm_rule(cls, _methods(cls))
        or chain_rule(module, _formula(cls, _methods(cls), no_ops), no_ops)
        or (block_rule(module, _call_sequences(cls, _methods(cls))) if modules else None)
    )


def _may_fuse(module: nn.Module) -> bool:
    is_fusable = form_of(module) in (None, FUSED) and runs_own_forward(module)
    return is_fusable and can_take_form(type(module))


def fuse_module(module: nn.Module) -> None:
    """Fuses one module if a rule fits it. Its children must have been fused already."""
    _unfuse_module(module)
    try:
        rule = _may_fuse(module) and _rule_for(module, type(module))
    except RecursionError:  # generated code may nest too deeply to be read
        return
    if rule:
        set_form(module, FUSED)
        vars(module).update({RULE: rule, _HELPERS: source.helpers(type(module))})


# A copy or a pickle holds no rule. Loading finds it again, from the source that is installed then.
FUSED = Form("fused", {"forward": _forward}, [RULE, _HELPERS], fuse_module)


def _unfuse_module(module: nn.Module) -> None:
    if form_of(module) is FUSED:
        set_form(module, None)


def _gains_nothing_alone(module: nn.Module) -> bool:
    """Returns whether the module's rule helps only if a norm in its parent quantizes for it."""
    rule = rule_of(module)
    return isinstance(rule, BlockRule) and not (
        rule.shares or rule.quantizing_norms or rule.rewritten
    )


def _needless_norms(model: nn.Module) -> set[nn.Module]:
    """Returns the LayerNorms and RMSNorms of torch's that are to stay unfused.

    Those are the ones with no weight, which the kernel needs, and those whose parent holds no
    frozen layer. Such a parent thus stays unchanged, and torch.jit.script still accepts it.
    """
    with_int8 = (parent for parent in model.modules() if any(map(is_frozen, parent.modules())))
    near_int8 = {child for parent in with_int8 for child in parent.children()}
    norms = (module for module in model.modules() if type(module) in TORCH_NORMS)
    return {norm for norm in norms if norm not in near_int8 or norm.weight is None}


def fuse(model: nn.Module, skipped: Container[nn.Module] = ()) -> None:
    """Fuses every module of the model that a rule fits, and unfuses those in `skipped`."""
    if "nn.Linear" not in BUILT:  # the fused norms are built with the Linear's kernels
        return
    modules = []
    for module in model.modules():
        if module in skipped:
            unfuse(module, "skipped")
        else:
            vars(module).pop(EXCLUDED, None)
            modules.append(module)
    needless = _needless_norms(model)
    for module in reversed(modules):  # a parent's rule depends on its children's
        (_unfuse_module if module in needless else fuse_module)(module)
    readers = {
        module.get_submodule(pair.reader)
        for module in modules
        for pair in getattr(rule_of(module), "quantizing_norms", ())
    }
    for module in modules:
        if module not in readers and _gains_nothing_alone(module):
            _unfuse_module(module)


def fuse_custom_norms(model: nn.Module, skipped: Container[nn.Module]) -> None:
    """Fuses the RMS norms that a model defines for itself, which gain in training too."""
    for module in model.modules():
        is_from_torch = type(module) is nn.RMSNorm or isinstance(module, nn.LayerNorm)
        if module in skipped:
            unfuse(module, "skipped")
        elif not (child_dict(module) or is_from_torch):
            fuse(module)


def fuse_batch_norms(model: nn.Module) -> None:
    for module in model.modules():
        if _may_fuse(module) and _training_rule_for(module, type(module)):
            fuse_module(module)


def unfuse(model: nn.Module, reason: str) -> None:
    """Unfuses a module and its children, and keeps `reason` on each for the report."""
    for module in model.modules():
        _unfuse_module(module)
        vars(module)[EXCLUDED] = reason
