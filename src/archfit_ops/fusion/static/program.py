"""Runs a calibrated module's int8 graph in place of its `forward`, while the two still agree.

The graph is not stored: it is traced again from the module's source after loading. A "part" is a
captured submodule of a calibrated model.
"""

import itertools
import weakref
from typing import Any

import torch
from torch import Tensor, fx, nn

from archfit_ops._compat.torch import (
    APPLY_METHOD,
    buffer_dict,
    class_apply,
    guarded_flags,
    has_global_hooks,
    is_exporting,
    is_in_forward_mode,
    is_in_func_transform,
    is_in_jit_trace,
    is_replica,
    on_real_tensors,
    tree_map_only,
)
from archfit_ops.fusion.static.guard import Guard
from archfit_ops.fusion.static.hooks import HOOKS
from archfit_ops.fusion.static.input_range import (
    RangeMonitor,
    has_measured_range,
    keep_record_writable,
    move_record_to_host,
    record,
    start_record,
)
from archfit_ops.fusion.static.patterns import makes_new_value
from archfit_ops.fusion.static.planning import Plan, ScaleBuffer, plan
from archfit_ops.fusion.static.rewriting import Rewriter
from archfit_ops.fusion.static.streams import is_being_captured
from archfit_ops.fusion.static.symbolic_run import PROGRAM
from archfit_ops.fusion.static.symbols import UncapturableError
from archfit_ops.fusion.static.tracing import fingerprint, trace
from archfit_ops.fusion.static.weight_check import WeightWatch, invalidated_unless, sharing_checks
from archfit_ops.fusion.static.weights import MARKER, WEIGHTS, module_at, route_of, store_weights
from archfit_ops.layers.forms import Form, can_take_form, runs_own_forward, set_form
from archfit_ops.layers.gradients import may_get_gradients_later, without_gradient

# This buffer holds the fingerprint of the graph that the scales were measured on.
FINGERPRINT = "static_fingerprint"
_roots: weakref.WeakValueDictionary[str, nn.Module] = weakref.WeakValueDictionary()
_watches: weakref.WeakValueDictionary[str, WeightWatch] = weakref.WeakValueDictionary()
_numbers = itertools.count()
_NOT_RUN = object()
_WATCH, _HAS_PARTS = "_archfit_watch", "_archfit_has_parts"


class Program:
    """A captured module's graph, the int8 function made from it, and their guard."""

    def __init__(self, root: nn.Module) -> None:
        def has_scale(scale: ScaleBuffer) -> bool:
            return scale.name in buffer_dict(root.get_submodule(scale.path))

        traced, saved = trace(root), buffer_dict(root).get(FINGERPRINT)
        if saved is not None and not saved.is_meta and int(saved) != fingerprint(traced.graph):
            raise UncapturableError(
                "its forward computes something different than when it was calibrated; "
                "undo the change and call freeze, or calibrate again"
            )
        self.graph, self.plan = traced.graph, plan(traced.graph, root, has_scale)
        self.guard, self.monitor = Guard(root, traced), RangeMonitor()
        # If the input's range was not stored, the range monitor compares the first value that
        # becomes int8 with that value's scale.
        first = next((node for node in self.graph.nodes if node in self.plan.scales), None)
        self.first_scale = None if first is None else min(self.plan.scales[first])
        monitored = None if has_measured_range(root) else first
        rewriter = Rewriter(traced.graph, self.plan, root, self.guard.paths, monitored)
        self.function = fx.GraphModule({}, rewriter.graph).forward
        self.static = {str(group.conv) for group in self.plan.groups.values() if group.is_static}
        self.opaque, self.in_float = traced.opaque, rewriter.in_float
        # Without side effects, the graph's result can be dropped and `forward` run instead.
        self.has_no_side_effects = not traced.opaque and _leaves_inputs_alone(
            self.graph, self.plan, root
        )
        self.routes = tuple(map(route_of, self.guard.paths))
        self.key = f"program{next(_numbers)}"
        _roots[self.key] = root
        # The watch is the outermost calibrated module's, since one part's result feeds the next.
        self.watch_key = ""

    def watch_of(self, root: nn.Module) -> WeightWatch:
        """Returns the whole model's watch, or `root`'s if it was copied alone or outlived that."""
        return _watches.get(self.watch_key) or vars(root)[_WATCH]

    def problem_of(self, root: nn.Module) -> str | None:
        """Returns the reason not to run the graph now, if there is one."""
        found = self.guard.modules_of(root)
        return found if isinstance(found, str) else self.watch_of(root).check().problem()


def _leaves_inputs_alone(graph: fx.Graph, planned: Plan, root: nn.Module) -> bool:
    """Returns whether the graph is known not to write to its input, parameters or buffers."""
    return all(
        user in planned.groups or makes_new_value(user, root)
        for node in graph.nodes
        if node.op in ("placeholder", "get_attr")
        for user in node.users
    )


def _prepare(module: nn.Module) -> None:
    """Builds a calibrated module's program, weight watch and range record."""
    key = f"watch{next(_numbers)}"
    vars(module)[_WATCH] = _watches[key] = WeightWatch(module, key)
    store_weights(module)
    try:
        vars(module)[PROGRAM] = (
            Program(module) if MARKER in buffer_dict(module) else "only its parts were captured"
        )
    except UncapturableError as error:
        vars(module)[PROGRAM] = str(error)
    first = getattr(program_of(module), "first_scale", None)
    start_record(module, first and module.get_submodule(first.path).get_buffer(first.name))
    for part in module.modules():
        if isinstance(program := program_of(part), Program):
            program.watch_key = key
            vars(module)[_HAS_PARTS] = part is not module


def program_of(module: Any) -> Program | str:
    """Returns the module's program, or the reason that there is none."""
    program: Program | str = getattr(module, PROGRAM, "its forward method cannot be replaced")
    return program


def is_image(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Returns whether the arguments are one batch of images, as a traced graph expects."""
    return len(args) == 1 and not kwargs and isinstance(args[0], Tensor) and args[0].dim() == 4


def _is_serving(module: nn.Module) -> bool:
    """Returns whether the module is evaluating, with no global hook or weight gradients."""
    if module.training or has_global_hooks() or is_in_forward_mode():
        return False
    return not torch.is_grad_enabled() or not (
        is_replica(module) or any(parameter.requires_grad for parameter in module.parameters())
    )


def _forward(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Runs the module's program if that is valid for this call, or else its class's `forward`."""
    program: Any = program_of(module)
    is_serving = _is_serving(module)
    may_run = is_serving and isinstance(program, Program) and is_image(args, kwargs)
    if may_run and torch.is_grad_enabled():
        may_run = not (args[0].requires_grad or is_in_func_transform())
    # The parts' scales also depend on the layers between them.
    watches_parts = is_serving and getattr(module, _HAS_PARTS, False)
    if torch.compiler.is_compiling():
        # These attribute reads become guards, which compiled code evaluates on each call.
        if (
            may_run
            and getattr(_GRAPH_IS_VALID, program.key)
            and getattr(_WEIGHTS_MATCH, program.watch_key)
        ):
            modules = [module_at(module, route) for route in program.routes]
            match = _traced_match(module)
            result, peaks = program.function(modules, args[0])
            record(module, peaks)
            result = invalidated_unless(match, result)
            return _without_gradients(result, args[0]) if may_get_gradients_later() else result
        # The weights are compared before `forward` runs, as in the guards, since it may write to a
        # watched buffer.
        match = _traced_match(module) if watches_parts else None
        return invalidated_unless(match, type(module).forward(module, *args, **kwargs))
    with sharing_checks():
        if may_run and (result := _run_eagerly(program, module, args[0])) is not _NOT_RUN:
            return result
        result = type(module).forward(module, *args, **kwargs)
        if watches_parts and is_in_jit_trace():
            return invalidated_unless(_traced_match(module), result)
        if watches_parts and is_being_captured(buffer_dict(module).get(WEIGHTS)):
            check = vars(module)[_WATCH].check()
            return result if check.problem() else invalidated_unless(check.match, result)
        return result


def _without_gradients(result: Any, image: Tensor) -> Any:
    if isinstance(result, Tensor):  # torch 2.4 cannot compile the general case
        return without_gradient(result, image)
    return tree_map_only(Tensor, lambda y: without_gradient(y, image), result)


def _apply(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Replaces the method behind `.to()` and other casts, to keep the range record writable."""
    result = class_apply(module, *args, **kwargs)
    keep_record_writable(module)
    return result


def _traced_match(module: nn.Module) -> Tensor | None:
    """Adds a check of the weights to the graph being traced, or returns None if they differ now.

    The check must be in the graph because an exported program has no guards, and a CUDA graph's
    replay does not run them.
    """
    watch: WeightWatch = getattr(module, _WATCH)
    # A captured submodule may watch a layer that the whole model ignores as an output head.
    if not getattr(_WEIGHTS_MATCH, watch.key):
        return None
    return watch.traced_match(module)


def _run_eagerly(program: Program, module: nn.Module, x: Tensor) -> Any:
    """Returns the program's result, or `_NOT_RUN` if the module's `forward` must run instead."""
    if isinstance(modules := program.guard.modules_of(module), str):
        return _NOT_RUN
    check = program.watch_of(module).check()
    # Waiting for the check would leave the GPU idle, so the graph is queued first where it can be.
    if not (check.is_pending() and program.has_no_side_effects) and check.problem():
        return _NOT_RUN
    result, peaks = program.function(modules, x)
    if check.problem():
        return _NOT_RUN
    if type(peaks) is Tensor:
        with torch.inference_mode():  # the record may have been moved or cast in that mode
            record(module, peaks)
        program.monitor.poll(module)
    if is_in_jit_trace():
        return _without_gradients(invalidated_unless(_traced_match(module), result), x)
    return invalidated_unless(check.match, result) if is_being_captured(x) else result


def _graph_is_valid(key: str) -> bool:
    """Returns whether compiled code may run the program with this key, and polls its monitor."""
    root = _roots.get(key)
    program = program_of(root)
    if root is None or not isinstance(program, Program):
        return False
    with on_real_tensors():
        program.monitor.poll(root)
        if is_exporting():
            move_record_to_host(root)
    if program.watch_key in _watches:
        return isinstance(program.guard.modules_of(root), list)
    return program.problem_of(root) is None


def _weights_match(key: str) -> bool:
    """Returns whether the watch with this key finds its weights unchanged.

    Compiled code asks once for each watch, however many parts share it.
    """
    return key not in _watches or _watches[key].check().problem() is None


_GRAPH_IS_VALID, _WEIGHTS_MATCH = guarded_flags(_graph_is_valid), guarded_flags(_weights_match)
CALIBRATED = Form(
    "calibrated",
    {"forward": _forward, APPLY_METHOD: _apply},
    [PROGRAM, _WATCH, _HAS_PARTS],
    _prepare,
)


def activate(module: nn.Module) -> None:
    """Gives a module the calibrated `forward` and builds its program, if its class allows that."""
    set_form(module, None)
    # If `forward` has been replaced, each part repeats the whole model's check. That cost is worth
    # paying only for a model that was calibrated with hooks.
    if can_take_form(type(module)) and (runs_own_forward(module) or HOOKS in buffer_dict(module)):
        set_form(module, CALIBRATED)
        _prepare(module)
