"""Why one normalization beats another."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from clipviz.analysis import published
from clipviz.analysis.geometry import class_shares
from clipviz.analysis.predictions import Predictions
from clipviz.analysis.report import ORACLE
from clipviz.analysis.study import Study
from clipviz.figures.grids import percent_grid
from clipviz.figures.style import (
    ACCENT,
    NEUTRAL,
    Figure,
    click_data,
    click_targets,
    figure,
    literal,
    named_axis,
    translucent,
)

_COLOURS = (translucent(NEUTRAL, 0.75), ACCENT)
_CLASSES_SHOWN = 10


def accuracy_grid(study: Study, table: pd.DataFrame) -> Figure:
    """`normalization_table`, with any published figures in brackets. A click gives [row, column]."""
    paper = pd.DataFrame({normalization: published.zero_shot(study, normalization) for normalization in table})
    measured, paper = (each.rename({ORACLE: "Oracle"}) for each in (table, paper))
    return percent_grid(measured, bold_row_best=True, bracketed=paper)


def guess_shares(choices: Mapping[str, Predictions], class_labels: Sequence[str]) -> Figure:
    """The classes that most exceed their true share under either normalization. A click gives the class id."""
    guessed = {name: 100 * class_shares(predictions)[0] for name, predictions in choices.items()}
    labelled = 100 * class_shares(next(iter(choices.values())))[1]
    most = np.max(list(guessed.values()), axis=0)
    shown = np.argsort(labelled - most, kind="stable")[:_CLASSES_SHOWN]
    places, names = np.arange(len(shown)), [class_labels[index] for index in shown]
    bars = [
        {"type": "bar", "orientation": "h", "y": places + shift, "x": shares[shown], "width": 0.36, "name": name}
        | {"marker": {"color": colour}, "hoverinfo": "skip"}
        for (name, shares), colour, shift in zip(guessed.items(), _COLOURS, (-0.19, 0.19), strict=False)
    ]
    truth = {"type": "scatter", "mode": "markers", "x": labelled[shown], "y": places, "name": "True share"}
    truth |= {
        "marker": {"symbol": "line-ns", "size": 20, "line": {"width": 3, "color": "#D55E00"}},
        "hoverinfo": "skip",
    }
    hover = [
        f"<b>{literal(class_labels[index])}</b>: {labelled[index]:.1f}% of labels<br>"
        + "<br>".join(f"{name}: {shares[index]:.1f}% of guesses" for name, shares in guessed.items())
        for index in shown
    ]
    return figure(
        [*bars, truth, click_targets(places.tolist(), most.max(), shown.tolist(), hover, orientation="h")],
        height=360,
        showlegend=True,
        xaxis={"title": "Share of all guesses (%)", "showgrid": True},
        yaxis=named_axis(names, downward=True),
    )


def length_against_share(
    text_lengths: np.ndarray, choices: Mapping[str, Predictions], class_labels: Sequence[str]
) -> Figure:
    """A click gives the class id."""
    dots = [
        {
            "type": "scatter",
            "mode": "markers",
            "x": text_lengths,
            "y": 100 * class_shares(predictions)[0],
            "name": name,
            "marker": {"color": colour, "size": 8},
            "customdata": click_data(range(len(class_labels))),
            "hovertext": [literal(label) for label in class_labels],
            "hovertemplate": "%{hovertext}: %{y:.1f}% of guesses",
        }
        for (name, predictions), colour in zip(choices.items(), _COLOURS, strict=False)
    ]
    return figure(
        dots,
        height=360,
        showlegend=True,
        xaxis={"title": "Length of the class’s raw text feature"},
        yaxis={"title": "Share of all guesses (%)"},
    )
