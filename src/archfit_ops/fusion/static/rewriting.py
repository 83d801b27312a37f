"""Turns a traced graph and its plan into a function of (modules, image) that calls `steps`.

The function returns the module's result, and each sample's largest magnitude in the image.
"""

import math
import operator
from collections import Counter
from typing import Any

from torch import fx, nn

from archfit_ops._compat.torch import TRACEABLE_ASSERT
from archfit_ops.fusion.static import patterns, steps
from archfit_ops.fusion.static.planning import Plan, Unit
from archfit_ops.fusion.static.rehearsal import is_library_layer
from archfit_ops.layers.conv import FROZEN_CONV2D, INT8_CONV2D
from archfit_ops.layers.forms import form_of
from archfit_ops.layers.frozen import is_frozen

# These read or rearrange, and so are not worth reporting as work that is left in float.
_NO_WORK = {"getitem", "getattr", "size", "dim", "reshape", "flatten", "Flatten", "permute", "eq"}
_NO_WORK |= {"contiguous", "transpose", "unsqueeze", "squeeze", "OrderedDict"}
_NO_WORK |= {TRACEABLE_ASSERT.__name__}
_KEEP_NAN = (_NO_WORK - {"eq"}) | {"dropout", "softmax", "log_softmax", "sub", "truediv", "float"}
_NO_VALUES = {"size", "dim", "shape", "ndim", "dtype", "device"}
_INT8_CONVS = (INT8_CONV2D, FROZEN_CONV2D)


def _name_of(target: object) -> str:
    return getattr(target, "__name__", str(target))


class Rewriter:
    def __init__(
        self,
        traced: fx.Graph,
        plan: Plan,
        root: nn.Module,
        paths: list[str],
        ranged: fx.Node | None,
    ) -> None:
        """`paths` names the modules that the function will be given, in order.

        It returns the peaks of `ranged`, if that is given, in place of the image's.
        """
        self.ranged = ranged
        self.plan, self.root, self.paths = plan, root, paths
        self.graph = fx.Graph()
        self.in_float = Counter[str]()  # what runs as it did, by name
        self.floats: dict[fx.Node, Any] = {}
        self.integers: dict[fx.Node, Any] = {}
        self.modules, self.image = self.graph.placeholder("modules"), self.graph.placeholder("x")
        self.channels_last = self._usual_layout()
        self.image_peaks = self.returned_peaks = self._step(steps.peaks_of, self.image)
        self.peaks: list[fx.Node] = []
        self.lost_nan: set[fx.Node] = set()  # the values that come from int8 ones
        watched = self._sources_of_nan(traced)
        feed_int8 = set(plan.scales)
        for node in reversed(traced.nodes):
            feed_int8.update(node.all_input_nodes if node in feed_int8 else ())
        for node in traced.nodes:
            self._follow_nan(node, is_last_part=node not in feed_int8)
            if unit := plan.units.get(node):
                self._add_unit(unit, node)
            elif node in plan.moves_int8:
                self.integers[node] = self._copy(node, self.integers)
            else:
                self.floats[node] = self._copy(node, self.floats)
                if node in watched and node.op == "placeholder":
                    self.peaks.append(self.image_peaks)
                elif node in watched:
                    self.peaks.append(self._step(steps.peaks_of, self.floats[node]))
                self._quantize_if_needed(node)
            if node == ranged and node.op != "placeholder":
                self.returned_peaks = self._step(steps.peaks_of, self.floats[node])

    def _sources_of_nan(self, traced: fx.Graph) -> set[fx.Node]:
        """Returns the values where a NaN can enter on its way to int8, which cannot hold one."""
        reaches_int8, sources = set(self.plan.scales), set()
        for node in reversed(traced.nodes):
            if node not in reaches_int8:
                continue
            if node in self.plan.units or patterns.only_passes_nan_on(node, self.root):
                reaches_int8.update(node.all_input_nodes)
            else:
                sources.add(node)
        return sources

    def _follow_nan(self, node: fx.Node, is_last_part: bool) -> None:
        """Puts NaN back before a step such as argmax, whose result could not take it later."""
        lost = [value for value in node.all_input_nodes if value in self.lost_nan]
        name = str(node.args[1] if node.target is getattr else _name_of(node.target))
        if (unit := self.plan.units.get(node)) and unit.is_static:
            self.lost_nan.add(node)
        elif not lost or name in _NO_VALUES or node.op == "output":
            return
        elif unit or not is_last_part or self._keeps_nan(node):
            self.lost_nan.add(node)
        else:
            for value in lost:
                self.floats[value] = self._step(
                    steps.with_nan_restored, self.floats[value], self.peaks
                )
                self.lost_nan.remove(value)

    def _keeps_nan(self, node: fx.Node) -> bool:
        """A step that writes in place counts too, since it must not be given a copy."""
        if node.op == "call_module":
            return is_library_layer(self.root.get_submodule(str(node.target)))
        name = _name_of(node.target)
        writes = name.endswith(("_", "_assign", "setitem")) or "out" in node.kwargs
        return writes or name in _KEEP_NAN or patterns.only_passes_nan_on(node, self.root)

    def _step(self, function: Any, *args: Any, **kwargs: Any) -> fx.Node:
        return self.graph.call_function(function, args, kwargs)

    def _module(self, path: str | None) -> fx.Node | None:
        if path is None:
            return None
        return self._step(operator.getitem, self.modules, self.paths.index(path))

    def _scale(self, value: fx.Node | None) -> fx.Node | None:
        if value not in self.plan.scales:
            return None
        path, name = min(self.plan.scales[value])
        return self._step(steps.buffer, self._module(path), name)

    def _usual_layout(self) -> Any:
        """Read off the largest filter, since a 1 x 1 filter has both layouts at once."""
        static = [str(unit.conv) for unit in self.plan.units.values() if unit.is_static]
        if not static:
            return False
        convs: dict[str, Any] = {path: self.root.get_submodule(path) for path in static}
        path = max(static, key=lambda path: math.prod(convs[path].kernel_size))
        return self._step(steps.usual_layout_is_channels_last, self.image, self._module(path))

    def _quantize_if_needed(self, node: fx.Node) -> None:
        if node in self.plan.scales:
            self.integers[node] = self._step(steps.quantize, self.floats[node], self._scale(node))

    def _restored(self, value: fx.Node) -> fx.Node:
        return self._step(steps.in_usual_layout, self.floats[value], self.channels_last)

    def _marked(self, value: fx.Node) -> fx.Node:
        return self._step(steps.with_nan_restored, self._restored(value), self.peaks)

    def _copy(self, node: fx.Node, values: dict[fx.Node, Any]) -> Any:
        if node.op == "placeholder":
            return self.image
        if node.op == "output":
            result = fx.map_arg(node.args[0], self._marked)
            return self.graph.output((result, self.returned_peaks))
        if node.op == "get_attr":
            value = self._module("")
            for name in str(node.target).split("."):
                value = self._step(getattr, value, name)
            return value
        if window := patterns.max_pool(node, self.root):
            return self._step(steps.max_pool, values[patterns.source(node)], *window)

        layer = self.root.get_submodule(str(node.target)) if node.op == "call_module" else None
        name = _name_of(node.target if layer is None else type(layer))
        if values is self.floats and name not in _NO_WORK and not is_frozen(layer):
            self.in_float[name] += 1
        if layer is None:
            return self.graph.node_copy(node, values.__getitem__)
        read = values.__getitem__ if is_library_layer(layer) else self._restored
        args, kwargs = fx.map_arg(node.args, read), fx.map_arg(node.kwargs, read)
        return self._step(steps.call, self._module(str(node.target)), *args, **kwargs)

    def _add_unit(self, unit: Unit, node: fx.Node) -> None:
        """Each input is read where the original read it, since a later node may overwrite it."""
        head, result = unit.nodes[0], unit.nodes[-1]
        if node is head and not unit.is_static:
            self.floats[head] = self._float_head(unit)
        if node is not (unit.addition or head):
            return

        keep, out_scale = result in self.plan.in_float or result is self.ranged, self._scale(result)
        residual = residual_scale = bias = None
        if unit.residual is not None:
            residual = (self.integers if unit.is_static else self.floats)[unit.residual]
            residual_scale = self._scale(unit.residual) if unit.is_static else None
        after = self._module(unit.norm), residual, residual_scale, unit.activation, out_scale
        if unit.is_static:
            source = patterns.source(head)
            operands = self._module(unit.conv), self.integers[source], self._scale(source)
            if out_scale is not None and not keep:
                self.integers[result] = self._step(steps.conv_to_int8, *operands, *after)
                return
            self.floats[head] = self._step(steps.conv_to_float, *operands)
        elif self._defers_bias(unit):
            bias = self._step(getattr, self._module(unit.conv), "bias")
        if unit.conv is None or result is not head or out_scale is not None:
            both = self._step(steps.finish, self.floats[head], bias, *after, keep)
            self.floats[result] = self._step(operator.getitem, both, 0)
            self.integers[result] = self._step(operator.getitem, both, 1)

    def _defers_bias(self, unit: Unit) -> bool:
        is_finished = len(unit.nodes) > 1 or unit.nodes[0] in self.plan.scales
        if unit.conv is None or not is_finished:
            return False
        return form_of(self.root.get_submodule(unit.conv)) not in _INT8_CONVS

    def _float_head(self, unit: Unit) -> Any:
        x = self.floats[patterns.source(unit.nodes[0])]
        if unit.conv is None:
            return x
        if not is_frozen(self.root.get_submodule(unit.conv)):
            self.in_float["Conv2d"] += 1
        step = steps.conv_without_bias if self._defers_bias(unit) else steps.call
        return self._step(step, self._module(unit.conv), x)
