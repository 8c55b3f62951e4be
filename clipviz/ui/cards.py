"""Picture cards, drawn by a small component so that the picture itself can be clicked and text is never markup."""

import base64
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypedDict

import streamlit as st

_HERE = Path(__file__).parent
_SOURCES: dict[str, Any] = {kind: (_HERE / f"cards.{kind}").read_text(encoding="utf-8") for kind in ("css", "js")}


class Line(TypedDict, total=False):
    text: str
    value: str
    source: str  # who says so
    colour: str
    right: bool
    fill: float  # 0 to 1


class Card(TypedDict, total=False):
    id: str
    picture: str | None
    title: str
    lines: list[Line]


def data_url(webp: bytes | None) -> str | None:
    return "data:image/webp;base64," + base64.b64encode(webp).decode() if webp else None


def cards(
    items: Sequence[Card],
    key: str,
    *,
    min_width: int = 192,
    on_click: Callable[[str], None] | None = None,
    stretch: bool = False,
    columns: int | None = None,
) -> None:
    def clicked() -> None:
        if on_click:
            on_click(st.session_state[key]["clicked"])

    component = st.components.v2.component("clipviz_cards", **_SOURCES)
    repeat = columns or ("auto-fit" if stretch else "auto-fill")
    layout = f"repeat({repeat}, minmax({0 if columns else min_width}px, 1fr))"
    data = {"cards": items, "layout": layout, "clickable": on_click is not None}
    component(key=key, data=data, on_clicked_change=clicked)
