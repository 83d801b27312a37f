"""Every kernel that this GPU's dispatch tables name, on an odd shape close to one of its cases."""

import pytest
import torch

from support.references import assert_same, random_int8, random_scale

pytestmark = pytest.mark.gpu


def shapes(ao, tunable, roughen):
    """One for each kernel, the smallest."""
    tables = ao.build_info()["tuning"][tunable].values()
    cases = sorted(
        (c["case"] for t in tables for c in t["choices"]), key=lambda c: -sum(c.values())
    )
    found = {ao.kernel_for(tunable, *roughen(**case)): roughen(**case) for case in cases}
    return [shape for kernel, shape in found.items() if kernel]


@pytest.mark.parametrize("extra_columns", [5, 8], ids=["unaligned", "aligned"])
def test_linear(ao, extra_columns):
    for m, n, k in shapes(ao, "linear", lambda m, n, k: (m + 1, n + extra_columns, k + 16)):
        q, w_q = random_int8(m, k, device="cuda"), random_int8(n, k, device="cuda")
        operands = q, random_scale(m, device="cuda"), w_q, random_scale(n, device="cuda")
        for dtype in (torch.bfloat16, torch.float32):
            arguments = (*operands, torch.randn(n, device="cuda"), dtype)
            assert ao.int8_linear(*arguments).equal(ao._reference.linear(*arguments)), (m, n, k)


def test_conv(ao):
    def roughen(pixels, channels, filters, taps):
        return pixels // 35 * 35, channels + 16, filters + 8, 9

    for pixels, channels, filters, _ in shapes(ao, "conv", roughen):
        q = random_int8(pixels // 35, channels, 5, 7, device="cuda")
        w_q = random_int8(filters, channels, 3, 3, device="cuda")
        scales = random_scale(len(q), device="cuda"), random_scale(filters, device="cuda")
        arguments = (q, scales[0], w_q, scales[1], None, (1, 1), (1, 1), (1, 1), torch.float16)
        assert_same(ao.int8_conv2d(*arguments), ao._reference.conv2d(*arguments))
