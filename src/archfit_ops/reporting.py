"""`conversion_report(model)`: what is int8, what is fused, and why the rest is not."""

from torch import nn

from archfit_ops.fusion.eager.survey import survey_fusion
from archfit_ops.fusion.static.survey import survey_calibration
from archfit_ops.models.report import ConversionReport, report_on_layers


def conversion_report(model: nn.Module) -> ConversionReport:
    """Describes the model as it is now. Print the result."""
    report = report_on_layers(model)
    report.fused, report.unfused = survey_fusion(model)
    survey_calibration(model, report)
    return report
