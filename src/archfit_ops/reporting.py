"""`conversion_report`, which says which layers are int8 or fused, and why the rest are not."""

from torch import nn

from archfit_ops.fusion.eager.report import report_fusion
from archfit_ops.fusion.static.report import report_calibration
from archfit_ops.models.report import ConversionReport, report_on_layers


def conversion_report(model: nn.Module) -> ConversionReport:
    """Describes which of a model's layers are int8 or fused, and why the others are not.

    Args:
        model: A model that was given to `convert` or `freeze`, or was loaded as int8.

    Returns:
        A `ConversionReport` on the model's current state, which prints as a summary. Its main
        fields are `share` (the fraction of parameters in int8 layers), `converted`, `frozen`,
        `left`, `fused` and `unfused`.
    """
    report = report_on_layers(model)
    report.fused, report.unfused = report_fusion(model)
    report_calibration(model, report)
    return report
