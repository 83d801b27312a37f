"""Finds the layers that probably read the model's raw input, without running any data.

Raw features and pixels are not normalized. One column can be thousands of times another, or the
information can lie in small differences, which int8's 255 steps lose. A layer stays in float unless
the source of `forward` shows that it is safe, and also if its position and width suggest raw input.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from archfit_ops.models.data_flow import is_library_block, reached_by_input
from archfit_ops.models.kinds import CONV1D, EXPERTS, kind_of

_MOST_COLOURS = 4
_NARROW = 128  # int8 gains nothing on a layer with fewer inputs
MOST_SPREAD = 3.0
_MOST_INNER_SPREAD = 30.0  # hidden values are often somewhat uneven


def _widths(layer: Any) -> tuple[int, int]:
    """Returns the number of inputs and of outputs."""
    if isinstance(layer, nn.Conv2d):
        return layer.in_channels, layer.out_channels
    return (
        (layer.nx, layer.nf)
        if kind_of(layer) is CONV1D
        else (layer.in_features, layer.out_features)
    )


def _matmul_layers(model: nn.Module) -> list[nn.Module]:
    """Returns the model's Linears, Conv1Ds and convolutions.

    Fused experts are left out, since only a transformer's blocks have them.
    """
    return [
        m for m in model.modules() if (kind := kind_of(m)) and kind.frozen and kind is not EXPERTS
    ]


def _widths_made_in(model: nn.Module) -> set[int]:
    """Returns the widths that the model's own layers and parameters produce."""
    made = {_widths(layer)[1] for layer in _matmul_layers(model)}
    for module in model.modules():
        if not ((kind := kind_of(module)) and kind.frozen):
            own = (p for p in module.parameters(recurse=False) if not nn.parameter.is_lazy(p))
            is_table = isinstance(module, nn.Embedding | nn.EmbeddingBag)
            made.update(p.shape[-1 if is_table else 0] for p in own if p.dim())
    return made


def _first_layers(model: nn.Module) -> set[nn.Module]:
    """Returns the first Linear or convolution of the model, and of each `nn.Sequential` in it."""
    starts = [model, *(module for module in model.modules() if isinstance(module, nn.Sequential))]
    return {products[0] for products in map(_matmul_layers, starts) if products}


def _gated_layers(model: nn.Module) -> set[nn.Module]:
    """Returns the layers that read half of an earlier layer's result, as after a packed gate."""
    gated, earlier = set(), set()
    for layer in _matmul_layers(model):
        inputs, outputs = _widths(layer)
        if (outputs, 2 * inputs) in earlier:
            gated.add(layer)
        earlier.add((inputs, outputs))
    return gated - _first_layers(model)


def _token_widths(model: nn.Module) -> set[int]:
    """Returns the widths of the embeddings that the model also has a norm for.

    Such a norm suggests a transformer. An embedding without one may sit beside raw features.
    """
    normalized = set[int]()
    for module in model.modules():
        if isinstance(shape := getattr(module, "normalized_shape", None), tuple):
            normalized.update(shape)
        if not hasattr(module, "running_mean"):
            weight = dict(module.named_parameters(recurse=False)).get("weight")
            if weight is not None and not nn.parameter.is_lazy(weight) and weight.dim() == 1:
                normalized.add(len(weight))
    return normalized & {m.embedding_dim for m in model.modules() if isinstance(m, nn.Embedding)}


def _readers_of_the_input(model: nn.Module, products: list[nn.Module]) -> list[nn.Module]:
    """Returns the first layer, and those right after it that take its input and not its result.

    Neither widths nor weights can show that they are safe: a model that was trained on raw features
    may look just like a part of a larger one. Only a library's attention is known to read tokens.
    """
    first = products[0]
    parents = (module for module in model.modules() if first in module.children())
    if any(is_library_block(m) and type(m).__name__.endswith("Attention") for m in parents):
        return []
    inputs, outputs = _widths(first)
    alike = itertools.takewhile(lambda layer: _widths(layer)[0] == inputs, products)
    return [first] if inputs == outputs else list(alike)


def entry_layers(model: nn.Module) -> set[nn.Module]:
    """Returns the layers where a model, or one of its sub-models, may start."""
    entries = _first_layers(model) | set(model.children()).intersection(_matmul_layers(model))
    tokens = _token_widths(model)
    return {layer for layer in entries if _widths(layer)[0] not in tokens}


def spread_limits(model: nn.Module) -> dict[nn.Module, float]:
    """Returns the largest acceptable `column_spread` of each layer that is judged by it.

    Raw features can reach a user's own layer in ways that the source hides, such as from a table.
    """
    in_blocks = {layer for m in model.modules() if is_library_block(m) for layer in m.modules()}
    inner = dict.fromkeys(set(_matmul_layers(model)) - in_blocks, _MOST_INNER_SPREAD)
    return inner | dict.fromkeys(entry_layers(model), MOST_SPREAD)


def raw_input_layers(model: nn.Module) -> set[nn.Module]:
    """Returns the layers that may read raw input.

    A model that is a single layer has none, since the caller can only have meant to change it.
    """
    products = _matmul_layers(model)
    if model in products:
        return set()
    reached = reached_by_input(model)
    blocks = {model, *filter(is_library_block, reached)}
    return reached.intersection(products).union(*map(_by_place_and_width, blocks))


def _by_place_and_width(model: nn.Module) -> Iterator[nn.Module]:
    """Yields the layers whose position or input width suggests that they read raw input."""
    products, made, entries = _matmul_layers(model), _widths_made_in(model), entry_layers(model)
    if not products:
        return
    gated = _gated_layers(model)
    first = _readers_of_the_input(model, products) if products[0] in entries else []
    filters = {layer.out_channels for layer in products if isinstance(layer, nn.Conv2d)}
    for layer in products:
        inputs = _widths(layer)[0]
        is_conv = isinstance(layer, nn.Conv2d)
        if is_conv and inputs > _MOST_COLOURS and layer is not products[0]:
            continue  # an inner convolution may read joined or split images of any width
        is_flattened_image = not is_conv and any(inputs % count == 0 for count in filters if count)
        comes_from_outside = inputs not in made and layer not in gated and not is_flattened_image
        if (
            layer in first
            or (is_conv and inputs <= _MOST_COLOURS)
            or (comes_from_outside and (inputs < _NARROW or layer in entries))
        ):
            yield layer


def column_spread(layer: nn.Module, weight: Tensor) -> float:
    """Returns about how many times the usual error this Linear would have in int8.

    It assumes that small weight columns meet large features, so that each feature matters about
    equally.
    """
    if weight.dim() != 2 or weight.is_meta or type(weight) not in (Tensor, nn.Parameter):
        return 1.0
    outputs = 1 if kind_of(layer) is CONV1D else 0
    if weight.shape[outputs] < 4:  # so few values say nothing about a column's size
        return 1.0
    # The rows are normalized because each gets its own scale in int8.
    rows = functional.normalize(weight.detach().float(), dim=1 - outputs)
    sizes = torch.linalg.vector_norm(rows, dim=outputs).double()
    squares = sizes[sizes > 0].square()
    return float((squares.mean() * squares.reciprocal().mean()).sqrt())
