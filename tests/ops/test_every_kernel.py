"""Every kernel that this GPU's dispatch tables name, on an odd shape close to one of its cases."""

import random

import pytest
import torch

from support.references import assert_same, random_int8, random_scale


def rough_linear(m, n, k, extra_columns=8):
    return m + 1, n + extra_columns, k + 16


def rough_grouped(m, groups, n, k):
    return m + 1, groups, n + 8, k + 16


def rough_conv(pixels, channels, filters, taps):
    return pixels // 35 * 35, channels + 16, filters + 8, taps


def shapes(ao, tunable, roughen, capability=None):
    """The smallest for each kernel."""
    tables = ao.build_info()["tuning"][tunable].values()
    cases = sorted(
        (c["case"] for t in tables for c in t["choices"]), key=lambda c: -sum(c.values())
    )
    rough = [roughen(**case) for case in cases]
    found = {ao.kernel_for(tunable, *shape, capability=capability): shape for shape in rough}
    return {kernel: shape for kernel, shape in found.items() if kernel}


@pytest.mark.parametrize(
    ("tunable", "roughen"),
    [
        ("linear", rough_linear),
        ("finished_linear", rough_linear),
        ("grouped_linear", rough_grouped),
        ("conv", rough_conv),
        ("static_linear", rough_linear),
        ("static_conv", rough_conv),
    ],
)
def test_these_shapes_reach_every_kernel(ao, tunable, roughen):
    for target, built in ao.build_info()["kernels"].items():
        capability = tuple(map(int, target.split(".")))
        own = {kernel for kernel in built[tunable] if f"family={built['family']} " in f"{kernel} "}
        assert set(shapes(ao, tunable, roughen, capability)) == own, target


def shapes_for_each_fitted_tile():
    """With 132 multiprocessors, these reach every matmul kernel in tile_heuristic.cuh."""
    sizes = [(61, 248), (253, 2296), (3069, 4344), (2045, 2552), (5757, 1016), (253, 4344)]
    sizes += [(509, 4856), (509, 4344), (3069, 1016), (3069, 1272), (6781, 920), (7549, 1464)]
    sizes += [(7293, 792)]
    longer = [(61, 248, 4112), (4349, 1368, 4112), (4477, 2328, 2064)]
    return longer + [(m, n, 1040) for m, n in sizes]


@pytest.mark.gpu
@pytest.mark.parametrize("extra_columns", [5, 8], ids=["unaligned", "aligned"])
def test_linear(ao, extra_columns):
    ops = torch.ops.archfit_ops
    named = [s for t in ("linear", "finished_linear") for s in shapes(ao, t, rough_linear).values()]
    for m, n, k in named + shapes_for_each_fitted_tile():
        n += extra_columns - 8
        q, w_q = random_int8(m, k, device="cuda"), random_int8(n, k, device="cuda")
        scale, w_scale = random_scale(m, device="cuda"), random_scale(n, device="cuda")
        for dtype in (torch.bfloat16, torch.float32):
            bias, residual = (
                torch.randn(n, device="cuda"),
                torch.randn(m, n, device="cuda").to(dtype),
            )
            arguments = (q, scale, w_q, w_scale, bias, dtype)
            expected = ao._reference.linear(*arguments)
            assert ao.int8_linear(*arguments).equal(expected), (m, n, k)
            finished = ops.finished_linear(*arguments, "relu", residual)
            assert finished.equal(expected.relu() + residual), (m, n, k)
            twins = ops.sibling_linears(q, scale, [w_q] * 2, [w_scale] * 2, [bias] * 2, dtype)
            assert all(y.equal(expected) for y in twins), (m, n, k)


@pytest.mark.gpu
def test_a_matrix_may_end_anywhere_in_a_tile(ao):
    draw = random.Random(0)
    for m, n, k in shapes_for_each_fitted_tile() * 12:
        m, n = draw.randint(max(m - 200, 1), m + 3), draw.randint(n - 200, n + 8)
        n -= n % draw.choice([1, 8, 32])
        q, w_q = random_int8(m, k, device="cuda"), random_int8(n, k, device="cuda")
        scales = random_scale(m, device="cuda"), random_scale(n, device="cuda")
        dtype = draw.choice([torch.bfloat16, torch.float16, torch.float32])
        arguments = (q, scales[0] / 64, w_q, scales[1], None, dtype)
        expected = ao._reference.linear(*arguments)
        assert ao.int8_linear(*arguments).equal(expected), (m, n, k)
        finished = torch.ops.archfit_ops.finished_linear(*arguments, "relu", None)
        assert finished.equal(expected.relu()), (m, n, k)


@pytest.mark.gpu
def test_grouped_linear(ao):
    for m, groups, n, k in shapes(ao, "grouped_linear", rough_grouped).values():
        q, w_q = random_int8(m, k, device="cuda"), random_int8(groups, n, k, device="cuda")
        scale, w_scale = random_scale(m, device="cuda"), random_scale(groups, n, device="cuda")
        boundaries = torch.randint(m + 1, [groups - 1], device="cuda").sort().values.int()
        for dtype in (torch.bfloat16, torch.float32):
            arguments = (q, scale, w_q, w_scale, w_scale, boundaries, dtype)
            expected = ao._reference.grouped_linear(*arguments)
            assert torch.ops.archfit_ops.grouped_linear(*arguments).equal(expected), (m, n, k)


@pytest.mark.gpu
def test_conv(ao):
    fitted = [(8190, 656, 632, 9), (2030, 1296, 1016, 9), (16380, 336, 504, 9)]
    for pixels, channels, filters, taps in [*shapes(ao, "conv", rough_conv).values(), *fitted]:
        # Each gives 5 x 7 outputs. With a stride of 1, a single tap would be a plain matmul.
        size, side, stride, padding = ((5, 7), 3, 1, 1) if taps == 9 else ((9, 13), 1, 2, 0)
        assert side * side == taps
        q = random_int8(pixels // 35, channels, *size, device="cuda")
        w_q = random_int8(filters, channels, side, side, device="cuda")
        scales = random_scale(len(q), device="cuda"), random_scale(filters, device="cuda")
        geometry = (stride, stride), (padding, padding), (1, 1)
        arguments = (q, scales[0], w_q, scales[1], None, *geometry, torch.float16)
        assert_same(ao.int8_conv2d(*arguments), ao._reference.conv2d(*arguments))


@pytest.mark.gpu
@pytest.mark.parametrize("extra_columns", [5, 16], ids=["unaligned", "aligned"])
def test_int8_outputs(ao, extra_columns):
    """Hopper has kernels of its own for these. The other families use their ordinary ones."""
    prefix = "static_" if ao.kernel_for("static_conv", 1, 1, 1, 1) else ""
    cases = [(m, k, n, 1) for m, n, k in shapes(ao, prefix + "linear", rough_linear).values()]
    cases += [(*shape[:3], 3) for shape in shapes(ao, prefix + "conv", rough_conv).values()]
    for pixels, channels, filters, side in cases:
        filters += extra_columns - 8
        q = random_int8(pixels // 35 + 1, channels, 5, 7, device="cuda")
        w_q = random_int8(filters, channels, side, side, device="cuda")
        scale, w_scale = random_scale(device="cuda"), random_scale(filters, device="cuda")
        geometry = (1, 1), (side // 2, side // 2), (1, 1)
        norm = list(torch.rand(4, filters, device="cuda") + 0.5)
        residual = random_int8(len(q), filters, 5, 7, device="cuda")
        for added in ((None, None, "identity"), (residual, scale, "relu")):
            finish = (norm, 1e-5, *added, scale * side * channels**0.5)
            arguments = (q, scale, w_q, w_scale, w_scale, *geometry, *finish)
            expected = ao._reference.static_conv2d(*arguments)
            assert torch.ops.archfit_ops.static_conv2d(*arguments).equal(expected), w_q.shape


@pytest.mark.gpu
@pytest.mark.parametrize("k", [64, 128, 256, 384, 512])
@pytest.mark.parametrize("n", [48, 128, 256])
def test_weights_that_stay_in_shared_memory(ao, n, k):
    """With one tile across and many down, a block loads the weights on its first lap only."""
    q, w_q = random_int8(300_001, k, device="cuda"), random_int8(n, k, device="cuda")
    arguments = (q, random_scale(device="cuda"), w_q, random_scale(n, device="cuda"), None)
    assert ao.int8_linear(*arguments).equal(ao._reference.linear(*arguments, torch.bfloat16))
