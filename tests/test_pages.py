"""Pages without a browser: they draw for awkward datasets, and their numbers are the library's."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from streamlit.testing.v1 import AppTest

import clipviz
from clipviz.paths import app_folder

PAGES = sorted(file.stem for file in (app_folder() / "pages").glob("*.py"))
OTHER_VIEWS = [
    ("agreement", {"tab": "Pairs and families"}),
    ("images", {"show": "Confusions"}),
    ("images", {"show": "Suspected label errors", "image": "image-0.png"}),
    ("calibration", {"below": "Images in a bin", "layout": "Overlaid", "binning": "Mass", "norm": "UN"}),
    ("calibration", {"classifier": "Linear probe"}),
    ("agreement", {"classifier": "Linear probe"}),
    ("ensembles", {"result": "All methods", "classifier": "Linear probe"}),
    ("ensembles", {"result": "Labels a class", "method": "Fusion", "norm": "UN"}),
    ("ensembles", {"result": "Every subset", "method": "Conf"}),
    ("alphas", {"by": "By class", "image": "image-0.png"}),
    ("alphas", {"by": "By who was right"}),
    ("alphas", {"by": "Map", "loop": "-9_-9_9_-9_0_9"}),
    ("deploy", {"options": "Mistakes"}),
    ("prompt_tuning", {"tuning": "Experiments"}),
]


def visit(page, **query):
    app = AppTest.from_file(Path(clipviz.__file__).parent / "ui" / "shell.py", default_timeout=120)
    app.query_params.update(query)
    app.switch_page(str(app_folder() / "pages" / f"{page}.py")).run()
    assert not app.exception, app.exception[0].stack_trace
    assert app.title[0].value == page.replace("_", " ").capitalize()
    return app


def sentences(app):
    return " ".join(element.proto.body for element in app.get("html")).replace("<b>", "").replace("</b>", "")


@pytest.mark.parametrize(
    "shape",
    [
        {"backbones": ["alone"]},
        {"classes": ["only"]},
        {"train": 0},
        {"train": 1, "test": 1},
        {"classes": ["707", "707", "<b>x</b>"], "backbones": ["$a$", "![](b)"]},
    ],
    ids=str,
)
def test_every_view_draws_for_awkward_datasets(make_study, shape):
    make_study(**{"train": 4, "test": 5} | shape)
    for page, query in [*((page, {}) for page in PAGES), *OTHER_VIEWS]:
        assert not visit(page, **query).error, page


def test_the_overview_shows_the_reports_numbers(make_study, cli):
    make_study()
    reported = cli("report", "synthetic", "--normalization", "DN", "--backbone", "one", "--backbone", "three", "--json")
    table = visit("overview", norm="DN", backbone=["one", "three"]).dataframe[0].value
    assert table["accuracy"].tolist() == pytest.approx([row["accuracy"] for row in reported])


def test_filters_come_from_the_link(make_study):
    study = make_study()
    one, two = study.predictions("one"), study.predictions("two")
    counts = np.bincount(one.labels[~one.correct & two.correct])
    expected, label = counts.max(), study.classes[counts.argmax()]
    assert expected > 1
    assert f">{expected} images" in sentences(visit("images", **{"is.one": "Wrong", "is.two": "Right", "label": label}))


def test_a_link_to_an_unknown_dataset_says_so(make_study):
    make_study()
    assert "not cached here" in visit("overview", dataset="gone").warning[0].value


def test_a_typed_link_is_understood_or_corrected_aloud(make_study):
    make_study()
    app = visit("ensembles", method="fusion", shots="3", backbone="nope", norm="dn")
    assert "Fusion reaches" in sentences(app) and "with 18 labels" in sentences(app)
    assert app.session_state["view"].normalization == "DN"
    assert ["nope" in toast.value for toast in app.toast] == [True]


def test_no_page_imports_torch():
    code = (
        "import sys, test_pages; [test_pages.visit(page, dataset='clipart') for page in test_pages.PAGES]; "
        "assert not {'torch', 'open_clip'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parent, check=True)
