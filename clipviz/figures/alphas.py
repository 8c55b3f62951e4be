"""NNC's per-image weights."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from clipviz.ensemble.alphas import Breakdown
from clipviz.figures.grids import grid
from clipviz.figures.style import (
    ACCENT,
    Colours,
    Figure,
    Trace,
    click_targets,
    figure,
    literal,
    named_axis,
    translucent,
)


def alpha_boxes(alphas: pd.DataFrame, colours: Colours) -> Figure:
    """The paper's Figure 8, with whiskers at the 5th and 95th percentiles. A click gives the backbone."""
    quantiles, names = alphas.quantile([0.05, 0.25, 0.5, 0.75, 0.95]), list(alphas.columns)
    fields = ("lowerfence", "q1", "median", "q3", "upperfence")
    boxes = [
        {"type": "box", "orientation": "h", "y": [place], "width": 0.55, "hoverinfo": "skip"}
        | {field: [value] for field, value in zip(fields, quantiles[name], strict=True)}
        | {"line": {"color": colours[name]}, "fillcolor": translucent(colours[name], 0.3)}
        for place, name in enumerate(names)
    ]
    hover = [f"{literal(name)}: median {quantiles.at[0.5, name]:.2f}" for name in names]
    left = min(0, quantiles.to_numpy().min()) - 0.03
    return figure(
        [*boxes, click_targets(list(range(len(names))), 1 - left, names, hover, orientation="h", base=left)],
        height=48 * len(names) + 70,
        xaxis={"title": "Weight, over the largest weight", "range": [left, 1], "showgrid": True, "zeroline": True},
        yaxis=named_axis(names, downward=True),
    )


def alpha_grid(means: pd.DataFrame, row_names: Sequence[str]) -> Figure:
    """A click gives [row, column]."""
    values = means.to_numpy()
    text = [[f"{value:.2f}" for value in row] for row in values]
    return grid(row_names, list(means.columns), values, text, row_height=26, y_axis={"width": 60})


def alpha_map(
    points: np.ndarray, dominant: np.ndarray, hover: np.ndarray, colours: Colours, outline: np.ndarray | None
) -> Figure:
    dots = [
        {"type": "scatter", "mode": "markers", "name": literal(name), "hoverinfo": "text"}
        | {"x": points[dominant == name, 0], "y": points[dominant == name, 1]}
        | {"hovertext": [literal(label) for label in hover[dominant == name]]}
        | {"marker": {"color": colours[name], "size": 7 if len(points) < 2000 else 4.5, "opacity": 0.85}}
        for name in pd.Series(dominant).value_counts().index  # the rarest are drawn on top
    ]
    drawn = [] if outline is None else ["M" + "L".join(f"{x},{y}" for x, y in outline) + "Z"]
    style = {"type": "path", "line": {"color": ACCENT}, "fillcolor": translucent(ACCENT, 0.08)}
    hidden = {"visible": False, "fixedrange": False}
    return figure(
        dots,
        height=520,
        showlegend=True,
        legend={"orientation": "h", "y": 1, "yanchor": "bottom", "itemsizing": "constant"},
        dragmode="lasso",
        shapes=[style | {"path": path} for path in drawn],
        xaxis=hidden,
        yaxis=hidden,
    )


def contribution_bars(
    breakdown: Breakdown, names: Sequence[str], class_labels: Sequence[str], colours: Colours
) -> Figure:
    places, totals = list(range(len(breakdown.classes))), breakdown.contributions.sum(axis=0)
    bars: list[Trace] = [
        {"type": "bar", "orientation": "h", "x": part, "y": places, "width": 0.6, "marker": {"color": colours[name]}}
        | {"name": f"{alpha:.2f} × {literal(name)}", "hovertemplate": "%{x:.2f}"}
        for name, alpha, part in zip(names, breakdown.alphas, breakdown.contributions, strict=True)
    ]
    ends = np.maximum(breakdown.contributions, 0).sum(axis=0)
    sums = {"type": "scatter", "mode": "text", "x": ends, "y": places, "text": [f"  = {total:.1f}" for total in totals]}
    sums |= {"textposition": "middle right", "showlegend": False, "hoverinfo": "skip", "cliponaxis": False}
    return figure(
        [*bars, sums],
        height=30 * len(places) + 100,
        showlegend=True,
        barmode="relative",
        barcornerradius=0,
        margin={"l": 8, "r": 48, "t": 8, "b": 8},
        xaxis={"title": "Weight × logit, above that backbone’s mean logit", "zeroline": True},
        yaxis=named_axis([class_labels[index] for index in breakdown.classes], downward=True),
    )
