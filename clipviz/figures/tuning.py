"""Tuning runs: live curves, the calibration trade-off, and why it happens."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from clipviz.figures.style import ACCENT, NEUTRAL, OTHER_COLOURS, Colours, Figure, Trace, figure, literal, translucent
from clipviz.tuning.diagnostics import ZERO_SHOT

_RUN_COLOURS = ("#D55E00", ACCENT, *OTHER_COLOURS)
_GROUP_COLOURS = {"base": NEUTRAL, "new": ACCENT}
_TERMS = {
    "task": ("Task loss", "#D55E00"),
    "kg": ("KG drift", OTHER_COLOURS[0]),
    "text": ("Text drift", OTHER_COLOURS[1]),
    "image": ("Image drift", OTHER_COLOURS[2]),
    "logits": ("Logit drift", OTHER_COLOURS[3]),
    "dor": ("Outlier drift", ACCENT),
}


def run_colours(labels: Sequence[str]) -> Colours:
    return {ZERO_SHOT: NEUTRAL} | {label: _RUN_COLOURS[i % len(_RUN_COLOURS)] for i, label in enumerate(labels)}


def loss_curves(curves: Sequence[Mapping[str, float]], steps: int, height: int = 220) -> Figure:
    table = pd.DataFrame(curves)
    lines = [
        {
            "type": "scatter",
            "mode": "lines",
            "x": table.index + 1,
            "y": table[term],
            "name": name,
            "line": {"color": colour},
        }
        for term, (name, colour) in _TERMS.items()
        if term in table
    ]
    x_axis = {"title": "Step", "range": [0, max(steps, len(table))]}
    return figure(lines, height=height, showlegend=True, xaxis=x_axis, yaxis={"title": "Loss", "rangemode": "tozero"})


def distributions(
    values: Mapping[str, np.ndarray], colours: Colours, title: str, span: tuple[float, float] | None = None
) -> Figure:
    """Each name's share of values in 20 common bins."""
    edges = np.histogram_bin_edges(np.concatenate(list(values.values())), 20, span)
    steps = [
        {"type": "scatter", "mode": "lines", "name": literal(name, 40), "x": edges, "y": np.append(shares, shares[-1])}
        | {
            "line": {"shape": "hv", "color": colours[name]},
            "fill": "tozeroy",
            "fillcolor": translucent(colours[name], 0.12),
        }
        | {"hoverinfo": "skip"}
        for name, some in values.items()
        for shares in [100 * np.histogram(some, edges)[0] / len(some)]
    ]
    return figure(steps, height=320, showlegend=True, xaxis={"title": title}, yaxis={"title": "Share (%)"})


def divergence_against_confidence(rows: pd.DataFrame, colours: Colours) -> Figure:
    """Rows of `score_rows` for one group of classes. A bar drops from each run's confidence to its accuracy."""
    dots = []
    for name, run in rows.groupby("run", sort=False):
        excess, colour = run["confidence"] - run["accuracy"], colours[str(name)]
        dots.append(
            {
                "type": "scatter",
                "mode": "markers",
                "name": literal(str(name), 40),
                "x": run["divergence"],
                "y": run["confidence"],
                "marker": {"size": 12, "color": colour},
                "error_y": {"array": (-excess).clip(0), "arrayminus": excess.clip(0), "width": 0, "color": colour},
                "hovertemplate": "confidence %{y:.1f}%",
            }
        )
    axes = {"xaxis": {"title": "Feature divergence", "showgrid": True}, "yaxis": {"title": "Mean confidence (%)"}}
    return figure(dots, height=340, showlegend=True, **axes)


def sweep(table: pd.DataFrame, ticks: Sequence[str], title: str, measure: str) -> Figure:
    """`side_by_side`, with a row for each tick."""
    lines: list[Trace] = [
        {
            "type": "scatter",
            "mode": "lines+markers",
            "name": f"{group.capitalize()} classes",
            "x": list(ticks),
            "y": table[group],
        }
        | {"error_y": {"array": table[f"{group}_sd"], "width": 0}, "line": {"color": colour, "width": 2.5}}
        | {"hovertemplate": "%{y:.2f}"}
        for group, colour in _GROUP_COLOURS.items()
    ]
    return figure(
        lines, height=300, showlegend=True, xaxis={"title": title, "type": "category"}, yaxis={"title": measure}
    )
