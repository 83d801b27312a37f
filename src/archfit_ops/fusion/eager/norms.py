"""Runs a norm as one kernel, which can also quantize its result for the next Linear."""

import re
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from archfit_ops.fusion.eager import source
from archfit_ops.fusion.eager.children import fits_norm, is_plain_tensor, row_obstacle
from archfit_ops.layers.bypassing import may_fuse, patched_function
from archfit_ops.layers.forms import is_unpatched
from archfit_ops.layers.linear import parameter
from archfit_ops.layers.norms import rms_norm_eps
from archfit_ops.layers.scope import Quantized, scope
from archfit_ops.operators.registration import ops

_norm, _norm_quantize = ops.norm.default, ops.norm_quantize.default
_TORCH_FUSES_RMS_NORM = torch.__version__ >= "2.9"

_FLOAT = r"x\.(?:float\(\)|to\(torch\.float32\))"
_FACTOR = rf"torch\.rsqrt\({_FLOAT}\.pow\(2\)\.mean\(-1, keepdim=True\) \+ self\.(\w+)\)"
_UNIT = rf"(?:x|{_FLOAT}) \* {_FACTOR}"  # the product is float32 either way
_BACK = r"\.(?:to\((?:x|self\.weight)\.dtype\)|type_as\(x\))"
_FORMULAS = {
    rf"self\.weight \* \({_UNIT}\){_BACK}": "rms_rounded",
    rf"\({_UNIT}\){_BACK} \* self\.weight": "rms_rounded",
    rf"\(self\.weight \* \({_UNIT}\)\){_BACK}": "rms",
    rf"\({_UNIT} \* self\.weight\.float\(\)\){_BACK}": "rms",
    rf"\({_UNIT} \* \(1\.0 \+ self\.weight\.float\(\)\)\){_BACK}": "rms_offset",
}
_TRUE_WHERE_FUSED = {"self.weight.dtype in [torch.float16, torch.bfloat16]": True}
_LAYER_NORM = re.compile(
    r"([\w.]+)\.layer_norm\(x, self\.normalized_shape, self\.weight, self\.bias, self\.eps\)"
)


@dataclass(frozen=True)
class NormRule:
    kind: str
    eps_name: str = "eps"
    switches: tuple[str, ...] = ()  # attributes that make its `forward` do something else

    description = "a norm in one kernel"

    def switched_on(self, module: Any) -> str | None:
        """Returns the name of a switch that is set on the module, or None."""
        for name in self.switches:
            if getattr(module, name, True):
                return name
        return None

    def obstacle(self, module: Any) -> str | None:
        if name := self.switched_on(module):
            return f"its attribute {name} is set, which changes what it computes"
        weight = parameter(module, "weight")
        if weight is None or weight.dim() != 1:
            return "it has no weight with one value for each column"
        return row_obstacle(weight.dtype, len(weight))

    def arguments(self, module: Any, x: Any) -> tuple[Any, ...] | None:
        """Returns the fused operators' weight, bias, eps and kind, or None if they do not apply."""
        if self.switches and self.switched_on(module):
            return None
        weight, eps = parameter(module, "weight"), getattr(module, self.eps_name)
        bias = parameter(module, "bias") if self.kind == "layer" else None
        if not (is_plain_tensor(x) and fits_norm(x, weight, bias)):
            return None
        # An unfused RMS norm keeps the memory order of x's dimensions, which a later view may need.
        gives_contiguous = self.kind == "layer" or x.is_contiguous()
        if not gives_contiguous and list(x.stride()) != sorted(x.stride(), reverse=True):
            return None
        eps = rms_norm_eps(eps, x) if isinstance(module, nn.RMSNorm) else eps
        return (weight, bias, eps, self.kind) if isinstance(eps, float) else None

    def __call__(self, module: Any, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and not kwargs and (arguments := self.arguments(module, x := args[0])):
            if may_fuse():
                reader = scope.quantizing_for.get(module)
                if reader is None:
                    return _norm(x, None, *arguments)
                y, q, scale = _norm_quantize(x, None, *arguments, reader.rotate, True)
                scope.prequantized = Quantized(y, reader, q, scale)
                return y
            if self._trains_fused(x) and not patched_function():
                weight, _, eps, _ = arguments
                return functional.rms_norm(x, weight.shape, weight, eps)
        return original(module, *args, **kwargs)

    def _trains_fused(self, x: Tensor) -> bool:
        """Returns whether to use torch's fused RMS norm, which has a backward pass.

        It is not used under autocast, which would change its result's dtype.
        """
        is_plain_rms = self.kind in ("rms", "rms_rounded") and x.is_cuda
        return is_plain_rms and _TORCH_FUSES_RMS_NORM and not torch.is_autocast_enabled("cuda")

    def quantized(self, module: Any, reader: Any, x: Any) -> tuple[Tensor, Tensor] | None:
        """Returns the norm's result quantized for the Linear `reader`, without a float copy.

        Returns None if the fused operator cannot be used.
        """
        if (arguments := self.arguments(module, x)) is None:
            return None
        _, q, scale = _norm_quantize(x, None, *arguments, reader.rotate, False)
        return q, scale


TORCH_NORMS: dict[type, NormRule] = {nn.LayerNorm: NormRule("layer"), nn.RMSNorm: NormRule("rms")}


def torch_norm_rule(cls: type) -> NormRule | None:
    return TORCH_NORMS[cls] if cls in TORCH_NORMS and is_unpatched(cls) else None


def layer_norm_rule(cls: Any) -> NormRule | None:
    """Returns a rule for a LayerNorm subclass that only calls `F.layer_norm`, as timm's does."""
    if cls is nn.LayerNorm:
        return None
    switches = source.switches(cls)
    all_off = {f"self.{name}": False for name in switches}
    if found := _LAYER_NORM.fullmatch(source.formula(cls, frozenset(), all_off) or ""):
        first, *rest = found[1].split(".")
        is_global = first not in cls.forward.__code__.co_freevars
        owner = cls.forward.__globals__.get(first) if is_global else None
        for name in rest:
            owner = getattr(owner, name, None)
        if owner is functional:
            return NormRule("layer", switches=switches)
    return None


def norm_rule(cls: type) -> NormRule | None:
    """Returns a rule for one of torch's norms, or for a class with a known RMS norm formula."""
    formula = source.formula(cls, frozenset(), _TRUE_WHERE_FUSED)
    for pattern, kind in _FORMULAS.items():
        if found := re.fullmatch(pattern, formula or ""):
            return NormRule(kind, found[1])
    return torch_norm_rule(cls)
