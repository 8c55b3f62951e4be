"""Edit templates and class names, and see which images change."""

import pandas as pd
import streamlit as st

from clipviz.analysis.statistics import compare
from clipviz.errors import ClipvizError
from clipviz.figures.style import ACCENT, NEUTRAL
from clipviz.jobs.texts import TextWorker
from clipviz.store.records import DEFAULT_PROMPTS
from clipviz.store.workspace import Workspace
from clipviz.ui import controls, view, words
from clipviz.ui.gallery import gallery

EDITOR_HEIGHT = 230

shown = view.current()
study = shown.study


@st.cache_resource(on_release=TextWorker.close, show_spinner=False)
def worker() -> TextWorker:
    return TextWorker()


def keep() -> None:
    name = st.session_state["set_name"].strip()
    try:
        if name in ("", DEFAULT_PROMPTS):
            raise ClipvizError(f"Give the prompt set a name other than {DEFAULT_PROMPTS!r}.")
        Workspace(study.dataset).save_prompt_set(worker().prompt_set(study, name, templates, names, study.backbones))
        controls.set_controls(prompts=name)
    except ClipvizError as error:
        st.toast(words.escape(str(error)), icon=":material/error:", duration="long")


worker()  # it loads torch while the user types
words.title("Prompts")
headline = st.container()
left, right = st.columns(2, gap="large")
edition = f"{study.name}.{study.prompt_fingerprint}"
typed = left.text_area(
    "Templates, one a line, with {} for the class name",
    "\n".join(study.templates),
    height=EDITOR_HEIGHT,
    key=f"templates.{edition}",
    persist_state="session",
)
table = right.data_editor(
    pd.DataFrame({"Class": study.class_labels, "Name in prompts": study.class_names}),
    disabled=["Class"],
    hide_index=True,
    height=EDITOR_HEIGHT,
    key=f"names.{edition}",
)
templates = list(dict.fromkeys(filter(None, map(str.strip, typed.splitlines()))))
names = table["Name in prompts"].fillna("").str.strip().tolist()

with st.container(horizontal=True, vertical_alignment="bottom", gap="medium"):
    backbone = controls.pick("Backbone", shown.backbones, "of", width=200)
    side = controls.switch(
        "Score on",
        ["Training", "Test"] if len(study.train_rows) else ["Test"],
        "rows",
        help="Prompts chosen by their test accuracy make that accuracy too high.",
    )
    with st.popover("Keep as a prompt set", icon=":material/bookmark_add:"), st.form("keep", border=False):
        st.text_input("Name", "" if study.prompts == DEFAULT_PROMPTS else study.prompts, max_chars=60, key="set_name")
        st.caption("It then appears in the sidebar. A set with the same name is replaced.")
        st.form_submit_button("Keep", on_click=keep)

rows = study.train_rows if side == "Training" else study.test_rows
before = study.predictions(backbone, shown.normalization, rows=rows).renamed("Before")
if (templates, names) == (study.templates, study.class_names):
    with headline:
        words.finding(
            f"With these prompts, {words.bold(backbone)} is right on {words.bold(f'{before.accuracy:.1%}')} of the "
            f"{side.lower()} images. Edit a template or a name to see what changes."
        )
    gallery(~before.correct, [before.renamed(backbone)], "that it gets wrong")
    st.stop()

with words.explaining_misfits(ClipvizError), st.spinner("Embedding the prompts…"):
    edited = study.with_prompts(worker().prompt_set(study, "edited", templates, names, [backbone]))
after = edited.predictions(backbone, shown.normalization, rows=rows).renamed("After")
comparison = compare(after, before)
with headline:
    gain = comparison.gain
    words.finding(
        f"The edit takes {words.bold(backbone)} from {before.accuracy:.1%} to {words.bold(f'{after.accuracy:.1%}')} on "
        f"the {side.lower()} images: {words.bold(f'{100 * gain.value:+.1f} points')} ({100 * gain.low:+.1f} to "
        f"{100 * gain.high:+.1f})."
    )
colours = {"Before": NEUTRAL, "After": ACCENT}
views = {
    "Fixed": lambda: gallery(comparison.rescued, [before, after], "that the edit fixes", colours),
    "Broken": lambda: gallery(comparison.broken, [before, after], "that the edit breaks", colours),
}
controls.tabs(views, "flips")
