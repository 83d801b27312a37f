"""`hf.compile_config()` lets grouped-query attention read the cache without copying it."""

import importlib
import random

import pytest
import torch
from torch.nn import functional

from support.references import relative_error
from support.small_models import tokens, transformers_model

pytestmark = pytest.mark.skipif(torch.__version__ < "2.11", reason="it needs a later compiler")


@pytest.fixture
def config(ao):
    pytest.importorskip("transformers")
    torch.compiler.reset()
    # A cache would spare Inductor the pass, whose work a test counts.
    with torch.no_grad(), torch.compiler.config.patch(force_disable_caches=True):
        yield importlib.import_module("archfit_ops.hf").compile_config()


def repeat(x, times):
    batch, heads, *rest = x.shape
    return x[:, :, None].expand(batch, heads, times, *rest).reshape(batch, heads * times, *rest)


def usual(q, k, v, mask):
    k, v = (repeat(x, q.shape[1] // x.shape[1]) for x in (k, v))
    return functional.scaled_dot_product_attention(q, k, v, attn_mask=mask, scale=0.3)


def causal(q, k, v, mask):
    k, v = (repeat(x, q.shape[1] // x.shape[1]) for x in (k, v))
    return functional.scaled_dot_product_attention(q, k, v, is_causal=True)


def tiles_its_heads(q, k, v, mask):
    times = q.shape[1] // k.shape[1]
    k, v = (
        x[:, None].expand(-1, times, -1, -1, -1).reshape(len(x), -1, *x.shape[2:]) for x in (k, v)
    )
    return functional.scaled_dot_product_attention(q, k, v, attn_mask=mask)


def writes_after_the_copy(q, k, v, mask):
    k = k.clone()
    keys, values = (repeat(x, q.shape[1] // x.shape[1]) for x in (k, v))
    k.mul_(-1)
    return functional.scaled_dot_product_attention(q, keys, values, attn_mask=mask)


def backend_with_pass(config, changed):
    def backend(module, _):
        before = str(module.graph)
        config.options["pre_grad_custom_pass"](module.graph)
        changed.append(str(module.graph) != before)
        module.recompile()
        return module

    return backend


@pytest.mark.parametrize("function", [usual, causal, tiles_its_heads, writes_after_the_copy])
def test_it_folds_one_tokens_heads_and_changes_no_result(config, function):
    draw, changed = random.Random(0), []
    backend = backend_with_pass(config, changed)
    for _ in range(16):
        batch, heads, times = draw.choice([1, 3]), draw.choice([2, 3]), draw.choice([2, 3])
        length, mask_heads = draw.choice([1, 1, 1, 2]), draw.choice([None, 1, 1, heads * times])
        q = torch.randn(batch, length, heads * times, 8).transpose(1, 2)
        k, v = torch.randn(batch, heads, 7, 8), torch.randn(batch, heads, 7, 4)
        mask = mask_heads and torch.randn(batch, mask_heads, length, 7)
        torch.compiler.reset()
        for x in k, v:
            torch._dynamo.maybe_mark_dynamic(x, 2)
        actual = torch.compile(function, backend=backend, fullgraph=True)(q, k, v, mask)
        torch.testing.assert_close(actual, function(q, k, v, mask))
        assert changed[-1] == (function is usual and length == 1 and mask_heads in (None, 1))


@pytest.mark.parametrize("operand", range(4))
@pytest.mark.parametrize("method", ["unsqueeze_", "transpose_", "swapaxes_", "resize_"])
def test_an_operand_may_be_reshaped_in_place_afterwards(config, operand, method):
    arguments = {"unsqueeze_": (2,), "resize_": (2, 1, 1, 4)}.get(method, (1, 2))

    def function(*given):
        q, k, v, mask = (x.clone() for x in given)
        operands = q, repeat(k, 3), repeat(v, 3), mask
        result = functional.scaled_dot_product_attention(*operands[:3], attn_mask=mask)
        getattr(operands[operand], method)(*arguments)
        return result

    given = [torch.randn(2, *shape) for shape in [(6, 1, 8), (2, 7, 8), (2, 7, 8), (6, 1, 7)]]
    actual = torch.compile(function, backend=backend_with_pass(config, []))(*given)
    torch.testing.assert_close(actual, function(*given))


def test_generate_gives_the_same_logits_and_compiles_once(ao, config, device, monkeypatch):
    model = ao.freeze(transformers_model("qwen3").to(device, torch.bfloat16).eval())
    module, folds = importlib.import_module("archfit_ops.fusion.inductor.grouped_queries"), []
    monkeypatch.setattr(module, "_fold", lambda *a, fold=module._fold: folds.append(fold(*a)))
    config._compile_all_devices = True
    ids = tokens().to(device)
    mask = torch.ones_like(ids)
    mask[0, :2] = 0
    settings = {"attention_mask": mask, "max_new_tokens": 2, "do_sample": False}
    settings |= {"output_logits": True, "return_dict_in_generate": True}
    expected = model.generate(ids, **settings).logits[-1]
    for _ in range(2):
        actual = model.generate(
            ids, cache_implementation="static", compile_config=config, **settings
        ).logits[-1]
        assert relative_error(actual, expected) < 0.03
        assert len(folds) == model.config.num_hidden_layers


def test_a_second_model_with_other_heads_is_folded_too(config):
    """Dynamo then traces the number of heads as a symbol, and leaves arithmetic in the graph."""
    changed = []
    own = type(config)(backend=backend_with_pass(config, changed), mode=None)
    own._compile_all_devices = True
    for heads, length in (1, 4), (2, 6):
        ids = tokens()[:, :length]
        model = transformers_model("llama", num_key_value_heads=heads)
        model.generate(ids, max_new_tokens=2, cache_implementation="static", compile_config=own)
    assert changed == [True, True]
