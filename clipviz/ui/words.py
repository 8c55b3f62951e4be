"""Sentences on a page. Users' text passes through here so that it stays text."""

import html
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import streamlit as st

from clipviz.ensemble.trainer import CannotFit
from clipviz.errors import ClipvizError, explain


def escape(text: str) -> str:
    """For labels and alerts, which Streamlit reads as Markdown."""
    return re.sub(r"([!-/:-@\[-`{-~])", r"\\\1", text)


def bold(text: object) -> str:
    """For `finding` and `aside`, which take HTML."""
    return f"<b>{html.escape(str(text))}</b>"


def plain(text: str) -> str:
    return html.escape(text)


def title(text: str) -> None:
    st.container(key="page-title").title(text, anchor=False)


def section(text: str) -> None:
    st.subheader(text, anchor=False)


def finding(markup: str) -> None:
    st.html(f'<p class="finding">{markup}</p>')


def aside(markup: str) -> None:
    st.html(f'<p class="aside">{markup}</p>')


def notice(text: str, *, serious: bool = False) -> None:
    st.html(f'<p class="notice{" serious" if serious else ""}">{plain(text)}</p>')


def error(problem: ClipvizError | OSError) -> None:
    st.error(escape(explain(problem)).replace("\n", "  \n"), icon=":material/error:")


@contextmanager
def explaining() -> Iterator[None]:
    """Show a problem in place, and go on with the rest of the page."""
    try:
        yield
    except (ClipvizError, OSError) as problem:
        error(problem)


@contextmanager
def toasting() -> Iterator[None]:
    try:
        yield
    except (ClipvizError, OSError) as problem:
        st.toast(escape(explain(problem)), icon=":material/error:", duration="long")


@contextmanager
def explaining_misfits(kind: type[ClipvizError] = CannotFit) -> Iterator[None]:
    """End the page with the reason why this dataset cannot give it. Nothing is wrong, so it is no error."""
    try:
        yield
    except kind as reason:
        st.info(escape(str(reason)), icon=":material/info:")
        st.stop()


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 'es' if noun.endswith('s') else 's'}"


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


def join(items: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))
