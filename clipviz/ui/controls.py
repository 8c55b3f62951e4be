"""Widgets whose values live in the URL, and charts that answer clicks."""

from collections.abc import Callable, Sequence
from typing import Any

import plotly.graph_objects as go
import streamlit as st

_CHART_CONFIG = {
    "displaylogo": False,
    "modeBarButtonsToRemove": ["select2d", "lasso2d", "zoom2d", "pan2d", "autoScale2d"],
}


def switch(label: str, options: Sequence[str], key: str, *, default: str | None = None, **style: Any) -> str:
    """One of a few options that clipviz names. Users' text belongs in `pick`, which does not read Markdown."""
    default = default or options[0]
    return st.segmented_control(label, options, default=default, required=True, key=key, bind="query-params", **style)


def pick(label: str, options: Sequence[Any], key: str, **style: Any) -> Any:
    return st.selectbox(label, options, key=key, bind="query-params", **style)


def pick_class(label: str, class_labels: Sequence[str], key: str) -> int | None:
    chosen = pick(label, class_labels, key, index=None, placeholder="Any")
    return None if chosen is None else class_labels.index(chosen)


def set_controls(**values: Any) -> None:
    st.session_state.update(values)


def chart(figure: go.Figure, key: str, on_click: Callable[[Any], None] | None = None) -> None:
    """`on_click` gets the value that the figure attached to the clicked point."""

    def clicked() -> None:
        points = [point for point in st.session_state[key].selection.points if "customdata" in point]
        if points and on_click:
            data = points[0]["customdata"]
            on_click(data["0"] if isinstance(data, dict) else data[0])

    figure.update_layout(template="streamlit", modebar={"bgcolor": "rgba(0,0,0,0)"})
    st.plotly_chart(
        figure,
        key=key,
        on_select=clicked if on_click else "ignore",
        selection_mode="points",
        config=_CHART_CONFIG | {"toImageButtonOptions": {"format": "svg", "filename": key}},
    )
