"""Turns a traced graph and its plan into a function of (modules, image) that calls `runtime`.

The function returns the module's result and the image's peaks. A peak is the largest magnitude in
one sample.
"""

import math
import operator
from collections import Counter
from typing import Any

from torch import fx, nn

from archfit_ops._compat.torch import TRACEABLE_ASSERT
from archfit_ops.fusion.static import patterns, runtime
from archfit_ops.fusion.static.planning import FusionGroup, Plan
from archfit_ops.fusion.static.symbolic_run import is_torch_layer
from archfit_ops.layers.conv import FROZEN_CONV2D, INT8_CONV2D
from archfit_ops.layers.forms import form_of
from archfit_ops.layers.frozen import is_frozen

# These only read or rearrange values, so the report does not count them as work left in float.
_NO_WORK = {"getitem", "getattr", "size", "dim", "reshape", "flatten", "Flatten", "permute", "eq"}
_NO_WORK |= {"contiguous", "transpose", "unsqueeze", "squeeze", "OrderedDict"}
_NO_WORK |= {TRACEABLE_ASSERT.__name__}
_KEEP_NAN = (_NO_WORK - {"eq"}) | {"dropout", "softmax", "log_softmax", "sub", "truediv", "float"}
_NO_VALUES = {"size", "dim", "shape", "ndim", "dtype", "device"}
_INT8_CONVS = (INT8_CONV2D, FROZEN_CONV2D)


def _name_of(target: object) -> str:
    return getattr(target, "__name__", str(target))


class Rewriter:
    """Builds the function's `graph`.

    `floats` and `integers` map each traced node to the new nodes for its float and int8 values.
    """

    def __init__(
        self,
        traced: fx.Graph,
        plan: Plan,
        root: nn.Module,
        paths: list[str],
        monitored: fx.Node | None,
    ) -> None:
        """`paths` names the modules that the function will be given, in order.

        If `monitored` is given, the function returns that node's peaks instead of the image's.
        """
        self.monitored = monitored
        self.plan, self.root, self.paths = plan, root, paths
        self.graph = fx.Graph()
        self.in_float = Counter[str]()  # how often each operation is left in float, by name
        self.floats: dict[fx.Node, Any] = {}
        self.integers: dict[fx.Node, Any] = {}
        self.modules, self.image = self.graph.placeholder("modules"), self.graph.placeholder("x")
        self.channels_last = self._usual_layout()
        self.image_peaks = self.returned_peaks = self._call(runtime.peaks_of, self.image)
        self.peaks: list[fx.Node] = []
        self.lost_nan: set[fx.Node] = set()  # values computed from int8, which lost any NaN
        watched = self._sources_of_nan(traced)
        feed_int8 = set(plan.scales)
        for node in reversed(traced.nodes):
            feed_int8.update(node.all_input_nodes if node in feed_int8 else ())
        for node in traced.nodes:
            self._follow_nan(node, is_after_int8=node not in feed_int8)
            if group := plan.groups.get(node):
                self._add_group(group, node)
            elif node in plan.moves_int8:
                self.integers[node] = self._copy(node, self.integers)
            else:
                self.floats[node] = self._copy(node, self.floats)
                if node in watched and node.op == "placeholder":
                    self.peaks.append(self.image_peaks)
                elif node in watched:
                    self.peaks.append(self._call(runtime.peaks_of, self.floats[node]))
                self._quantize_if_needed(node)
            if node == monitored and node.op != "placeholder":
                self.returned_peaks = self._call(runtime.peaks_of, self.floats[node])

    def _sources_of_nan(self, traced: fx.Graph) -> set[fx.Node]:
        """Returns the values where a NaN can enter on its way to int8, which cannot hold one."""
        reaches_int8, sources = set(self.plan.scales), set()
        for node in reversed(traced.nodes):
            if node not in reaches_int8:
                continue
            if node in self.plan.groups or patterns.only_passes_nan_on(node, self.root):
                reaches_int8.update(node.all_input_nodes)
            else:
                sources.add(node)
        return sources

    def _follow_nan(self, node: fx.Node, is_after_int8: bool) -> None:
        """Tracks which values may have lost a NaN in int8, and restores it where that is needed.

        That is before an operation such as argmax, whose result could not be set to NaN later.
        """
        lost = [value for value in node.all_input_nodes if value in self.lost_nan]
        name = str(node.args[1] if node.target is getattr else _name_of(node.target))
        if (group := self.plan.groups.get(node)) and group.is_static:
            self.lost_nan.add(node)
        elif not lost or name in _NO_VALUES or node.op == "output":
            return
        elif group or not is_after_int8 or self._keeps_nan(node):
            self.lost_nan.add(node)
        else:
            for value in lost:
                self.floats[value] = self._call(
                    runtime.with_nan_restored, self.floats[value], self.peaks
                )
                self.lost_nan.remove(value)

    def _keeps_nan(self, node: fx.Node) -> bool:
        """Returns whether restoring NaN can wait until after this node.

        It must wait after a node that writes in place, since that must not be given a copy.
        """
        if node.op == "call_module":
            return is_torch_layer(self.root.get_submodule(str(node.target)))
        name = _name_of(node.target)
        writes = name.endswith(("_", "_assign", "setitem")) or "out" in node.kwargs
        return writes or name in _KEEP_NAN or patterns.only_passes_nan_on(node, self.root)

    def _call(self, function: Any, *args: Any, **kwargs: Any) -> fx.Node:
        return self.graph.call_function(function, args, kwargs)

    def _module(self, path: str | None) -> fx.Node | None:
        if path is None:
            return None
        return self._call(operator.getitem, self.modules, self.paths.index(path))

    def _scale(self, value: fx.Node | None) -> fx.Node | None:
        """Returns a node that reads the value's scale, or None if it is not needed as int8."""
        if value not in self.plan.scales:
            return None
        path, name = min(self.plan.scales[value])
        return self._call(runtime.buffer, self._module(path), name)

    def _usual_layout(self) -> Any:
        """Returns a node that says whether the float model's images would be channels-last.

        It looks at the largest filter, since a 1 x 1 filter has both layouts at once.
        """
        static = [str(group.conv) for group in self.plan.groups.values() if group.is_static]
        if not static:
            return False
        convs: dict[str, Any] = {path: self.root.get_submodule(path) for path in static}
        path = max(static, key=lambda path: math.prod(convs[path].kernel_size))
        return self._call(runtime.usual_layout_is_channels_last, self.image, self._module(path))

    def _quantize_if_needed(self, node: fx.Node) -> None:
        if node in self.plan.scales:
            self.integers[node] = self._call(runtime.quantize, self.floats[node], self._scale(node))

    def _in_usual_layout(self, value: fx.Node) -> fx.Node:
        return self._call(runtime.in_usual_layout, self.floats[value], self.channels_last)

    def _as_output(self, value: fx.Node) -> fx.Node:
        return self._call(runtime.with_nan_restored, self._in_usual_layout(value), self.peaks)

    def _copy(self, node: fx.Node, values: dict[fx.Node, Any]) -> Any:
        """Adds a node that is in no fusion group, taking its inputs from `values`."""
        if node.op == "placeholder":
            return self.image
        if node.op == "output":
            result = fx.map_arg(node.args[0], self._as_output)
            return self.graph.output((result, self.returned_peaks))
        if node.op == "get_attr":
            value = self._module("")
            for name in str(node.target).split("."):
                value = self._call(getattr, value, name)
            return value
        if window := patterns.max_pool(node, self.root):
            return self._call(runtime.max_pool, values[patterns.source(node)], *window)

        layer = self.root.get_submodule(str(node.target)) if node.op == "call_module" else None
        name = _name_of(node.target if layer is None else type(layer))
        if values is self.floats and name not in _NO_WORK and not is_frozen(layer):
            self.in_float[name] += 1
        if layer is None:
            return self.graph.node_copy(node, values.__getitem__)
        read = values.__getitem__ if is_torch_layer(layer) else self._in_usual_layout
        args, kwargs = fx.map_arg(node.args, read), fx.map_arg(node.kwargs, read)
        return self._call(runtime.call, self._module(str(node.target)), *args, **kwargs)

    def _add_group(self, group: FusionGroup, node: fx.Node) -> None:
        """Adds the calls of a fusion group that belong at the position of `node`.

        Each input is read where the traced graph read it, since a later node may overwrite it.
        """
        head, result = group.nodes[0], group.nodes[-1]
        if node is head and not group.is_static:
            self.floats[head] = self._float_head(group)
        if node is not (group.addition or head):
            return

        keep, out_scale = (
            result in self.plan.in_float or result is self.monitored,
            self._scale(result),
        )
        residual = residual_scale = bias = None
        if group.residual is not None:
            residual = (self.integers if group.is_static else self.floats)[group.residual]
            residual_scale = self._scale(group.residual) if group.is_static else None
        after = self._module(group.norm), residual, residual_scale, group.activation, out_scale
        if group.is_static:
            source = patterns.source(head)
            operands = self._module(group.conv), self.integers[source], self._scale(source)
            if out_scale is not None and not keep:
                self.integers[result] = self._call(runtime.conv_to_int8, *operands, *after)
                return
            self.floats[head] = self._call(runtime.conv_to_float, *operands)
        elif self._defers_bias(group):
            bias = self._call(getattr, self._module(group.conv), "bias")
        if group.conv is None or result is not head or out_scale is not None:
            both = self._call(runtime.finish, self.floats[head], bias, *after, keep)
            self.floats[result] = self._call(operator.getitem, both, 0)
            self.integers[result] = self._call(operator.getitem, both, 1)

    def _defers_bias(self, group: FusionGroup) -> bool:
        """Returns whether a float convolution leaves its bias for `runtime.finish` to add."""
        is_finished = len(group.nodes) > 1 or group.nodes[0] in self.plan.scales
        if group.conv is None or not is_finished:
            return False
        return form_of(self.root.get_submodule(group.conv)) not in _INT8_CONVS

    def _float_head(self, group: FusionGroup) -> Any:
        """Returns the result of the group's convolution, or the group's input if it has none."""
        x = self.floats[patterns.source(group.nodes[0])]
        if group.conv is None:
            return x
        if not is_frozen(self.root.get_submodule(group.conv)):
            self.in_float["Conv2d"] += 1
        step = runtime.conv_without_bias if self._defers_bias(group) else runtime.call
        return self._call(step, self._module(group.conv), x)
