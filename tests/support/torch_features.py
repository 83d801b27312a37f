"""Skips tests of the features that only some releases of torch have."""

import pytest
import torch

# 2.11 is the earliest release that was seen to export every int8 model with `strict=True`.
STRICT_EXPORT = pytest.mark.skipif(
    torch.__version__ < "2.11", reason="this torch's Dynamo cannot export a frozen model"
)


def torchscript():
    """Returns `torch.jit`, or skips the test if this torch cannot script or trace, like 2.16."""
    if not hasattr(torch.jit, "trace"):
        pytest.skip("this torch has no TorchScript")
    return torch.jit
