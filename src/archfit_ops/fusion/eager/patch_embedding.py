"""Runs a float convolution that cuts an image into patches as one matmul.

A vision transformer's first layer reads pixels, so it stays in float. cuDNN is slow on so few
channels and so large a filter.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from archfit_ops.fusion.eager.children import is_plain_tensor
from archfit_ops.layers.bypassing import may_fuse
from archfit_ops.layers.forms import is_unpatched
from archfit_ops.operators.fakes import HALF_DTYPES
from archfit_ops.operators.functional import is_channels_last


def _cuts_patches(conv: Any) -> bool:
    is_plain = conv.padding == (0, 0) and conv.dilation == (1, 1) and conv.groups == 1
    return bool(is_plain and conv.stride == conv.kernel_size != (1, 1))


@dataclass(frozen=True)
class PatchRule:
    description = "patches in one float matmul"

    def obstacle(self, conv: Any) -> str | None:
        return None if conv.weight.dtype in HALF_DTYPES else "it is not float16 or bfloat16"

    def __call__(self, conv: Any, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        x = args[0] if len(args) == 1 and not kwargs else None
        if x is None or not (is_plain_tensor(x) and may_fuse() and self._fits(conv, x)):
            return original(conv, *args, **kwargs)
        (batch, channels), (height, width) = x.shape[:2], conv.kernel_size
        patches = x.unfold(2, height, height).unfold(3, width, width).permute(0, 2, 3, 1, 4, 5)
        rows = patches.reshape(batch, *patches.shape[1:3], channels * height * width)
        # This calls the aten operator, since a monkeypatched `F.linear` must not affect a
        # convolution.
        y = torch.ops.aten.linear(rows, conv.weight.flatten(1), conv.bias).permute(0, 3, 1, 2)
        # The result takes the layout that torch would give, which a later `.view` relies on.
        return y if is_channels_last(x) or is_channels_last(conv.weight) else y.contiguous()

    def _fits(self, conv: Any, x: Any) -> bool:
        is_image = x.dim() == 4 and x.shape[1] == conv.in_channels and x.dtype in HALF_DTYPES
        holds_a_patch = is_image and all(x.shape[2 + i] >= conv.kernel_size[i] for i in (0, 1))
        return holds_a_patch and _cuts_patches(conv)


def patch_rule(module: nn.Module) -> PatchRule | None:
    is_conv = type(module) is nn.Conv2d and is_unpatched(nn.Conv2d)
    return PatchRule() if is_conv and _cuts_patches(module) else None
