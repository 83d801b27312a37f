"""opcheck, torch.compile, CUDA graphs, streams, threads and very large tensors."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from support import references
from support.references import assert_same, random_int8, random_scale


def examples(device):
    def floats(*shape):
        return torch.randn(shape, device=device)

    q, w_q = random_int8(5, 24, device=device), random_int8(7, 24, device=device)
    image, filters = (
        random_int8(5, 32, 6, 6, device=device),
        random_int8(7, 32, 3, 3, device=device),
    )
    scale, w_scale = random_scale(5, device=device), random_scale(7, device=device)
    x, geometry, three = floats(5, 24), ([1, 2], [1, 1], [1, 1]), [True, False, True]
    nhwc = floats(5, 7, 6, 3).contiguous(memory_format=torch.channels_last)
    rows, halves = scale[:, None], floats(5, 32).half()
    one, norm = random_scale(device=device), [w_scale + i for i in range(4)]
    finish = (norm, 1e-5, random_int8(*nhwc.shape, device=device), one, "relu", one)
    batch, vectors = floats(2, 8, 3, 3), [floats(8) for _ in range(4)]
    kept = random_int8(2, 8, 3, 3, device=device), floats(2, 8), None
    places = torch.randint(3, (4, 2), dtype=torch.int32, device=device)
    return {
        "quantize": (x.T, True),
        "quantize_plain": (x, False),
        "dequantize": (q, scale, torch.float16),
        "dequantize_samples": (image, scale, torch.float16),
        "quantize_rotated": (x.T,),
        "dequantize_rotated": (q, scale, torch.float16),
        "linear": (q, scale, w_q, w_scale, floats(7), torch.bfloat16),
        "quantize_linear": (x, w_q, w_scale[:, None], None, True),
        "sibling_linears": (q, scale, [w_q, q], [w_scale, scale], [floats(7), None], x.dtype),
        "finished_linear": (q, scale, q, scale, None, x.dtype, "silu", floats(5, 5)),
        "quantize_columns": (q, scale),
        "norm": (halves, halves, halves[0], None, 1e-5, "rms"),
        "norm_quantize": (halves, None, halves[0], None, 1e-5, "layer", True, False),
        "activation_quantize": (halves, halves, "gelu", True),
        "add_norm_quantize": (
            halves,
            halves,
            halves[0],
            None,
            None,
            1e-5,
            "rms",
            True,
            True,
            False,
        ),
        "group_norm_quantize": (batch.half(), None, vectors[0].half(), None, 2, 1e-5, "silu"),
        "grouped_linear": (q, scale, w_q[None], w_scale[None], None, places[0, :0], torch.half),
        "sort_choices": (places.long(), 3),
        "mix_rows": (x, places, floats(4, 2)),
        "conv2d": (image, scale, filters, w_scale, None, *geometry, torch.float32),
        "quantize_conv2d": (image.half(), None, filters, w_scale, None, *geometry, torch.half),
        "static_conv2d": (image, one, filters, w_scale, None, *geometry, *finish),
        "finish_image": (nhwc, w_scale, *finish, True),
        "max_pool": (image, [3, 3], [2, 2], [1, 1], [1, 1], True),
        "batch_norm": (batch, *vectors, 0.1, 1e-5, True, True),
        "batch_norm_gradients": (batch, *kept, torch.float32, True),
        "relu_in_place": (floats(5, 24),),
        "cached_linear": (q, scale, w_q.float(), None, torch.float32),
        "cached_conv2d": (image, scale, filters.float(), None, *geometry, torch.float32),
        "relu": (x,),
        "relu_backward": (x, random_int8(15, device=device).view(torch.uint8)),
        "conv2d_backward": (nhwc, image.float(), filters.float(), *geometry, three),
        "layer_norm_backward": (x, x, [24], rows, rows, floats(24), floats(24), three),
        "batch_norm_backward": (nhwc.contiguous(), nhwc, w_scale, w_scale, w_scale, 1e-5, three),
        "rms_norm_backward": (x, x, [24], scale, floats(24), [True, True]),
    }


@pytest.mark.parametrize("name", examples("meta"))
def test_opcheck(ao, device, name):
    results = torch.library.opcheck(
        getattr(torch.ops.archfit_ops, name).default, examples(device)[name]
    )
    assert set(results.values()) == {"SUCCESS"}


@pytest.fixture
def pipeline(ao):
    def run(x, weight, filters):
        y = ao.int8_linear(*ao.quantize_int8(x, "row"), *ao.quantize_int8(weight, "row"))
        image = ao.dequantize_int8(*ao.quantize_int8(y.view(-1, 32, 4, 4)))
        return ao.int8_conv2d(*ao.quantize_int8(image), *ao.quantize_int8(filters), padding=1)

    return run


def pipeline_inputs(device, rows=300):
    return [torch.randn(shape, device=device) for shape in ((rows, 96), (512, 96), (8, 32, 3, 3))]


def test_compiles_to_one_graph_for_any_batch(pipeline, device):
    compiled = torch.compile(pipeline, fullgraph=True)
    for rows in (6, 9, 20):
        inputs = pipeline_inputs(device, rows)
        assert_same(compiled(*inputs), pipeline(*inputs))


@pytest.mark.gpu
def test_cuda_graph_replays_on_new_data(pipeline):
    inputs, graph = pipeline_inputs("cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # also proves that nothing waits for the GPU
        y = pipeline(*inputs)
    inputs[0].normal_()
    graph.replay()
    assert_same(y, pipeline(*inputs))


@pytest.mark.gpu
def test_runs_on_the_current_stream(pipeline):
    inputs = pipeline_inputs("cuda")
    expected, late = pipeline(*inputs), torch.zeros_like(inputs[0])
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        y = pipeline(late.copy_(inputs[0]), *inputs[1:])
    torch.cuda.synchronize()
    assert_same(y, expected)


@pytest.mark.gpu
def test_runs_in_a_new_thread(ao):
    arguments = examples("cuda")["linear"]
    arguments = (
        arguments[0][:, :16].clone(),
        arguments[1],
        arguments[2][:, :16].clone(),
        *arguments[3:],
    )
    expected = ao.int8_linear(*arguments)
    with ThreadPoolExecutor(1) as pool:
        assert_same(pool.submit(ao.int8_linear, *arguments).result(), expected)


@pytest.mark.gpu
def test_runs_on_the_tensors_device(pipeline):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    inputs = pipeline_inputs("cuda:0")
    y = pipeline(*(tensor.to("cuda:1") for tensor in inputs))
    assert y.device.index == 1
    assert_same(y, pipeline(*inputs))


@pytest.mark.gpu
class TestOver2To31Elements:
    """A large result must end as the small result for the end of its input does."""

    @pytest.fixture(autouse=True)
    def _enough_memory(self):
        if torch.cuda.mem_get_info()[0] < 20e9:
            pytest.skip("needs 20 GB")
        yield
        torch.cuda.empty_cache()

    def test_quantize_and_relu(self, ao):
        x = torch.randn(2**19 + 1, 4096, device="cuda", dtype=torch.bfloat16)
        x[-1, -1] = 9
        for per in ("row", "tensor"):
            whole, end = ao.quantize_int8(x, per), ao.quantize_int8(x[-2:], per)
            assert_same(whole[0][-2:], end[0])
            assert_same(ao.dequantize_int8(*whole, x.dtype)[-2:], ao.dequantize_int8(*end, x.dtype))
        whole, end = (ao.quantize_int8(rows, "row", rotate=True) for rows in (x, x[-2:]))
        assert_same(whole[0][-2:], end[0])
        restored = [ao.dequantize_int8(*pair, x.dtype, rotate=True)[-2:] for pair in (whole, end)]
        assert_same(*restored)
        assert_same(torch.ops.archfit_ops.relu(x)[0][-2:], x[-2:].relu())

    def test_linear(self, ao):
        tall, small = (
            random_int8(2**22 + 8, 512, device="cuda"),
            random_int8(520, 512, device="cuda"),
        )
        one = torch.ones((), device="cuda")
        end = ao.int8_linear(tall[-9:].cpu(), one.cpu(), small.cpu(), one.cpu())
        assert_same(ao.int8_linear(tall, one, small, one)[-9:], end)
        assert_same(ao.int8_linear(small, one, tall, one)[:, -9:], end.T)

    @pytest.mark.parametrize(("channels", "taps"), [(64, 3), (64, 1), (16, 2)])
    def test_conv(self, ao, channels, taps):
        batch = 2**31 // (channels * 64 * 64) + 1
        q = random_int8(batch, 64, 64, channels, device="cuda").permute(0, 3, 1, 2)
        w_q = random_int8(16, channels, taps, taps, device="cuda")
        scale, w_scale = random_scale(batch, device="cuda"), random_scale(16, device="cuda")
        end = ao.int8_conv2d(q[-2:].cpu(), scale[-2:].cpu(), w_q.cpu(), w_scale.cpu())
        assert_same(ao.int8_conv2d(q, scale, w_q, w_scale)[-2:], end)

        def static(q, residual):
            operands = q, scale[0], w_q, w_scale, None, [1, 1], [0, 0], [1, 1], [], 0.0
            return torch.ops.archfit_ops.static_conv2d(*operands, residual, *scale[:1], "relu", one)

        one, side = scale[1] * 10, 65 - taps
        residual = random_int8(batch, side, side, 16, device="cuda").permute(0, 3, 1, 2)
        assert_same(static(q, residual)[-2:], static(q[-2:], residual[-2:]))

    def test_images(self, ao):
        ops, one = torch.ops.archfit_ops, torch.ones((), device="cuda")
        x = torch.randn(2**13 + 1, 64, 64, 64, device="cuda", dtype=torch.half).permute(0, 3, 1, 2)
        for run in (
            lambda x: ops.finish_image(x, None, [], 0.0, x, None, "relu", one / 20, False)[1],
            lambda x: ops.max_pool(x, [2, 2], [2, 2], [0, 0], [1, 1], False),
        ):
            assert_same(run(x)[-2:], run(x[-2:]))
        y = ops.batch_norm(x, None, None, None, None, 0.0, 1e-5, False, False)[0]
        torch.testing.assert_close(y[-2:], x[-2:], rtol=0.002, atol=0.002)

    def test_one_such_sample_is_refused(self, ao):
        q = torch.empty(1, 8192, 8192, 32, dtype=torch.int8, device="cuda").permute(0, 3, 1, 2)
        one = torch.ones((), device="cuda")
        with pytest.raises(ValueError, match="split the image"):
            ao.int8_conv2d(q, one, q[:, :, :3, :3], one)


@pytest.mark.gpu
def test_what_follows_siblings_waits_for_the_slowest(ao):
    """The small matmul runs beside the large one, and ends long before it."""
    ops = torch.ops.archfit_ops
    x, one = torch.randn(16, 65536, device="cuda"), torch.ones((), device="cuda")
    weights = [random_int8(n, 65536, device="cuda") for n in (512, 8)]

    def run():
        q, scale = ao.quantize_int8(x, "row")
        large, _ = ops.sibling_linears(q, scale, weights, [one, one], [None, None], x.dtype)
        return ao.int8_linear(large.view(torch.int8), one, large.view(torch.int8), one)

    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = run()
    for _ in range(5):
        x.normal_()
        graph.replay()
        large = ao.int8_linear(*ao.quantize_int8(x, "row"), weights[0], one, None, x.dtype)
        bits = large.view(torch.int8).cpu()
        assert_same(replayed, references.linear(bits, one, bits, one, None, torch.bfloat16))
        assert_same(run(), replayed)
