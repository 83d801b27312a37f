"""Reports which modules are fused, and why the other parents of frozen Linears are not."""

from torch import nn

from archfit_ops.fusion.eager import source
from archfit_ops.fusion.eager.blocks import rule_of
from archfit_ops.fusion.eager.children import EXCLUDED, is_excluded
from archfit_ops.layers.bypassing import global_obstacle
from archfit_ops.layers.forms import can_take_form, form_of, runs_own_forward
from archfit_ops.layers.linear import FROZEN_LINEARS


def report_fusion(model: nn.Module) -> tuple[dict[str, str], dict[str, str]]:
    """Returns the report's `fused` and `unfused`."""
    fused, unfused = {}, {}
    for name, module in model.named_modules():
        if rule := rule_of(module):
            if obstacle := global_obstacle() or rule.obstacle(module):
                unfused[name] = obstacle
            else:
                fused[name] = rule.description
        elif any(form_of(child) in FROZEN_LINEARS for child in module.children()):
            unfused[name] = global_obstacle() or _why_it_has_no_rule(module)
    return fused, unfused


def _why_it_has_no_rule(module: nn.Module) -> str:
    if reason := vars(module).get(EXCLUDED):
        return str(reason)
    if isinstance(module, nn.ModuleList | nn.ModuleDict):
        return "it is a container, which only torch.compile fuses"
    if not runs_own_forward(module):
        return "its forward method has been replaced"
    if not can_take_form(type(module)) or not source.is_readable(type(module)):
        return "the source of its forward is missing, or was edited after its import"
    if any(map(is_excluded, module.children())):
        return "one of its children is listed in skip"
    if hasattr(type(module).forward, "__wrapped__"):
        return "its forward has a decorator, and no steps that can be merged safely under one"
    return "its forward has no steps that can be merged safely"
