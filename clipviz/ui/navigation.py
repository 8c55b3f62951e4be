"""The pages, and links between them."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import streamlit as st

from clipviz import access
from clipviz.paths import app_folder

_ICONS = {
    "overview": "dashboard",
    "normalization": "straighten",
    "agreement": "join_inner",
    "images": "photo_library",
    "calibration": "speed",
    "ensembles": "merge",
    "alphas": "balance",
    "deploy": "rocket_launch",
    "prompts": "edit_note",
    "prompt_tuning": "tune",
    "shift": "blur_on",
    "datasets": "folder_open",
    "share": "ios_share",
}
_PRIVATE = ("prompts", "datasets", "share")  # they write, read paths or load models
VERDICTS = ("Right", "Wrong", "Either")


def page_file(name: str) -> Path:
    return app_folder() / "pages" / f"{name}.py"


def pages() -> list[Any]:
    return [
        st.Page(
            page_file(name),
            title=name.replace("_", " ").capitalize(),
            icon=f":material/{icon}:",
            default=name == "overview",
        )
        for name, icon in _ICONS.items()
        if not (name in _PRIVATE and access.public())
    ]


def verdict_key(backbone: str) -> str:
    return f"is.{backbone}"


def show_images(*, right: Iterable[str] = (), wrong: Iterable[str] = (), label: str | None = None) -> None:
    """Go to the Images page with these filters."""
    filters = {verdict_key(name): "Right" for name in right} | {verdict_key(name): "Wrong" for name in wrong}
    st.switch_page(page_file("images"), query_params=filters | ({"label": label} if label else {}))
