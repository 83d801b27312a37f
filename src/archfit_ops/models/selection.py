"""Decides which layers of a model stay in float, and why."""

import contextlib
import fnmatch
import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.nn.utils import parametrize

from archfit_ops._compat.torch import parameter_dict
from archfit_ops.layers.experts import KNOWN_FEATURES
from archfit_ops.layers.forms import runs_own_forward
from archfit_ops.layers.frozen import is_frozen
from archfit_ops.layers.frozen_format import weight_names
from archfit_ops.models.kinds import EXPERTS, Kind, inherits_from, kind_of, library_class
from archfit_ops.models.raw_inputs import column_spread, raw_input_layers, spread_limits
from archfit_ops.models.subclasses import computes_the_same
from archfit_ops.operators.checks import FLOAT_DTYPES, MAX_DEPTH

Pattern = str | nn.Module | type[nn.Module]
Patterns = Pattern | Iterable[Pattern]

SKIPPED = "skipped"
HEAD = "an output head"
ADAPTER = "an adapter"
ADAPTED = "an adapter adds to its float weights"
ROUTER = "a router of experts"
NOT_IN_OPS = "not in ops"
RAW_INPUT = "it may read raw input"
UNEVEN = "its columns show features of very different sizes"
FRAGILE = "calibration found it fragile"
NARROW = "too narrow to gain without calibration"
PRECAUTIONS = (RAW_INPUT, UNEVEN)  # reasons that a measurement or a checkpoint can overrule
_PARAMETER_ADAPTER = "peft.tuners.lora.layer.ParamWrapper"
_HEAD_WORDS = {"head", "heads", "classifier", "score", "logits", "outputs", "predictor"}


@dataclass
class Layer:
    """A module that has an int8 form, with the decision on whether it gets that form."""

    name: str
    module: Any
    kind: Kind
    reason: str | None  # why it stays in float, or None if it becomes int8
    most_spread: float | None = None  # the limit on its `column_spread`, if it is judged by that


def select(model: nn.Module, skip: Patterns, include: Patterns) -> list[Layer]:
    """Returns a `Layer` for each unfrozen module of a known kind. The model is not changed."""
    skipped, included = matching(model, skip, "skip"), matching(model, include, "include")
    by_default = dict.fromkeys(heads_in(model), HEAD) | dict.fromkeys(adapters_in(model), ADAPTER)
    by_default = dict.fromkeys(routers_in(model), ROUTER) | by_default
    bypassed = {m.out_proj for m in model.modules() if isinstance(m, nn.MultiheadAttention)}
    adapted = {m.get_base_layer() for m in model.modules() if inherits_from(m, _PARAMETER_ADAPTER)}  # type: ignore[operator]
    raw, limits = raw_input_layers(model) - included, spread_limits(model)
    selected = []
    for name, module in model.named_modules():
        kind = kind_of(module)
        if kind is None or is_frozen(module):
            continue
        reason: str | None
        if module in skipped:
            reason = SKIPPED
        elif module in bypassed:
            reason = "MultiheadAttention reads its weight directly"
        elif module in adapted:
            reason = ADAPTED
        elif kind.frozen and module in by_default and module not in included:
            reason = by_default[module]
        else:
            reason = _obstacle(module, kind)
        layer = Layer(
            name, module, kind, reason, None if module in included else limits.get(module)
        )
        if reason is None and module in raw:
            layer.reason = RAW_INPUT
        elif reason is None and has_uneven_columns(layer):
            layer.reason = UNEVEN
        selected.append(layer)
    return selected


def has_uneven_columns(layer: Layer) -> bool:
    limit = layer.most_spread
    return limit is not None and column_spread(layer.module, layer.module.weight) > limit


def pattern_list(patterns: Patterns) -> list[Pattern]:
    """Returns the patterns as a list, which unlike an iterator can be read more than once."""
    return [patterns] if isinstance(patterns, str | nn.Module | type) else list(patterns)


def skipped_modules(model: nn.Module, skip: Patterns) -> set[nn.Module]:
    return matching(model, skip, "skip")


def check_is_model(model: object, function: str) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{function} takes a torch.nn.Module, not {type(model).__name__}")


def matching(model: nn.Module, patterns: Patterns, argument: str) -> set[nn.Module]:
    """Returns the modules that match, and all their children. `argument` is named in errors."""
    named = list(model.named_modules(remove_duplicate=False))
    matched: set[nn.Module] = set()
    for entry in pattern_list(patterns):
        if isinstance(entry, type):
            found = [module for _, module in named if isinstance(module, entry)]
        elif isinstance(entry, str):
            found = [m for name, m in named if name == entry or fnmatch.fnmatchcase(name, entry)]
        else:
            found = [module for _, module in named if module is entry]
        if not found and not isinstance(entry, type):
            raise ValueError(
                f"{argument} has {entry!r}, which matches nothing in model.named_modules()"
            )
        matched.update(child for module in found for child in module.modules())
    return matched


def _words(name: str) -> set[str]:
    return set(re.split(r"[._]", name.lower()))


def heads_in(model: nn.Module) -> Iterator[nn.Module]:
    """Yields the model's output heads.

    A head's error goes straight into the logits, and its gradient has extreme outliers.
    """
    for name, module in model.named_modules():
        for getter in ("get_output_embeddings", "get_classifier"):  # transformers' and timm's
            if hasattr(type(module), getter):
                with contextlib.suppress(NotImplementedError):
                    found = getattr(module, getter)()
                    for head in found if isinstance(found, tuple) else [found]:
                        yield from head.modules() if isinstance(head, nn.Module) else ()
        if name.rpartition(".")[2] == "lm_head":
            yield from module.modules()
        # A transformers task head may be several new layers, which are all trained with an adapter.
        if inherits_from(module, "transformers.modeling_utils.PreTrainedModel"):
            for child_name, child in module.named_children():
                if child_name.endswith(("classifier", "score", "classification_head")):
                    yield from child.modules()

    embeddings = [m for m in model.modules() if isinstance(m, nn.Embedding)]
    adapters = set(adapters_in(model))
    linears = {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear) and module not in adapters
    }
    tables = {id(weight) for m in embeddings for weight in m.parameters()}
    yield from (m for m in linears.values() if tables & set(map(id, m.parameters())))
    if linears:
        name, last = linears.popitem()
        # A vocabulary as large as the model's width could be a coincidence.
        vocabularies = {m.num_embeddings for m in embeddings if m.num_embeddings != m.embedding_dim}
        if _words(name) & _HEAD_WORDS or last.out_features in vocabularies:
            yield last


def adapters_in(model: nn.Module) -> Iterator[nn.Module]:
    """Yields the modules of LoRA and other peft adapters.

    They are too narrow to gain from int8, and they are what is being trained.
    """
    for name, module in model.named_modules():
        if "lora" in _words(name.rpartition(".")[2]) and not _wraps_base_layer(module):
            yield from module.modules()
        for attribute in getattr(type(module), "adapter_layer_names", ()):  # peft's wrappers
            if isinstance(adapter := getattr(module, attribute, None), nn.Module):
                yield from adapter.modules()


def routers_in(model: nn.Module) -> Iterator[nn.Module]:
    """Yields the routers of mixtures of experts.

    A small error in a router's scores sends a token to another expert altogether.
    """
    for parent in model.modules():
        children = dict(parent.named_children())
        pools = [child for name, child in children.items() if _is_pool_of_experts(name, child)]
        sizes = {len(pool) for pool in pools if isinstance(pool, nn.ModuleList | nn.ModuleDict)}
        for name, child in children.items():
            words = _words(name)
            is_gate = pools and words & {"gate", "gating"} and "proj" not in words
            width = getattr(child, "out_features", None)  # in a backbone, it is a list of names
            scores_experts = isinstance(width, int) and width in sizes
            if child not in pools and ("router" in words or is_gate or scores_experts):
                yield from child.modules()


def _is_pool_of_experts(name: str, module: nn.Module) -> bool:
    return kind_of(module) is EXPERTS or (
        "experts" in _words(name) and "shared" not in _words(name)
    )


def _wraps_base_layer(module: nn.Module) -> bool:
    return any("base" in _words(name) for name, _ in module.named_children())


def _obstacle(module: Any, kind: Kind) -> str | None:
    """Returns why the module cannot run in int8 even if `include` names it, or None."""
    if parametrize.is_parametrized(module):
        return "it is parametrized"
    if any(map(nn.parameter.is_lazy, module.parameters())):
        return "it has no shape yet"
    if not computes_the_same(type(module), library_class(module) or object):
        return f"{type(module).__name__} is a subclass, which may compute something else"
    if not runs_own_forward(module):
        return "its forward method has been replaced"
    if (stored := parameter_dict(module).get("weight")) is not None and module.weight is not stored:
        return "its class computes its weight"
    if getattr(module, "groups", 1) != 1:
        return "a grouped convolution"
    for parameter in module.parameters():
        if parameter.dtype not in FLOAT_DTYPES:
            return f"its parameters are {parameter.dtype}"
    if kind is EXPERTS:
        return _obstacle_in_experts(module)
    if kind.frozen:
        depth = module.nx if kind.name == "Conv1D" else math.prod(module.weight.shape[1:])
        if depth > MAX_DEPTH:
            return f"a sum of over {MAX_DEPTH} products could overflow int32"
    return None


def _obstacle_in_experts(module: Any) -> str | None:
    for name, value in vars(module).items():
        if name.startswith("has_") and value is True and name not in KNOWN_FEATURES:
            return f"these experts have {name}, which this release does not know"
    weights = [getattr(module, name, None) for name in weight_names(module)]
    if not all(
        isinstance(w, Tensor) and w.dim() == 3 and max(w.shape) <= MAX_DEPTH for w in weights
    ):
        return "its weights are not laid out as fused experts' are"
    return None
