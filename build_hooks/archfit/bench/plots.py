"""Bar plots of speed-up and peak memory."""

import math
from collections.abc import Sequence
from pathlib import Path

from archfit.bench.comparison import Comparison
from archfit.support.errors import missing_extra

try:
    from matplotlib.figure import Figure
except ImportError as error:
    raise missing_extra("--plot", "matplotlib", "plot") from error


def plot(comparisons: Sequence[Comparison], path: Path, caption: str) -> None:
    """Saves a figure with a row for each suite: speed-ups on the left, and memory on the right."""
    heights = [1 + 0.16 * len(c.cases) * (len(c.columns) + 1) for c in comparisons]
    figure = Figure(figsize=(12, sum(heights)), layout="constrained")
    figure.suptitle(caption)
    rows = figure.subplots(
        len(comparisons), 2, sharey="row", squeeze=False, height_ratios=heights, width_ratios=(2, 1)
    )
    for comparison, (speed, memory) in zip(comparisons, rows, strict=True):
        cases, thickness = comparison.cases, 1 / (len(comparison.columns) + 1)
        for index, (name, results) in enumerate(comparison.columns.items()):
            places = [row + (index + 1) * thickness - 0.5 for row in range(len(cases))]
            speedups = [comparison.speedup(name, case) or math.nan for case in cases]
            peaks = [(results[case].peak_mb or 0) if case in results else 0 for case in cases]
            speed.bar_label(
                speed.barh(places, speedups, thickness),
                fmt="%.2f",
                fontsize=7,
                padding=2,
            )
            memory.barh(places, peaks, thickness)
        speed.axvline(1, color="gray", linewidth=0.8)
        speed.set_yticks(range(len(cases)), cases)
        speed.invert_yaxis()
        speed.set(
            title=comparison.title.partition(":")[0], xlabel=f"speed-up over {comparison.reference}"
        )
        memory.set_xlabel("peak MB")
        # The labels are passed in, or matplotlib would omit names that start with an underscore.
        memory.legend(
            memory.containers,
            list(comparison.columns),
            loc="upper left",
            bbox_to_anchor=(1, 1),
            frameon=False,
        )
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=100)
