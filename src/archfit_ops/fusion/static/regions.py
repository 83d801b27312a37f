"""Finds the largest modules that a graph can replace, and checks each graph on a real input."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn

from archfit_ops._compat.accelerate import has_accelerate_hook
from archfit_ops._compat.torch import tree_flatten, write_count
from archfit_ops.fusion.static import patterns
from archfit_ops.fusion.static.planning import Plan, ScaleBuffer, plan
from archfit_ops.fusion.static.program import is_image
from archfit_ops.fusion.static.symbolic_run import is_torch_layer
from archfit_ops.fusion.static.symbols import UncapturableError
from archfit_ops.fusion.static.tracing import trace
from archfit_ops.layers.forms import can_take_form, runs_own_forward
from archfit_ops.layers.frozen import RESIDUAL_SCALE
from archfit_ops.operators.checks import FLOAT_DTYPES

# A convolution that is called several times gets no static scale if its inputs' ranges differ by
# more than this factor.
_MAX_RANGE_RATIO = 4


class ObservingInterpreter(fx.Interpreter):
    """Runs a graph in float, and passes each node and its value to `observe`."""

    def __init__(self, root: nn.Module, graph: fx.Graph, observe: Callable[[fx.Node, Any], None]):
        super().__init__(root, graph=graph)
        self.observe, self.extra_traceback = observe, False

    def run_node(self, n: fx.Node) -> Any:
        self.observe(n, value := super().run_node(n))
        return value


@dataclass
class Region:
    """A module that is captured as one graph."""

    root: nn.Module
    graph: fx.Graph
    plan: Plan


class RegionFinder:
    """Searches a model from the top down, and fills in `regions` and `reasons`."""

    def __init__(self, model: nn.Module, run: Callable[[], object], int8: Iterable[nn.Module]):
        """`run` calls the model once, and `int8` has the convolutions that will be frozen."""
        self.int8 = set(int8)
        self.regions: list[Region] = []
        self.reasons: dict[nn.Module, str] = {}  # for each module that was rejected, the reason
        self._images: dict[nn.Module, Tensor | None] = {}
        hooks = [
            module.register_forward_pre_hook(self._note_call, with_kwargs=True)
            for module in model.modules()
            if self._holds_int8(module)
        ]
        largest: dict[nn.Module, list[float]] = {conv: [] for conv in self.int8}

        def note_range(conv: nn.Module, args: Any) -> None:
            largest[conv] += [float(x.abs().max()) for x in args if x.any()]

        hooks += [conv.register_forward_pre_hook(note_range) for conv in self.int8]
        try:
            run()
        finally:
            for hook in hooks:
                hook.remove()
        for conv, ranges in largest.items():
            if ranges and max(ranges) > _MAX_RANGE_RATIO * min(ranges):
                self.int8.remove(conv)
                self.reasons[conv] = "its calls' inputs differ too much in range to share a scale"
        self._search(model)

    def _holds_int8(self, module: nn.Module) -> bool:
        return not is_torch_layer(module) and any(m in self.int8 for m in module.modules())

    def _note_call(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        """Keeps the first image that the module is called with, or None until there is one."""
        if self._images.get(module) is None:
            self._images[module] = args[0].clone() if is_image(args, kwargs) else None

    def _search(self, module: nn.Module) -> None:
        if module in self.reasons or any(module is region.root for region in self.regions):
            return
        inside = list(module.children())
        if module in self._images:
            try:
                inside = self._capture(module)
            except UncapturableError as error:
                self.reasons[module] = str(error)
        for child in inside:
            self._search(child)

    def _capture(self, root: nn.Module) -> list[nn.Module]:
        """Traces `root`, and adds it to the regions if it has a convolution with a static scale.

        Returns the submodules that could not be traced, which are searched separately.
        """
        if (image := self._images[root]) is None:
            raise UncapturableError("it is not called with one batch of images alone")
        if not can_take_form(type(root)) or not runs_own_forward(root) or has_accelerate_hook(root):
            raise UncapturableError("its forward method cannot be replaced")
        traced = trace(root)
        shapes = _verify(root, traced.graph, image)
        planned = self._plan(root, traced.graph, shapes)
        if any(group.is_static for group in planned.groups.values()):
            self.regions.append(Region(root, traced.graph, planned))
        return [root.get_submodule(path) for path in traced.opaque]

    def _plan(self, root: nn.Module, graph: fx.Graph, shapes: dict[fx.Node, Any]) -> Plan:
        """Plans the graph, without fusing into a convolution any addition that broadcasts."""
        refused: set[ScaleBuffer] = set()

        def has_scale(scale: ScaleBuffer) -> bool:
            return root.get_submodule(scale.path) in self.int8 and scale not in refused

        while True:
            planned = plan(graph, root, has_scale)
            broadcasting = {
                ScaleBuffer(str(group.conv), RESIDUAL_SCALE)
                for group in planned.groups.values()
                if group.is_static and group.residual
                if shapes.get(group.residual) != shapes[group.nodes[0]]
            }
            if not broadcasting:
                return planned
            refused |= broadcasting


def _verify(root: nn.Module, graph: fx.Graph, image: Tensor) -> dict[fx.Node, Any]:
    """Raises `UncapturableError` unless the graph computes the same on `image` as `forward`.

    Returns the shape of each node whose value is a float image.
    """
    shapes: dict[fx.Node, Any] = {}
    versions: dict[fx.Node, tuple[Tensor, int]] = {}
    overwritten: set[fx.Node] = set()

    def observe(node: fx.Node, value: Any) -> None:
        if not overwritten.isdisjoint(node.all_input_nodes):
            raise UncapturableError("it writes to a tensor that it also reads by another name")
        for earlier, (tensor, version) in list(versions.items()):
            if write_count(tensor) != version:
                overwritten.add(earlier)
            if earlier not in interpreter.env:
                del versions[earlier]
        if isinstance(value, Tensor) and not value.is_inference():
            versions[node] = value, write_count(value)
        if isinstance(value, Tensor) and value.dim() == 4 and value.dtype in FLOAT_DTYPES:
            shapes[node] = value.shape
        elif patterns.is_convolution(node, root) or patterns.norm(node, root):
            raise UncapturableError(f"{node.target} gets something other than a batch of images")

    interpreter, inputs = ObservingInterpreter(root, graph, observe), (image.clone(), image.clone())
    expected, structure = tree_flatten((type(root).forward(root, inputs[0]), inputs[0]))
    try:
        actual, traced_structure = tree_flatten((interpreter.run(inputs[1]), inputs[1]))
    except UncapturableError:
        raise
    except Exception as error:  # a wrong trace may fail in any way
        raise UncapturableError(f"its traced graph fails: {error}") from error
    same_structure = str(traced_structure).replace("immutable_", "") == str(structure)
    if not same_structure or not all(map(_agree, actual, expected)):
        raise UncapturableError("its traced graph and its forward give different results")
    return shapes


def _agree(actual: Any, expected: Any) -> bool:
    if not (isinstance(actual, Tensor) and isinstance(expected, Tensor)):
        return type(actual) is type(expected) and bool(actual == expected)
    if actual.shape != expected.shape or actual.dtype != expected.dtype:
        return False
    if not expected.is_floating_point() or expected.numel() == 0:
        return actual.equal(expected)
    # Some of torch's kernels sum in a different order each time.
    steps, usual = 2 * torch.finfo(expected.dtype).eps, expected.nan_to_num(0, 0, 0).abs().median()
    return torch.allclose(actual, expected, steps, steps * float(usual), equal_nan=True)
