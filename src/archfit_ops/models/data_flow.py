"""Follows a model's arguments through the source of its `forward`, along every branch.

None of the model's code runs. A module is cleared only where the source shows a call of it, and no
call that could give it raw input. So whatever cannot be read is taken to get raw input.
"""

import ast
import inspect
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import nn

from archfit_ops.layers.forms import runs_own_forward
from archfit_ops.models.definitions import definition
from archfit_ops.models.kinds import kind_of

Value = frozenset[Any]  # what an expression may hold: `_RAW`, modules, and their bound methods
_RAW = "raw"
_INPUT, _HIDDEN = Value({_RAW}), Value()
_LIBRARIES = {"transformers", "transformers_modules", "sentence_transformers", "diffusers"}
_LIBRARIES |= {"timm", "torchvision"}
_TORCH_BLOCKS = ("torch.nn.modules.transformer", "torch.nn.modules.activation")
# A LayerNorm is not among these, since it leaves the features' relative sizes as they are.
_MAKE_HIDDEN = (nn.Embedding, nn.EmbeddingBag, nn.RNNBase, nn.RNNCellBase, nn.Bilinear)
_NORMS_BY_FEATURE = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
_NOT_FEATURES = {"mask", "embeds", "cache"}  # words in an argument's name
_NO_VALUES = {"shape", "dtype", "device", "ndim", "size", "dim", "len", "softmax", "embedding"}
_NO_VALUES |= {"one_hot", "zeros_like", "ones_like", "randn_like", "new_zeros", "new_ones"}
_KEEP_VALUES = {"to", "type_as", "expand_as", "view_as", "masked_fill"}
_KEEP_ORDER = {"enumerate", "zip", "values", "items", "children", "named_children"}


def is_library_block(module: nn.Module) -> bool:
    """Their `forward` takes so many optional arguments that nearly everything would seem raw."""
    home = getattr(inspect.getattr_static(type(module), "forward"), "__module__", None) or ""
    return home.partition(".")[0] in _LIBRARIES or home in _TORCH_BLOCKS


def _makes_hidden(module: nn.Module) -> bool:
    kind = kind_of(module)
    is_product = bool(kind and kind.frozen) or hasattr(module, "transposed")  # any convolution
    return is_product or isinstance(module, _MAKE_HIDDEN + _NORMS_BY_FEATURE)


def _union(values: Iterable[Value]) -> Value:
    return _HIDDEN.union(*values)


def _members(value: Value) -> Value:
    return _union(Value(v.children() if isinstance(v, _CONTAINERS) else [v]) for v in value)


def reached_by_input(model: nn.Module) -> set[nn.Module]:
    """Returns the layers and the library blocks that may be called with raw input."""
    flow = _Flow()

    def enter(module: nn.Module) -> None:
        if module not in flow.called:
            flow.call(module, [], {"*": _INPUT})
        if module in flow.opened or module not in flow.called:
            for child in module.children():
                enter(child)

    enter(model)
    return flow.reached


class _Flow:
    def __init__(self) -> None:
        self.reached: set[nn.Module] = set()
        self.called: set[nn.Module] = set()
        self.opened: set[nn.Module] = set()  # each child of these needs its own evidence
        self.raw_attributes: set[str] = set()
        self._results: dict[object, Value] = {}

    def call(self, callee: Any, args: Sequence[Value], named: Mapping[str, Value]) -> Value:
        """The entry "*" of `named` may go to any parameter."""
        given = _union([*args, *named.values()]) & _INPUT
        if inspect.ismethod(callee):
            return self._read(callee, args, named)
        if not isinstance(callee, nn.Module):
            return given | _INPUT
        self.called.add(callee)
        if not given:
            return _HIDDEN
        base = dict(callee.named_children()).get("base_layer")
        if base is not None:  # an adapter gives its input to the layer that it wraps
            return self.call(base, args, named)
        if _makes_hidden(callee) or is_library_block(callee):
            self.reached.add(callee)
            return _HIDDEN if any(map(_makes_hidden, callee.modules())) else given
        self.opened.add(callee)
        forward = inspect.getattr_static(type(callee), "forward")
        if not inspect.isfunction(forward) or not runs_own_forward(callee):
            return given
        if forward is nn.Sequential.forward:
            for child in callee._modules.values():
                given = self.call(child, [given], {})
            return given
        if forward.__module__.startswith("torch."):
            return given
        return self._read(forward.__get__(callee), args, named)

    def _read(self, method: Any, args: Sequence[Value], named: Mapping[str, Value]) -> Value:
        key = method, *args, *named.items()
        if key in self._results:
            return self._results[key]
        given = self._results[key] = _union([*args, *named.values()])  # also ends a recursion
        if (found := definition(method.__func__)) is None:
            return given & _INPUT
        positional = [each.arg for each in (*found.args.posonlyargs, *found.args.args)]
        bound = dict(zip(positional[1:], args, strict=False)) | dict(named)
        names = {
            name: bound.get(name, bound.get("*", _HIDDEN))
            for name in (*positional, *(each.arg for each in found.args.kwonlyargs))
            if _NOT_FEATURES.isdisjoint(name.split("_"))
        }
        names |= {each.arg: given for each in (found.args.vararg, found.args.kwarg) if each}
        body = _Body(self, method, names | dict.fromkeys(positional[:1], Value({method.__self__})))
        body.run(found.body)
        self._results[key] = body.result
        return body.result


class _Body:
    """One call of a method."""

    def __init__(self, flow: _Flow, method: Any, names: dict[str, Value]) -> None:
        self.flow, self.method, self.names, self.result = flow, method, names, _HIDDEN

    def run(self, block: Iterable[ast.AST]) -> None:
        for node in block:
            match node:
                case ast.Assign(targets, value):
                    found = self.value(value)
                    for target in targets:
                        self._assign(target, found)
                case ast.AnnAssign(target, _, ast.expr() as value):
                    self._assign(target, self.value(value))
                case ast.AugAssign(target, _, value):
                    self._assign(target, self.value(value), keep=True)
                case ast.Return(ast.expr() as value):
                    self.result |= self.value(value)
                case ast.If(test, body, orelse):
                    self.value(test)
                    self._either(body, orelse)
                case ast.For(target, source, body, orelse):
                    self._loop(target, source, body)
                    self._either(orelse, [])
                case ast.With(_, body):
                    self.run(body)
                case ast.expr():
                    self.value(node)
                case ast.FunctionDef(name):
                    self.names[name] = self._closure(node)
                case ast.MatchAs(_, str(name)):
                    self.names[name] = _INPUT
                case _:  # its parts may run any number of times
                    for part in [*ast.iter_child_nodes(node)] * (1 + isinstance(node, ast.While)):
                        self._either([part], [])

    def _either(self, first: Iterable[ast.AST], second: Iterable[ast.AST]) -> None:
        before = dict(self.names)
        self.run(first)
        after, self.names = self.names, before
        self.run(second)
        for name, value in after.items():
            self.names[name] = self.names.get(name, _HIDDEN) | value

    def _closure(self, node: ast.FunctionDef | ast.Lambda) -> Value:
        """Nothing says what it is called with, nor when."""
        own = [each.arg for each in ast.walk(node.args) if isinstance(each, ast.arg)]
        inner = _Body(self.flow, self.method, self.names | dict.fromkeys(own, _INPUT))
        inner.run(node.body if isinstance(node.body, list) else [ast.Return(node.body)])
        return inner.result

    def _loop(self, target: ast.expr, source: ast.expr, body: Sequence[ast.AST]) -> None:
        found = self.value(source)
        rows = [list(v._modules.values()) for v in found if isinstance(v, _CONTAINERS)]
        skips = (isinstance(n, ast.Continue | ast.Break) for part in body for n in ast.walk(part))
        calls = [node.func for node in ast.walk(source) if isinstance(node, ast.Call)]
        others = Value(v for v in found if not isinstance(v, _CONTAINERS))
        if rows and not any(skips) and _KEEP_ORDER.issuperset(map(_name_of, calls)):
            for members in zip(*rows, strict=False):
                self._assign(target, others | Value(members))
                self.run(body)
            return
        for _ in range(2):
            self._assign(target, _members(found), keep=True)
            self._either(body, [])

    def _assign(self, target: ast.expr, value: Value, keep: bool = False) -> None:
        match target:
            case ast.Name(name):
                self.names[name] = value | self.names.get(name, _HIDDEN) if keep else value
            case ast.Tuple(parts) | ast.List(parts):
                for part in parts:
                    self._assign(part, value, keep)
            case ast.Subscript(whole) | ast.Starred(whole):
                self._assign(whole, value, keep=True)
            case ast.Attribute(_, name) if _RAW in value:
                self.flow.raw_attributes.add(name)

    def value(self, node: ast.AST) -> Value:
        match node:
            case ast.Name(name):
                return self.names.get(name, _HIDDEN)
            case ast.Attribute(owner, name):
                found = _union(self._attribute(each, name) for each in self.value(owner))
                return found | _INPUT if name in self.flow.raw_attributes else found
            case ast.Subscript(whole, index):
                self.value(index)
                return _union(_item(each, index) for each in self.value(whole))
            case ast.Call():
                return self._call(node)
            case ast.Lambda():
                return self._closure(node)
            case ast.NamedExpr(target, value):
                self._assign(target, self.value(value), keep=True)
                return self.value(target)
        for loop in getattr(node, "generators", ()):
            self._assign(loop.target, _members(self.value(loop.iter)), keep=True)
        parts = [part for part in ast.iter_child_nodes(node) if isinstance(part, ast.expr)]
        found = _union(map(self.value, parts))
        return _HIDDEN if isinstance(node, ast.Compare) else found

    def _attribute(self, owner: Any, name: str) -> Value:
        if not isinstance(owner, nn.Module):
            return _HIDDEN if name in _NO_VALUES else Value({owner})
        if name in owner._modules:
            return Value({owner._modules[name]} - {None})
        if name == "forward" or (isinstance(owner, _CONTAINERS) and name in _KEEP_ORDER):
            return Value({owner})
        if name in ("children", "named_children"):
            return Value({nn.Sequential(*owner.children())})
        found = inspect.getattr_static(owner, name, None)
        is_method = inspect.isfunction(found) and name not in vars(owner)
        is_readable = is_method and not is_library_block(owner)
        return Value({found.__get__(owner)}) if is_readable else _HIDDEN

    def _inherited(self, name: str) -> Value:
        owner, function = self.method.__self__, self.method.__func__
        bases = type(owner).__mro__
        own = next((i for i, cls in enumerate(bases) if function in vars(cls).values()), -1)
        found = next((vars(cls)[name] for cls in bases[own + 1 :] if name in vars(cls)), None)
        return Value({found.__get__(owner)}) if inspect.isfunction(found) else _HIDDEN

    def _call(self, node: ast.Call) -> Value:
        name, receiver = _name_of(node.func), getattr(node.func, "value", None)
        is_super = isinstance(receiver, ast.Call) and _name_of(receiver.func) == "super"
        callees = self._inherited(name) if is_super else self.value(node.func)
        args = list(map(self.value, node.args))
        named = {each.arg or "*": self.value(each.value) for each in node.keywords}
        given = _union([*args, *named.values()])
        if "*" in named or any(isinstance(each, ast.Starred) for each in node.args):
            args, named = [], {"*": given}
        if name in _KEEP_ORDER:
            return callees | given
        if name in ("append", "extend", "insert") and receiver:
            self._assign(receiver, given, keep=True)
            return _HIDDEN
        if name == "checkpoint" and args:
            callees, args = args[0], args[1:]
        if callees - _INPUT:
            return _union(self.flow.call(each, args, named) for each in callees)
        if name == "scaled_dot_product_attention" and len(args) > 2:
            return args[2]
        if name in _NO_VALUES or name in _KEEP_VALUES:
            return callees
        if _RAW in given:  # an unknown function may call a module that it is given
            for each in _members(given) - {_RAW, self.method.__self__}:
                self.flow.call(each, [], {"*": _INPUT})
        if receiver and (name.endswith("_") or name == "update"):
            self._assign(receiver, given, keep=True)
        return callees | given


def _name_of(function: ast.expr) -> str:
    return str(getattr(function, "attr", getattr(function, "id", "")))


def _item(whole: Any, index: ast.expr) -> Value:
    if not isinstance(whole, _CONTAINERS):
        return Value({whole})
    try:
        if not isinstance(index, ast.Slice):
            return Value({whole[ast.literal_eval(index)]})
        bounds = index.lower, index.upper, index.step
        ends: list[Any] = [end and ast.literal_eval(end) for end in bounds]
        return Value({nn.Sequential(*list(whole._modules.values())[slice(*ends)])})
    except (ValueError, LookupError, TypeError):  # it is not a constant, so any member may be meant
        return Value(whole.children())
