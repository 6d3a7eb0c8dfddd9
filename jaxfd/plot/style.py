"""The look that all pictures share."""

import io
import re
from collections.abc import Iterable

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

# Okabe and Ito's colours, which colour-blind readers can tell apart.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#E69F00", "#CC79A7", "#56B4E9")
BLUE, RED = COLOURS[:2]
GREY = "#666666"


class _Picture(Figure):
    """A figure that a notebook shows although pyplot, which would keep it alive, never saw it."""

    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png")
        return buffer.getvalue()


def panels(
    rows: int = 1,
    columns: int = 1,
    *,
    size: tuple[float, float] = (6.4, 3.2),
    sharex: bool = False,
    heights: list[float] | None = None,
    widths: list[float] | None = None,
) -> tuple[Figure, list[Axes]]:
    """A figure and its axes, row by row. `size` is that of an average panel, in inches."""
    figure = _Picture(figsize=(size[0] * columns, size[1] * rows), dpi=110, layout="constrained")
    grid = figure.subplots(
        rows, columns, sharex=sharex, squeeze=False, height_ratios=heights, width_ratios=widths
    )
    axes = list(grid.flat)
    for panel in axes:
        panel.set_prop_cycle(color=COLOURS)
        panel.spines[["top", "right"]].set_visible(False)
        panel.grid(alpha=0.25, linewidth=0.6)
        panel.set_axisbelow(True)
    return figure, axes


def plain(text: object) -> str:
    """A user's text, escaped so that it is not read as mathtext or left out of a legend."""
    escaped = str(text).replace("$", r"\$")
    return f"\N{ZERO WIDTH SPACE}{escaped}" if escaped.startswith("_") else escaped


def label_steps(panel: Axes, times: Iterable[object] | None, steps: int) -> list[str] | None:
    """Label an axis of steps, with their times if there are any, and give those as text."""
    panel.set_xlabel("step" if times is None else "time")
    if times is None:
        return None
    labels = [plain(time) for time in times]
    if len(labels) != steps:
        raise ValueError(f"there are {len(labels)} times for {steps} steps")

    def tick(x: float, _: float) -> str:
        label = labels[round(x)] if 0 <= round(x) < steps else ""
        label = re.sub(r"(?<=\d:\d\d)(:00)?(Z|[+-]\d\d:?\d\d)?$", "", label, count=1)
        return re.sub(r"[ T](?=\d\d?:)", "\n", label, count=1)  # the time of day under the date

    panel.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    panel.xaxis.set_major_formatter(tick)
    return labels
