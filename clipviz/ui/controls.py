"""Widgets whose values live in the URL."""

import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import pandas as pd
import streamlit as st
from streamlit.delta_generator import DeltaGenerator
from streamlit.errors import StreamlitAPIException

from clipviz.data.tables import to_csv
from clipviz.ui import words


def switch(label: str, options: Sequence[str], key: str, *, default: str | None = None, **style: Any) -> str:
    """One of a few options that clipviz names. Users' text belongs in `pick`, which does not read Markdown."""
    default = default or options[0]
    _read_link(key, options, str)
    return st.segmented_control(label, options, default=default, required=True, key=key, bind="query-params", **style)


def pick(label: str, options: Sequence[Any], key: str, **style: Any) -> Any:
    _read_link(key, options, style.get("format_func", str))
    return st.selectbox(label, options, key=key, bind="query-params", **style)


def pick_some(label: str, options: Sequence[Any], key: str, **style: Any) -> list[Any]:
    _read_link(key, options, style.get("format_func", str), several=True)
    return st.multiselect(label, options, key=key, bind="query-params", **style)


def pick_class(label: str, class_labels: Sequence[str], key: str) -> int | None:
    chosen = pick(label, class_labels, key, index=None, placeholder="Any")
    return None if chosen is None else class_labels.index(chosen)


def set_controls(**values: Any) -> None:
    st.session_state.update(values)
    # Streamlit writes a value to the URL only for a widget that it has drawn before, and then refuses this.
    for key, value in values.items():
        with suppress(StreamlitAPIException):
            st.query_params[key] = value


def note_page(title: str) -> None:
    st.session_state.update(previous_page=st.session_state.get("current_page"), current_page=title)


def carry(**values: Any) -> None:
    """Keep these for the next page that draws them. Streamlit drops a page's own values when it is left."""
    st.session_state.setdefault("carried", {}).update(values)


def carried(key: str) -> str:
    kept = st.session_state.get("carried", {})
    if key in kept and st.session_state["previous_page"] != st.session_state["current_page"]:
        set_controls(**{key: kept[key]})
    return key


def tabs(views: Mapping[str, Callable[[], None]], key: str) -> None:
    """Only the open tab is computed."""
    for tab, draw in zip(st.tabs(list(views), key=key, bind="query-params"), views.values(), strict=True):
        if tab.open:
            with tab:
                draw()


def csv_button(table: Callable[[], pd.DataFrame], name: str, label: str = "CSV", *, disabled: bool = False) -> None:
    st.download_button(
        label,
        lambda: to_csv(table()).encode("utf-8-sig"),  # the byte-order mark makes Excel read it as UTF-8
        file_name=f"{name}.csv",
        mime="text/csv",
        key=f"csv.{name}",
        icon=":material/download:",
        on_click="ignore",
        disabled=disabled,
    )


@contextmanager
def uploaded(file: Any) -> Iterator[Path | None]:
    """An uploader's file on disk, for the readers that take a path."""
    with tempfile.TemporaryDirectory() as folder:
        if copy := file and Path(folder, "upload" + Path(file.name).suffix):
            copy.write_bytes(file.getvalue())
        yield copy


def tile(place: DeltaGenerator, label: str, value: str, detail: str) -> None:
    place.metric(label, value, delta_description=detail)


def _read_link(key: str, options: Sequence[Any], label_of: Callable[[Any], str], *, several: bool = False) -> None:
    """On arrival, take a link's values in any letter case, and name those that Streamlit would drop in silence."""
    linked = st.query_params.get_all(key) if st.session_state["previous_page"] is None else []
    if set(linked) <= {"", *map(label_of, options)}:
        return
    known = {spell(option).lower(): option for option in options for spell in (str, label_of)}
    if unknown := [value for value in linked if value.lower() not in known]:
        st.toast(
            words.escape(f"The link’s {key}={unknown[0]} is not available here."),
            icon=":material/link_off:",
            duration="long",
        )
    if found := [known[value.lower()] for value in linked if value.lower() in known]:
        st.session_state[key] = found if several else found[-1]
