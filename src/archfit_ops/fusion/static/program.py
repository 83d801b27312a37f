"""What a calibrated module runs in place of its `forward`, for as long as that is the same thing.

Only the scales are stored. The program is made again from the module's source after loading.
"""

import itertools
import weakref
from typing import Any

import torch
from torch import Tensor, fx, nn

from archfit_ops._compat.torch import (
    APPLY_METHOD,
    apply_as_usual,
    buffer_dict,
    guarded_answers,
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

FINGERPRINT = "static_fingerprint"  # a buffer: that of the graph whose scales were measured
_roots: weakref.WeakValueDictionary[str, nn.Module] = weakref.WeakValueDictionary()
_watches: weakref.WeakValueDictionary[str, WeightWatch] = weakref.WeakValueDictionary()
_numbers = itertools.count()
_NOT_RUN = object()
_WATCH, _HAS_PARTS = "_archfit_watch", "_archfit_has_parts"


class Program:
    def __init__(self, root: nn.Module) -> None:
        def has_scale(scale: ScaleBuffer) -> bool:
            return scale.name in buffer_dict(root.get_submodule(scale.path))

        traced, saved = trace(root), buffer_dict(root).get(FINGERPRINT)
        if saved is not None and not saved.is_meta and int(saved) != fingerprint(traced.graph):
            raise UncapturableError(
                "its forward computes something else than when it was calibrated; "
                "undo that and call freeze, or calibrate again"
            )
        self.graph, self.plan = traced.graph, plan(traced.graph, root, has_scale)
        self.guard, self.monitor = Guard(root, traced), RangeMonitor()
        # Without the input's range, the first value that becomes int8 is held against its scale.
        first = next((node for node in self.graph.nodes if node in self.plan.scales), None)
        self.first_scale = None if first is None else min(self.plan.scales[first])
        monitored = None if has_measured_range(root) else first
        rewriter = Rewriter(traced.graph, self.plan, root, self.guard.paths, monitored)
        self.function = fx.GraphModule({}, rewriter.graph).forward
        self.static = {str(group.conv) for group in self.plan.groups.values() if group.is_static}
        self.opaque, self.in_float = traced.opaque, rewriter.in_float
        # If so, `forward` can still run afterwards in its place.
        self.has_no_side_effects = not traced.opaque and _leaves_inputs_alone(
            self.graph, self.plan, root
        )
        self.routes = tuple(map(route_of, self.guard.paths))
        self.key = f"program{next(_numbers)}"
        _roots[self.key] = root
        self.watch_key = ""  # of the outermost calibrated module, since one part feeds the next

    def watch_of(self, root: nn.Module) -> WeightWatch:
        """A part that was copied alone, or has outlived its model, has only its own."""
        return _watches.get(self.watch_key) or vars(root)[_WATCH]

    def problem_of(self, root: nn.Module) -> str | None:
        """Returns the reason not to run the graph now, if there is one."""
        found = self.guard.modules_of(root)
        return found if isinstance(found, str) else self.watch_of(root).check().problem()


def _leaves_inputs_alone(graph: fx.Graph, planned: Plan, root: nn.Module) -> bool:
    return all(
        user in planned.groups or makes_new_value(user, root)
        for node in graph.nodes
        if node.op in ("placeholder", "get_attr")
        for user in node.users
    )


def _prepare(module: nn.Module) -> None:
    key = f"watch{next(_numbers)}"
    vars(module)[_WATCH] = _watches[key] = WeightWatch(module, key)
    store_weights(module)
    try:
        vars(module)[PROGRAM] = Program(module) if MARKER in buffer_dict(module) else "it has parts"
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
    """Whether these arguments are what a graph is traced for."""
    return len(args) == 1 and not kwargs and isinstance(args[0], Tensor) and args[0].dim() == 4


def _is_serving(module: nn.Module) -> bool:
    if module.training or has_global_hooks() or is_in_forward_mode():
        return False
    return not torch.is_grad_enabled() or not (
        is_replica(module) or any(parameter.requires_grad for parameter in module.parameters())
    )


def _forward(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    program: Any = program_of(module)
    is_serving = _is_serving(module)
    may_run = is_serving and isinstance(program, Program) and is_image(args, kwargs)
    if may_run and torch.is_grad_enabled():
        may_run = not (args[0].requires_grad or is_in_func_transform())
    # The parts' scales also depend on the layers between them.
    watches_parts = is_serving and getattr(module, _HAS_PARTS, False)
    if torch.compiler.is_compiling():
        # Compiled code asks these again on each call.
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
        # This goes first, as the guards do, since `forward` may write to a watched buffer.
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
    result = apply_as_usual(module, *args, **kwargs)
    keep_record_writable(module)
    return result


def _traced_match(module: nn.Module) -> Tensor | None:
    """An exported program has no guards, and a CUDA graph's replay does not run them."""
    watch: WeightWatch = getattr(module, _WATCH)
    if not getattr(
        _WEIGHTS_MATCH, watch.key
    ):  # a part may watch a layer that its model knows as a head
        return None
    return watch.traced_match(module)


def _run_eagerly(program: Program, module: nn.Module, x: Tensor) -> Any:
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
    """Compiled code asks once for each watch, however many parts have it."""
    return key not in _watches or _watches[key].check().problem() is None


_GRAPH_IS_VALID, _WEIGHTS_MATCH = guarded_answers(_graph_is_valid), guarded_answers(_weights_match)
CALIBRATED = Form(
    "calibrated",
    {"forward": _forward, APPLY_METHOD: _apply},
    [PROGRAM, _WATCH, _HAS_PARTS],
    _prepare,
)


def activate(module: nn.Module) -> None:
    set_form(module, None)
    # Under a replaced `forward`, each part repeats the model's check. Only hooks are worth that.
    if can_take_form(type(module)) and (runs_own_forward(module) or HOOKS in buffer_dict(module)):
        set_form(module, CALIBRATED)
        _prepare(module)
