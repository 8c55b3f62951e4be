"""The UpSet plot for print, drawn by the upsetplot package."""

from typing import Any

import pandas as pd
import upsetplot

from clipviz.analysis.agreement import Agreement
from clipviz.figures.printing import drawing, saved
from clipviz.figures.style import Colours
from clipviz.figures.upset import shown_intersections


class _UpSet(upsetplot.UpSet):
    def plot_matrix(self, ax: Any) -> None:
        """upsetplot 0.9 fills missing dot styles in a way that pandas 3 ignores, so fill them as they are drawn."""
        scatter = ax.scatter

        def scatter_filled(*points: Any, **style: Any) -> Any:
            faces = style["facecolors"].fillna(self._facecolor)
            fills = {"facecolors": faces, "edgecolors": faces, "linewidths": 1, "linestyles": "solid"}
            return scatter(*points, **style | {name: style[name].fillna(fill) for name, fill in fills.items()})

        ax.scatter = scatter_filled
        super().plot_matrix(ax)
        del ax.scatter


def upset_file(agreement: Agreement, colours: Colours, *, by_size: bool, file_format: str) -> bytes:
    """PDF, SVG or PNG, with the bars of the interactive plot in the same order. Needs two members or more."""
    shown = shown_intersections(agreement, by_size=by_size)
    # The bars left out still count toward the set totals.
    columns = shown + [column for column in agreement.intersections() if column not in shown]
    names = agreement.names[::-1]  # upsetplot draws from the bottom up
    index = pd.MultiIndex.from_tuples([[name in column.right for name in names] for column in columns], names=names)
    counts = pd.Series([column.count for column in columns], index)
    with drawing() as canvas:
        plot = _UpSet(counts, sort_by="input", sort_categories_by="input", min_subset_size=min(c.count for c in shown))
        for name in names:
            plot.style_categories([name], bar_facecolor=colours[name])
        axes = plot.plot(canvas)
        axes["intersections"].set_ylabel("Images")
        axes["totals"].set_xlabel("Total right")
        for bars in (axes["intersections"], axes["totals"]):
            bars.grid(False)
            bars.bar_label(bars.containers[0], fmt="{:,.0f}", fontsize=8, padding=2)
        axes["totals"].set_xlim(1.5 * max(1, agreement.correct.sum(axis=1).max()), 0)
        return saved(canvas, file_format)
