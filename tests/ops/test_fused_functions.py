"""Activations fuse wherever a `forward` applies them to a Linear, and nothing else changes."""

import ast
import contextlib
import copy
import importlib.util
import random
import sys
import traceback
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional as F  # noqa: N812

from support.copies import pickled
from support.fusion import assert_agree, both, operators_in, spoil

WIDTH = 64
STEPS = {"finished_linear": 1, "quantize_linear": 1, "activation_quantize": 1, "linear": 1}


@pytest.fixture(autouse=True)
def _inference():
    with torch.no_grad():
        yield


def rows(device="cpu"):
    return torch.randn(5, WIDTH, device=device, dtype=torch.bfloat16)


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.act, self.function, self.norm = nn.SiLU(inplace=True), F.gelu, nn.LayerNorm(WIDTH)

    def forward(self, x):
        return x.flip(0)


class Loop(Layers):
    def forward(self, x):
        for layer in self.layers:
            x = torch.relu(layer(x))
        return x


class Last(Layers):
    def forward(self, x):
        return torch.relu(self.layers[-1](x))


class AllButLast(Layers):
    def forward(self, x):
        for layer in self.layers[:-1]:
            x = F.relu(layer(x))
        last = self.layers[-1]
        return last(x)


class Pairs(Layers):
    def __init__(self):
        super().__init__()
        self.downs = copy.deepcopy(self.layers)

    def forward(self, x):
        for index, (up, down) in enumerate(zip(self.layers[1:], self.downs, strict=False)):
            x = index + down(F.gelu(up(x)))
        return x


class OneVariable(Pairs):
    def forward(self, x):
        for layer in reversed(self.layers):
            x = F.relu(layer(x))
        for layer in self.downs[3:]:
            x = F.silu(layer(x))
        for layer in self.downs:
            x = layer(x)
        return x


class Steps(Layers):
    def forward(self, x):
        x = self.a(x)
        x = F.gelu(x, approximate="tanh")
        return self.layers[-1](F.relu(self.b(x)))


class Gated(Layers):
    def forward(self, x):
        x = self.c(F.silu(self.a(x)) * self.b(x))
        return self.layers[0](self.act(self.layers[1](x)) * self.layers[2](x))


class Siblings(Layers):
    def forward(self, x):
        return self.a(x) * self.function(self.b(x)) + F.relu(self.c(x), inplace=True)


class Normalized(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.mlp = nn.LayerNorm(WIDTH), Steps()

    def forward(self, x):
        return self.mlp(self.norm(x))


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (Loop, {"quantize_rotated": 3, "finished_linear": 3}),
        (Steps, {**STEPS, "quantize_rotated": 1}),
        (
            Gated,
            {"quantize_rotated": 2, "sibling_linears": 2, "activation_quantize": 2, "linear": 2},
        ),
        (Siblings, {"quantize_rotated": 2, "sibling_linears": 1, "finished_linear": 1}),
        (Normalized, {**STEPS, "norm_quantize": 1}),
    ],
)
def test_they_fuse_as_people_write_them(ao, device, make, expected):
    (fused, unfused), x = both(ao, make(), device), rows(device)
    actual, operators = operators_in(lambda: fused(x))
    assert operators == expected
    assert_agree(actual, unfused(x))
    for twin in copy.deepcopy(fused), pickled(fused):
        assert operators_in(lambda twin=twin: twin(x))[1] == expected
    assert any("activations fused" in text for text in ao.conversion_report(fused).fused.values())


class SlicesThatNeverRun(Layers):
    def __init__(self):
        super().__init__()
        self.every = 0

    def forward(self, x):
        if x.dim() == 0:
            for layer in self.layers[:: self.every]:
                x = F.relu(layer(x))
            for layer in self.layers[::0]:
                x = F.relu(layer(x))
            for layer in self.layers[0.5:]:
                x = F.relu(layer(x))
        return F.relu(self.a(x))


def test_a_slice_that_would_raise_does_not_stop_freezing(ao):
    fused, separate = both(ao, SlicesThatNeverRun())
    assert_agree(fused(x := rows()), separate(x))
    # Without `include`, freeze also follows the input through the slices, and reaches `a`.
    assert "a" in ao.conversion_report(ao.freeze(SlicesThatNeverRun())).left


def test_the_report_says_when_they_cannot_fuse(ao):
    fused, _ = both(ao, Gated())
    hook = fused.b.register_forward_hook(spoil)
    assert "its b is in float" in ao.conversion_report(fused).unfused[""]
    hook.remove()
    assert "it is torch.float32" in ao.conversion_report(fused.float()).unfused[""]


@pytest.mark.parametrize(
    ("make", "hooked", "blocked", "others_fuse"),
    [
        (Last, "layers.2", True, False),
        (Last, "layers.0", False, True),
        (Loop, "layers.1", True, True),
        (AllButLast, "layers.2", False, True),
        (AllButLast, "layers.1", True, True),
        (Pairs, "layers.0", False, True),
        (Pairs, "layers.1", True, True),
        (Pairs, "downs.0", True, True),
        (OneVariable, "layers.0", True, True),
        (OneVariable, "downs.0", False, True),
        (Steps, "layers.2", True, True),
        (Steps, "layers.1", False, True),
        (Siblings, "c", True, True),
    ],
)
def test_the_report_judges_each_expression_by_its_own_layers(
    ao, make, hooked, blocked, others_fuse
):
    fused, _ = both(ao, make())
    before = operators_in(lambda: fused(rows()))[1]
    fused.get_submodule(hooked).register_forward_hook(spoil)
    after = operators_in(lambda: fused(rows()))[1]
    reason = ao.conversion_report(fused).unfused.get("", "")
    assert reason.startswith(f"its {hooked} is in float") == (after != before) == blocked
    assert bool(reason) == blocked
    assert reason.endswith("its other steps are fused") == (blocked and others_fuse)
    assert (
        bool({"finished_linear", "sibling_linears", "activation_quantize"} & {*after})
        == others_fuse
    )


def test_keywords_may_have_any_name(ao):
    class Named(Layers):
        def forward(self, module, original):
            return F.relu(self.a(module)) + original

    (fused, unfused), x = both(ao, Named()), rows()
    assert_agree(fused(module=x, original=x), unfused(x, x))


def test_a_hook_may_replace_the_activation_that_follows(ao):
    class Swapped(Layers):
        def forward(self, x):
            x = self.a(x)
            x = self.act(x)
            return x + 1

    models, x = both(ao, Swapped()), rows()
    for model in models:
        model.a.register_forward_hook(lambda *_, model=model: setattr(model, "act", nn.Tanh()))
    assert_agree(*(model(x) for model in models))


def test_reading_a_forward_loads_no_lazy_module(ao, monkeypatch, tmp_path):
    (tmp_path / "lazy.py").write_text("raise ImportError('it was loaded')")
    spec = importlib.util.spec_from_file_location("lazy", tmp_path / "lazy.py")
    spec.loader = importlib.util.LazyLoader(spec.loader)
    model = cell_of(
        "class Cell(Layers):\n  def forward(self, x): return self.act(self.a(x))", tmp_path
    )
    monkeypatch.setitem(sys.modules, "lazy", lazy := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(lazy)
    assert "" in ao.conversion_report(both(ao, model)[0]).fused


def test_what_only_looks_like_them_is_not_called_fused(ao):
    class Lookalikes(Layers):
        def gelu(self, x):
            return x.tanh()

        def forward(self, x):
            for norm in [self.norm]:
                x = F.relu(norm(x))
            return self.gelu(self.a(x))

    assert not ao.conversion_report(both(ao, Lookalikes())[0]).fused.get("")


def test_a_product_that_was_computed_ahead_is_never_stale(ao):
    class Twice(Layers):
        def forward(self, x):
            x = x.clone()
            r = self.a(x)
            y = self.c(F.silu(self.b(x)) * self.layers[1](x))
            x += r + y
            return self.layers[0](x)

    model = Twice()
    model.layers[0] = model.b
    (fused, unfused), x = both(ao, model), rows()
    assert_agree(fused(x), unfused(x))


def test_an_error_that_is_caught_leaves_the_same_variables(ao):
    class Forgiving(Layers):
        def forward(self, x):
            with contextlib.suppress(TypeError):
                x = self.a(x)
                x = self.function(x, inplace=True)
            return x

    (fused, unfused), x = both(ao, Forgiving()), rows()
    assert_agree(fused(x), unfused(x))


def test_layers_that_refer_to_their_owner_can_be_copied(ao):
    fused, _ = both(ao, Loop())
    fused.layers[0].owners = [fused]
    (twin,), x = copy.deepcopy(fused.layers)[0].owners, rows()
    assert_agree(twin(x), fused(x))


def test_a_dead_proxy_is_no_obstacle(ao):
    model = Loop().bfloat16().eval()
    vars(model)["trainer"] = weakref.proxy(set())
    assert "" in ao.conversion_report(ao.freeze(model, include="*")).fused


def cell_of(text, folder):
    (path := folder / "cell.py").write_text(text)
    names = {"Layers": Layers, "__name__": __name__}
    for statement in ast.parse(text).body:
        exec(compile(ast.Module([statement], []), str(path), "exec"), names)
    return names["Cell"]()


@pytest.fixture
def usual_recursion_limit():
    """Inductor raises the limit for the whole process, and a deeper function would then fuse."""
    earlier = sys.getrecursionlimit()
    sys.setrecursionlimit(1000)
    yield
    sys.setrecursionlimit(earlier)


@pytest.mark.usefixtures("usual_recursion_limit")
@pytest.mark.parametrize(("branches", "fuses"), [(0, True), (400, False)])
def test_a_notebooks_cell_fuses_unless_it_nests_too_deeply(ao, tmp_path, branches, fuses):
    lines = ["import torch", "class Cell(Layers):", "  def forward(self, x):", "# at the margin"]
    lines += ["    if x is None: pass", *["    elif x is None: pass"] * branches]
    lines += ["    return torch.relu(self.a(x))"]
    (fused, unfused), x = both(ao, cell_of("\n".join(lines), tmp_path)), rows()
    actual, operators = operators_in(lambda: fused(x))
    assert operators["finished_linear"] == fuses
    assert_agree(actual, unfused(x))


def test_closures_defaults_private_names_and_super_still_work(ao):
    factor = 2

    class Local(Layers):
        __shift = 3

        def forward(self, x, scale=5, *, offset=7, **rest):
            assert_empty(rest)
            return F.relu(self.a(super().forward(x))) * factor * scale + self.__shift + offset

    def assert_empty(rest):
        assert not rest

    (fused, unfused), x = both(ao, Local()), rows()
    factor = 4
    actual, operators = operators_in(lambda: fused(x))
    assert operators["finished_linear"] == 1
    assert_agree(actual, unfused(x))
    assert_agree(fused(x=x, offset=1), unfused(x=x, offset=1))


def test_later_patches_take_effect(ao, monkeypatch):
    (fused, unfused), x = both(ao, Loop()), rows()
    monkeypatch.setattr(torch, "relu", torch.tanh)
    assert_agree(fused(x), unfused(x))
    monkeypatch.setattr(Loop.forward, "__code__", Steps.forward.__code__)
    assert_agree(fused(x), unfused(x))
    assert_agree(copy.deepcopy(fused)(x), unfused(x))
    monkeypatch.setattr(Loop, "forward", Layers.forward)
    assert fused(x).equal(x.flip(0))


def test_an_error_names_the_users_line(ao):
    fused, _ = both(ao, Steps())
    with pytest.raises(ValueError, match="must be") as raised:
        fused(rows()[:, :32])
    assert "x = self.a(x)" in "".join(traceback.format_tb(raised.tb))


def test_gradients_that_forward_turns_on_are_kept(ao):
    class Slope(Layers):
        def forward(self, x):
            with torch.enable_grad():
                x = x.clone().requires_grad_()
                return torch.autograd.grad(F.gelu(self.a(x)).sum(), x)[0]

    (fused, unfused), x = both(ao, Slope()), rows()
    assert_agree(fused(x), unfused(x))


def test_it_compiles(ao):
    (fused, unfused), x = both(ao, Loop()), rows()
    assert_agree(torch.compile(fused, backend="aot_eager", fullgraph=True)(x), unfused(x))


def random_forward(draw):
    def name():
        return draw.choice("xxy")

    def linear(inner):
        layer = draw.choice(["self.a", "self.b", "self.c", "self.layers[1]", "layer", "self.norm"])
        return f"{layer}({inner})"

    def act(inner):
        forms = ["F.relu({}, inplace=True)", "F.relu({}, True)", "F.silu({})", "self.act({})"]
        return draw.choice([*forms, "self.function({})", "torch.tanh({})"]).format(inner)

    def gated():
        factors = [act(linear(name())), linear(name())]
        return linear(" * ".join(draw.sample(factors, 2)))

    expressions = [
        *(lambda: linear(name()), lambda: act(name())) * 2,
        lambda: act(linear(name())),
        lambda: linear(act(linear(name()))),
        gated,
    ]
    lines = [f"{name()} = {draw.choice(expressions)()}" for _ in range(6)]
    lines.insert(draw.randrange(1, 6), draw.choice(["kept.append(x)", "x.mul_(2)", "pass"]))
    start = "y = x + 1; layer = (self.layers[0], torch.neg)[len(x) % 2]"
    return "\n        ".join([start, *lines, "kept.append(y)", f"return {act('x')}"])


def test_random_code_and_hooks_change_nothing(ao, tmp_path):
    header = "class Drawn(Layers):\n    def forward(self, x, kept):\n        "
    fusions = 0
    for seed in range(150):
        path = tmp_path / f"drawn_{seed}.py"  # freezing parses the whole file of each class
        path.write_text(header + random_forward(random.Random(seed)))
        spec = importlib.util.spec_from_file_location(path.stem, path)
        vars(drawn := importlib.util.module_from_spec(spec)).update(Layers=Layers, F=F, torch=torch)
        spec.loader.exec_module(drawn)
        draw, seen = random.Random(seed), []
        hooked, change = draw.choice(["a", "b", "act", "layers.0"]), draw.randrange(4)
        x = rows()[: draw.choice([4, 5])]
        for model in both(ao, drawn.Drawn()):
            kept, child = [x.clone()], model.get_submodule(hooked)
            if change == 0:
                child.register_forward_hook(lambda *call, kept=kept: kept.append(call[2]))
            elif change == 1:
                child.register_forward_pre_hook(spoil)
            y, operators = operators_in(lambda model=model, kept=kept: model(kept[0], kept))
            fusions += operators["finished_linear"] + operators["activation_quantize"]
            seen.append([y, *kept])
        assert all(a.equal(b) for a, b in zip(*seen, strict=True)), seed
    assert fusions > 100
