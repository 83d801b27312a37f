"""Freezes a model while a library's loader fills it, from a float checkpoint or an int8 one."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping

import torch
from torch import Tensor, nn

from archfit_ops._compat.transformers import mark_as_initialized
from archfit_ops.fusion.eager.modules import fuse
from archfit_ops.fusion.static import storage
from archfit_ops.hf.config import Int8Config
from archfit_ops.layers import frozen_format
from archfit_ops.layers.frozen import in_kernel_layout, is_frozen
from archfit_ops.layers.frozen_format import weight_names
from archfit_ops.models.finishing import finish
from archfit_ops.models.freeze_layers import (
    check_finite,
    freeze_group,
    make_frozen,
    select_for_freezing,
    weights_of,
)
from archfit_ops.models.loading import AS_SAVED
from archfit_ops.models.report import warn_if_little_is_int8
from archfit_ops.models.selection import UNEVEN, Layer, has_uneven_columns, skipped_modules
from archfit_ops.models.training import guard_training

FloatDtype = Callable[[Layer], torch.dtype]


class _Int8Placeholders:
    """Gives a layer on `meta` an empty tensor for each int8 checkpoint entry, for a loader to fill.

    The loaders look names up among parameters and buffers, where a frozen layer has no "weight". So
    the layer is frozen only after loading.
    """

    def __init__(
        self, layer: Layer, saved: Mapping[str, Mapping[str, Tensor]], float_dtype: torch.dtype
    ) -> None:
        """`saved` maps each of the layer's weight names to its entries in the checkpoint."""
        module, frozen = layer.module, layer.kind.frozen
        self.layer, self.float_dtype, self.shapes = layer, float_dtype, dict[str, torch.Size]()
        for name, empty in weights_of(module).items():
            shape = self.shapes[name] = (
                empty.mT if frozen and frozen.is_transposed(module) else empty
            ).shape
            is_plain = frozen_format.is_plain_int8(saved[name]["weight"])
            entries = {
                name: (shape if is_plain else frozen_format.stored_shape(shape), torch.int8),
                f"{name}_scale": (frozen_format.scale_shape(shape), torch.float32),
            }
            if "weight_rotation" in saved[name]:
                entries[f"{name}_rotation"] = [len(frozen_format.ROTATION)], torch.int32
            for key, (size, dtype) in entries.items():
                setattr(module, key, nn.Parameter(empty.new_empty(size, dtype=dtype), False))

    def freeze(self) -> None:
        module, quantized = self.layer.module, {}
        own = {name: value.detach() for name, value in module.named_parameters(recurse=False)}
        for name, shape in self.shapes.items():
            loaded = frozen_format.entries_of(name, own)
            if problem := frozen_format.problem_with_values(loaded, shape):
                raise ValueError(f"cannot load {self.layer.name}: {problem}")
            for entry in loaded.keys() - {"weight"}:
                delattr(module, entry.replace("weight", name))
            quantized[name] = (
                in_kernel_layout(loaded["weight"].reshape(shape)),
                loaded["weight_scale"].float(),
            )
        make_frozen(self.layer, quantized, "weight_rotation" in loaded, self.float_dtype)


class CheckpointLoader:
    """Freezes one model that starts on `meta`, while transformers or diffusers loads its weights.

    In an int8 checkpoint, the tensors decide which layers are int8, since a config may be missing
    or may have another model's names.
    """

    def __init__(
        self,
        model: nn.Module,
        config: Int8Config,
        entries: Iterable[tuple[str, Tensor]],
        float_dtype: FloatDtype,
        tied: Iterable[str] = (),
    ) -> None:
        """`entries` are the checkpoint's tensors on `meta`, under the model's names for them."""
        self.config, self.placeholders = config, list[_Int8Placeholders]()
        self._taken = set[str]()
        modules = dict(model.named_modules(remove_duplicate=False))
        by_layer: dict[str, dict[str, Tensor]] = defaultdict(dict)
        self.calibration_keys = []
        for key, tensor in entries:
            path, _, name = key.rpartition(".")
            if path in modules and name in storage.ENTRIES:
                modules[path].register_buffer(name, torch.empty_like(tensor))
                self.calibration_keys.append(key)
            elif path in modules:
                by_layer[path][name] = tensor
        saved = {}
        for path, found in by_layer.items():
            by_weight = {
                name: frozen_format.entries_of(name, found) for name in weight_names(modules[path])
            }
            if any(map(_is_quantized, by_weight.values())):
                saved[path] = by_weight
        self.is_int8 = bool(saved)
        if self.is_int8:
            self.layers = select_for_freezing(model, (), include="*")
            self._make_placeholders(modules, saved, float_dtype)
        else:
            self.layers, tied = select_for_freezing(model, config.skip, config.include), set(tied)
            for layer in self.layers:  # the loader ties weights only afterwards
                if layer.reason is None and not tied.isdisjoint(_keys(layer)):
                    layer.reason = "its weight is tied"
        self.by_key = {
            key: each for each in self.layers if each.reason is None for key in _keys(each)
        }

    def _make_placeholders(
        self,
        modules: Mapping[str, nn.Module],
        saved: Mapping[str, dict[str, dict[str, Tensor]]],
        float_dtype: FloatDtype,
    ) -> None:
        by_name = {layer.name: layer for layer in self.layers}
        for name, by_weight in saved.items():
            if (layer := by_name.get(name)) is None or layer.reason:
                why = layer.reason if layer else "it has no int8 form"
                kind = type(modules[name]).__name__
                raise ValueError(f"cannot load {name}, a {kind}, as int8: {why}")
            rotate = any("weight_rotation" in entries for entries in by_weight.values())
            for entries in by_weight.values():
                # A zero point holds only zeros, since the scheme is known to be symmetric.
                entries.pop("weight_zero_point", None)
                if problem := frozen_format.problem_with_kind(entries, rotate):
                    raise ValueError(f"cannot load {name}: {problem}")
            self.placeholders.append(_Int8Placeholders(layer, by_weight, float_dtype(layer)))
        for layer in self.layers:
            if layer.reason is None and layer.name not in saved:
                layer.reason = AS_SAVED

    def take_float_weight(self, key: str, weight: Tensor) -> None:
        """Freezes a layer as soon as it has its weights, so that few are in float at a time."""
        layer, name = self.by_key[key], key.rpartition(".")[2]
        if weight.shape != (needed := getattr(layer.module, name).shape):
            raise ValueError(
                f"{key} is {list(weight.shape)} in the checkpoint, but the model needs "
                f"{list(needed)}; use the config that belongs to the checkpoint"
            )
        check_finite(layer.name, weight)
        parameter = nn.Parameter(weight)
        mark_as_initialized(parameter)  # the parameter remains if the layer is left in float
        setattr(layer.module, name, parameter)
        self._taken.add(key)
        if has_uneven_columns(layer):
            layer.reason = UNEVEN
        elif self._taken.issuperset(_keys(layer)):
            freeze_group([layer], self.config.rotate)

    def make_layers_frozen(self) -> None:
        """Freezes the layers that were loaded as int8, and notes any that got no weight."""
        for each in self.placeholders:
            each.freeze()
        for layer in self.by_key.values():
            if layer.reason is None and not is_frozen(layer.module):
                layer.reason = "the checkpoint has no weight for it"

    def finish(self, model: nn.Module) -> None:
        """Does what `freeze` does once the layers are int8, and restores any calibration."""
        finish(model, self.layers)
        guard_training(model)
        fuse(model, () if self.is_int8 else skipped_modules(model, self.config.skip))
        if calibration := {key: model.get_buffer(key) for key in self.calibration_keys}:
            storage.check_entries(calibration)
            storage.load_calibration(model, calibration)
            storage.after_loading(model)
        storage.add_calibration_hook(model)
        warn_if_little_is_int8(model)


def _keys(layer: Layer) -> list[str]:
    return [f"{layer.name}.{name}" for name in weight_names(layer.module)]


def _is_quantized(entries: Mapping[str, Tensor]) -> bool:
    has_int8 = any(tensor.dtype == torch.int8 for tensor in entries.values())
    return has_int8 or "weight_scale" in entries
