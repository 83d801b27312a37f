"""Finds the layers that a model's raw input can reach, by reading the source of its `forward`.

The analysis follows every branch, and runs none of the model's code. A value is either raw, or
hidden: it has passed through a layer such as a Linear, or does not depend on the input. A module
counts as safe only if the source shows a call of it, and no call could give it raw input. So a
module is taken to get raw input whenever the code that calls it cannot be read.
"""

import ast
import contextlib
import inspect
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import fx, nn

from archfit_ops._compat.torch import child_dict
from archfit_ops.layers.forms import runs_own_forward
from archfit_ops.models.definitions import definition
from archfit_ops.models.kinds import kind_of
from archfit_ops.models.known_values import is_known_none, known_integer

Value = frozenset[Any]  # what an expression may hold: `_RAW`, modules, and their bound methods
_RAW = "raw"
_INPUT, _HIDDEN = Value({_RAW}), Value()
_LIBRARIES = {"transformers", "transformers_modules", "sentence_transformers", "diffusers"}
_LIBRARIES |= {"timm", "torchvision"}
_TORCH_BLOCKS = ("torch.nn.modules.transformer", "torch.nn.modules.activation")
# These layers, like Linears and convolutions, turn raw input into hidden values. A LayerNorm does
# not, since it leaves the features' relative sizes as they are.
_MAKE_HIDDEN = (nn.Embedding, nn.EmbeddingBag, nn.RNNBase, nn.RNNCellBase, nn.Bilinear)
_NORMS_BY_FEATURE = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
# An argument with one of these words in its name is taken not to hold raw features.
_NOT_FEATURES = {"mask", "embeds", "cache"}
# The results of these attributes and functions do not carry the magnitudes of their input.
_NO_VALUES = {"shape", "dtype", "device", "ndim", "size", "dim", "len", "softmax", "embedding"}
_NO_VALUES |= {"one_hot", "zeros_like", "ones_like", "randn_like", "new_zeros", "new_ones"}
_NO_VALUES |= {"eq", "ne", "gt", "ge", "lt", "le", "bool", "arange"}
# The results of these methods are raw only if the tensor that they are called on is.
_KEEP_VALUES = {"to", "type_as", "expand_as", "view_as", "masked_fill"}
# These functions yield a container's members in order.
_KEEP_ORDER = {"enumerate", "zip", "values", "items", "children", "named_children"}
_MOST_ITERATIONS = 256  # the most iterations for which a `range` loop is unrolled


def is_library_block(module: nn.Module) -> bool:
    """Whether the module's `forward` comes from a known library, and so is not analysed.

    Such a `forward` takes so many optional arguments that nearly everything would seem raw. A
    traced graph counts as a library block too, since its generated source cannot be found.
    """
    home = getattr(inspect.getattr_static(type(module), "forward"), "__module__", None) or ""
    is_known = home.partition(".")[0] in _LIBRARIES or home in _TORCH_BLOCKS
    return is_known or isinstance(module, fx.GraphModule)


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
    flow = _DataFlow()

    def enter(module: nn.Module) -> None:
        if module not in flow.called:
            flow.call(module, [], {"*": _INPUT})
        if module in flow.opened or module not in flow.called:
            for child in module.children():
                enter(child)

    enter(model)
    return flow.reached


class _DataFlow:
    """The state of the analysis of one model."""

    def __init__(self) -> None:
        self.reached: set[nn.Module] = set()
        self.called: set[nn.Module] = set()
        # The analysis has entered these modules, so each of their children is judged separately.
        self.opened: set[nn.Module] = set()
        self.raw_attributes: set[str] = set()
        self._results: dict[object, Value] = {}

    def call(self, callee: Any, args: Sequence[Value], named: Mapping[str, Value]) -> Value:
        """Analyses one call, and returns its result. `named["*"]` may go to any parameter."""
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
            for child in child_dict(callee).values():
                given = self.call(child, [given], {})
            return given
        if (forward.__module__ or "").startswith("torch."):
            return given
        return self._read(forward.__get__(callee), args, named)

    def _read(self, method: Any, args: Sequence[Value], named: Mapping[str, Value]) -> Value:
        """Analyses a method's source for these arguments, and returns its result."""
        key = method, *args, *named.items()
        if key in self._results:
            return self._results[key]
        # Storing this provisional result also ends a recursion.
        given = self._results[key] = _union([*args, *named.values()])
        if (found := definition(method.__func__)) is None:
            return given & _INPUT
        positional = [each.arg for each in (*found.args.posonlyargs, *found.args.args)]
        bound = dict(zip(positional[1:], args, strict=False)) | dict(named)
        names = {
            name: bound.get(name, bound.get("*", _HIDDEN))
            for name in (*positional, *(each.arg for each in found.args.kwonlyargs))
            if name in bound or _NOT_FEATURES.isdisjoint(name.split("_"))
        }
        names |= {each.arg: given for each in (found.args.vararg, found.args.kwarg) if each}
        body = _MethodCall(
            self, method, names | dict.fromkeys(positional[:1], Value({method.__self__}))
        )
        body.known = dict.fromkeys(positional[:1], method.__self__)
        body.run(found.body)
        self._results[key] = body.result
        return body.result


class _MethodCall:
    """Interprets the statements of one call of a method, and tracks what each variable may hold."""

    def __init__(self, flow: _DataFlow, method: Any, names: dict[str, Value]) -> None:
        self.flow, self.method, self.names, self.result = flow, method, names, _HIDDEN
        self.known: dict[str, Any] = {}  # the exact values of `self` and of loop counters

    def run(self, block: Iterable[ast.AST]) -> None:
        for node in block:
            match node:
                case ast.Assign([ast.Tuple(targets)], ast.Tuple(parts)) if _pair_up(targets, parts):
                    for target, found in zip(targets, list(map(self.value, parts)), strict=True):
                        self._assign(target, found)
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
                case _:  # the parts of any other statement may run any number of times
                    for part in [*ast.iter_child_nodes(node)] * (1 + isinstance(node, ast.While)):
                        self._either([part], [])

    def _either(self, first: Iterable[ast.AST], second: Iterable[ast.AST]) -> None:
        """Analyses two alternative branches, and merges what the variables may hold after them."""
        before = dict(self.names)
        self.run(first)
        after, self.names = self.names, before
        self.run(second)
        for name, value in after.items():
            self.names[name] = self.names.get(name, _HIDDEN) | value

    def _closure(self, node: ast.FunctionDef | ast.Lambda, given: Value = _INPUT) -> Value:
        """Analyses a nested function with `given` for every argument, and returns its result.

        The arguments are taken to be raw, unless the function is a lambda that is passed to a call.
        """
        own = [each.arg for each in ast.walk(node.args) if isinstance(each, ast.arg)]
        inner = _MethodCall(self.flow, self.method, self.names | dict.fromkeys(own, given))
        inner.run(node.body if isinstance(node.body, list) else [ast.Return(node.body)])
        return inner.result

    def _loop(self, target: ast.expr, source: ast.expr, body: Sequence[ast.AST]) -> None:
        skips = [isinstance(n, ast.Continue | ast.Break) for part in body for n in ast.walk(part)]
        if (
            isinstance(target, ast.Name)
            and not any(skips)
            and (iterations := self._iterations(source))
        ):
            for counter in iterations:
                self.names[target.id], self.known[target.id] = _HIDDEN, counter
                self.run(body)
            self.known.pop(target.id, None)
            return
        if not any(skips) and (zipped := self._zipped(target, source)):
            for iteration_members in zip(*zipped.values(), strict=False):
                for part, member in zip(zipped, iteration_members, strict=True):
                    self._assign(part, Value({member}))
                self.run(body)
            return
        found = self.value(source)
        rows = [list(child_dict(v).values()) for v in found if isinstance(v, _CONTAINERS)]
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

    def _iterations(self, source: ast.expr) -> range | None:
        match source:
            case ast.Call(ast.Name("range"), ends):
                with contextlib.suppress(LookupError, ValueError):
                    iterations = range(*(known_integer(end, self.known) for end in ends))
                    return None if iterations[_MOST_ITERATIONS:] else iterations
        return None

    def _zipped(self, target: ast.expr, source: ast.expr) -> dict[ast.expr, list[nn.Module]]:
        """Returns each target's members, if the loop zips nothing but lists of modules."""
        match target, source:
            case ast.Tuple(parts), ast.Call(ast.Name("zip"), lists) if _pair_up(parts, lists):
                values = list(map(self.value, lists))
                found = [each for value in values for each in value if len(value) == 1]
                rows = [
                    list(each) for each in found if type(each) in (nn.ModuleList, nn.Sequential)
                ]
                return dict(zip(parts, rows, strict=True)) if len(rows) == len(parts) else {}
        return {}

    def _assign(self, target: ast.expr, value: Value, keep: bool = False) -> None:
        match target:
            case ast.Name(name):
                self.known.pop(name, None)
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
                return _union(_item(each, index, self.known) for each in self.value(whole))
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
        if name in child_dict(owner):
            return Value({child_dict(owner)[name]} - {None})
        if name == "forward" or (isinstance(owner, _CONTAINERS) and name in _KEEP_ORDER):
            return Value({owner})
        if name in ("children", "named_children"):
            return Value({nn.Sequential(*owner.children())})
        found = inspect.getattr_static(owner, name, None)
        is_method = inspect.isfunction(found) and name not in vars(owner)
        is_readable = is_method and not is_library_block(owner)
        return Value({found.__get__(owner)}) if is_readable else _HIDDEN

    def _inherited(self, name: str) -> Value:
        """Returns the method that `super().<name>` refers to."""
        owner, function = self.method.__self__, self.method.__func__
        bases = type(owner).__mro__
        own = next((i for i, cls in enumerate(bases) if function in vars(cls).values()), -1)
        found = next((vars(cls)[name] for cls in bases[own + 1 :] if name in vars(cls)), None)
        return Value({found.__get__(owner)}) if inspect.isfunction(found) else _HIDDEN

    def _call(self, node: ast.Call) -> Value:
        name, receiver = _name_of(node.func), getattr(node.func, "value", None)
        # A method of None, such as that of a cache that is not set up, cannot be called.
        if receiver and is_known_none(receiver, self.known):
            return _HIDDEN
        is_super = isinstance(receiver, ast.Call) and _name_of(receiver.func) == "super"
        callees = self._inherited(name) if is_super else self.value(node.func)
        plain = {each: self.value(each) for each in node.args if not isinstance(each, ast.Lambda)}
        beside = _union([callees, *plain.values()])
        args = [
            self._closure(each, beside) if isinstance(each, ast.Lambda) else plain[each]
            for each in node.args
        ]
        named = {each.arg or "*": self.value(each.value) for each in node.keywords}
        given = _union([*args, *named.values()])
        if "*" in named or any(isinstance(each, ast.Starred) for each in node.args):
            args, named = [], {"*": given}
        if name in _KEEP_ORDER:
            return callees | given
        if name in ("append", "extend", "insert") and receiver:
            self._assign(receiver, given, keep=True)
            return _HIDDEN
        if name in ("checkpoint", "checkpoint_sequential") and args:
            callees, args = args[0], args[1 if name == "checkpoint" else 2 :]
        if callees - _INPUT:
            return _union(self.flow.call(each, args, named) for each in callees)
        if name == "scaled_dot_product_attention" and len(args) > 2:
            return args[2]
        if name == "dropout" and args:
            return args[0]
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


def _pair_up(targets: Sequence[ast.expr], values: Sequence[ast.expr]) -> bool:
    """Whether the targets and the values match one to one."""
    has_star = any(isinstance(part, ast.Starred) for part in (*targets, *values))
    return len(targets) == len(values) and not has_star


def _item(whole: Any, index: ast.expr, known: Mapping[str, Any]) -> Value:
    """Returns what `whole[index]` may hold."""
    if not isinstance(whole, _CONTAINERS):
        return Value({whole})
    members = list(child_dict(whole).values())
    # A slice in a branch that never runs may have a step of 0, which raises ValueError.
    with contextlib.suppress(LookupError, ValueError):
        match index:
            case ast.Constant(str(name)):
                return Value({child_dict(whole)[name]})
            case ast.Slice(lower, upper, step):
                ends: list[Any] = [
                    end and known_integer(end, known) for end in (lower, upper, step)
                ]
                return Value({nn.Sequential(*members[slice(*ends)])})
        return Value({members[known_integer(index, known)]})
    return Value(whole.children())  # the index is not known, so any member may be meant
