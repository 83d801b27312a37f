"""Reports which convolutions run with static scales, and why the others do not."""

from torch import nn

from archfit_ops._compat.torch import buffer_dict
from archfit_ops.fusion.static.input_range import SEEN, worst_ratio
from archfit_ops.fusion.static.program import Program, program_of
from archfit_ops.fusion.static.weights import MARKER
from archfit_ops.layers.conv import FROZEN_CONV2D
from archfit_ops.layers.forms import form_of
from archfit_ops.models.report import ConversionReport

# This attribute holds the reason why calibration could not capture a module.
UNCAPTURED = "_archfit_uncaptured"


def report_calibration(model: nn.Module, report: ConversionReport) -> None:
    """Fills in the report's `static`, `uncaptured`, `in_float` and `out_of_range`."""
    names = {module: name for name, module in model.named_modules()}
    reasons = {module: vars(module)[UNCAPTURED] for module in names if UNCAPTURED in vars(module)}
    static = set[nn.Module]()
    for root, name in names.items():  # an exported program also has the range buffers
        has_record = SEEN in buffer_dict(root)
        if has_record and (ratio := worst_ratio(root, seen := root.get_buffer(SEEN))):
            report.out_of_range[name] = ratio
            if isinstance(program := program_of(root), Program):
                program.monitor.warn_if_out_of_range(root, seen)
    for root in (module for module in names if MARKER in buffer_dict(module)):
        if not isinstance(program := program_of(root), Program):
            reasons[root] = program
            continue
        if problem := "it is in training mode" if root.training else program.problem_of(root):
            reasons[root] = problem
        else:
            static |= set(map(root.get_submodule, program.static))
            reasons |= {root.get_submodule(path): why for path, why in program.opaque.items()}
            report.in_float += program.in_float
    if static or reasons:
        explained = static.union(*(module.modules() for module in reasons))
        others = (m for m in names if form_of(m) is FROZEN_CONV2D and m not in explained)
        reasons |= dict.fromkeys(others, "no captured graph calls it")
    report.static = {names[module] for module in static}
    report.uncaptured = {name: reasons[m] for m, name in names.items() if m in reasons}
