"""Classify new image files with a fitted model. This runs the backbones, and so imports torch."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from clipviz.data.folders import image_files
from clipviz.data.images import UnreadableImage, decode
from clipviz.encode import passes
from clipviz.encode.passes import Progress, no_progress
from clipviz.encode.pixels import THREADS
from clipviz.ensemble.model import Model
from clipviz.errors import ClipvizError

if TYPE_CHECKING:
    from clipviz.encode.backbone import Backbone

_BATCH = 64


def predict(model: Model, inputs: Iterable[str | Path], *, progress: Progress = no_progress) -> pd.DataFrame:
    """path, class_id, label, confidence (0 to 1) and error, for each image file or each image under a folder.

    A file that cannot be read has its reason in `error`, and no label.
    """
    files = list(_expand(inputs))
    records = {member.name: member.record for member in model.members}
    backbones = {name: passes.load_recorded(record) for name, record in records.items()}
    crops = list({backbone.preprocess for backbone in backbones.values()})

    def read(file: Path) -> dict | str:
        try:
            image = decode(file.read_bytes())
        except (UnreadableImage, OSError) as error:
            return str(error)
        return {crop: crop(image) for crop in crops}

    rows = []
    with ThreadPoolExecutor(THREADS) as pool:
        for start in range(0, len(files), _BATCH):
            progress("Classifying", start, len(files))
            part = files[start : start + _BATCH]
            pictures = list(pool.map(read, part))
            answers = iter(_classify(model, backbones, [each for each in pictures if isinstance(each, dict)]))
            for file, picture in zip(part, pictures, strict=True):
                rows.append({"path": str(file)} | ({"error": picture} if isinstance(picture, str) else next(answers)))
    progress("Classifying", len(files), len(files))
    return pd.DataFrame(rows, columns=["path", "class_id", "label", "confidence", "error"]).astype(
        {"class_id": "Int64"}
    )


def _classify(model: Model, backbones: dict[str, "Backbone"], pictures: list[dict]) -> list[dict]:
    if not pictures:
        return []
    dtypes = {member.name: member.record.dtype for member in model.members}
    embedded: dict[tuple[str, int], np.ndarray] = {}  # both stages of a cascade may ask for the same

    def features(name: str, rows: np.ndarray) -> np.ndarray:
        backbone = backbones[name]
        if new := [row for row in rows.tolist() if (name, row) not in embedded]:
            vectors = backbone.encode_images(np.stack([pictures[row][backbone.preprocess] for row in new]))
            # Rounded as the cache rounds them, so that the answers are the dashboard's.
            embedded.update(zip([(name, row) for row in new], vectors.astype(dtypes[name]), strict=True))
        return np.stack([embedded[name, row] for row in rows.tolist()])

    columns, probabilities = model.scores(features, np.arange(len(pictures))).top(1)
    return [
        {"class_id": column, "label": model.classes[column], "confidence": probability}
        for column, probability in zip(columns[:, 0].tolist(), probabilities[:, 0].tolist(), strict=True)
    ]


def _expand(inputs: Iterable[str | Path]) -> Iterator[Path]:
    for path in (Path(each).expanduser() for each in inputs):
        files = list(image_files(path)) if path.is_dir() else [path] if path.exists() else []
        if not files:
            raise ClipvizError(f"{path} {'holds no images' if path.exists() else 'does not exist'}.")
        yield from files
