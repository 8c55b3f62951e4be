"""A static site that works from file:// and asks nothing of the network."""

import json
import shutil
from importlib.resources import files
from pathlib import Path

from plotly.io.json import to_json_plotly

from clipviz.errors import ClipvizError
from clipviz.paths import plotly_script
from clipviz.share.exporting import Export
from clipviz.share.pictures import write_pictures
from clipviz.share.site_pages import site_content

_BYTES_AN_ABSENT_PICTURE = 7


def write_site(export: Export, folder: Path) -> None:
    shutil.copytree(str(files("clipviz.share") / "static"), folder, dirs_exist_ok=True)
    dashboard = files("clipviz") / "ui"
    cards, chart = ((dashboard / name).read_text(encoding="utf-8") for name in ("cards.js", "chart.js"))
    contents = [site_content(study, export.options.normalization, export.progress) for study in export.studies]
    texts = {
        "plotly.js": plotly_script().read_text(encoding="utf-8"),
        "cards.js": cards.replace("export default function", "function drawCards"),  # file:// cannot load a module
        "chart.js": chart.replace("export default function", "function mountChart"),
        "data.js": f"const DATASETS = {to_json_plotly(contents)};\n",
    } | {
        name: (dashboard / name).read_text(encoding="utf-8")
        for name in ("cards.css", "shell.css", "logo.svg", "icon.svg")
    }
    for name, text in texts.items():
        (folder / name).write_text(text, encoding="utf-8")

    images = sum(len(study.test_rows) for study in export.studies)
    fixed = sum(file.stat().st_size for file in folder.iterdir()) + _BYTES_AN_ABSENT_PICTURE * images + 50_000
    if not fixed <= export.options.megabytes * 1e6:
        raise ClipvizError(f"The site takes {fixed / 1e6:.1f} MB before any picture. Raise --megabytes.")
    absent, note = write_pictures(
        export.studies, folder / "pictures", export.options.megabytes * 1e6 - fixed, export.progress
    )
    (folder / "pictures.js").write_text(
        f"const PICTURES = {json.dumps({'absent': absent, 'note': note})};\n", encoding="utf-8"
    )
    export.notes.extend([note] if note else [])
