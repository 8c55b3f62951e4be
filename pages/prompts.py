"""Edit templates and class names, and see which images change."""

import pandas as pd
import streamlit as st

from clipviz.analysis.statistics import compare
from clipviz.data.tables import distinct_lines
from clipviz.errors import ClipvizError
from clipviz.figures import prose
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
    name = st.session_state[f"name.{edition}"].strip()
    with words.toasting():
        if name in ("", DEFAULT_PROMPTS) or (name != opened and name in workspace.prompt_set_names()):
            raise ClipvizError("Give it a name that no other prompt set has.")
        workspace.save_prompt_set(worker().prompt_set(study, name, templates, names, study.backbones))
        controls.set_controls(prompts=name)


worker()  # it loads torch while the user types
workspace, opened = Workspace(study.dataset), st.session_state.get("prompts", "")
first_templates, first_names = study.templates, study.class_names
if opened not in workspace.prompt_set_names():
    opened = ""
elif opened != study.prompts:  # out of date, so the study fell back to the default; it can be kept again from here
    stale = workspace.prompt_set(opened)
    renamed = dict(zip(stale.classes, stale.class_names, strict=True))
    first_templates, first_names = list(stale.templates), [renamed.get(name, name) for name in study.classes]
edition = f"{study.name}.{opened}.{study.prompt_fingerprint}"
if f"names.{edition}" not in st.session_state:  # a table editor forgets its edits when its page is left
    st.session_state[f"start.{edition}"] = st.session_state.get(f"edited.{edition}", first_names)

words.title("Prompts")
headline = st.container()
left, right = st.columns(2, gap="large")
typed = left.text_area(
    "Templates, one a line, with {} for the class name",
    "\n".join(first_templates),
    height=EDITOR_HEIGHT,
    key=f"templates.{edition}",
    persist_state="session",
)
table = right.data_editor(
    pd.DataFrame({"Class": study.class_labels, "Name in prompts": st.session_state[f"start.{edition}"]}),
    disabled=["Class"],
    hide_index=True,
    height=EDITOR_HEIGHT,
    key=f"names.{edition}",
)
templates = distinct_lines(typed)
names = st.session_state[f"edited.{edition}"] = table["Name in prompts"].fillna("").str.strip().tolist()

with st.container(horizontal=True, vertical_alignment="bottom", gap="medium"):
    backbone = controls.pick("Backbone", shown.backbones, "of", width=200)
    side = controls.switch(
        "Score on",
        ["Training", "Test"] if len(study.train_rows) else ["Test"],
        "rows",
        help="Prompts chosen by their test accuracy make that accuracy too high.",
    )
    with st.popover("Keep as a prompt set", icon=":material/bookmark_add:"), st.form("keep", border=False):
        st.text_input("Name", opened, max_chars=60, key=f"name.{edition}")
        st.caption("It then appears in the sidebar. The open set’s own name replaces it.")
        st.form_submit_button("Keep", on_click=keep)
    if opened:
        with st.popover("Delete", icon=":material/delete:"):
            st.button("Delete this prompt set for good", on_click=workspace.delete_prompt_set, args=(opened,))

rows = study.train_rows if side == "Training" else study.test_rows
before = study.predictions(backbone, shown.normalization, rows=rows).renamed("Before")
if (templates, names) == (study.templates, study.class_names):
    with headline:
        words.finding(
            f"With these prompts, {prose.bold(backbone)} is right on {prose.bold(f'{before.accuracy:.1%}')} of the "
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
        f"The edit takes {prose.bold(backbone)} from {before.accuracy:.1%} to {prose.bold(f'{after.accuracy:.1%}')} on "
        f"the {side.lower()} images: {prose.bold(f'{100 * gain.value:+.1f} points')} ({100 * gain.low:+.1f} to "
        f"{100 * gain.high:+.1f})."
    )
colours = {"Before": NEUTRAL, "After": ACCENT}
views = {
    "Fixed": lambda: gallery(comparison.rescued, [before, after], "that the edit fixes", colours),
    "Broken": lambda: gallery(comparison.broken, [before, after], "that the edit breaks", colours),
}
controls.tabs(views, "flips")
