"""Test images that a training image nearly repeats: resized, recompressed or slightly edited."""

import numpy as np

from clipviz.analysis.normalization import chunks, unit
from clipviz.analysis.study import Study

SKETCH_CORRELATION = 0.985
FEATURE_COSINE = 0.85
COSINE_WITHOUT_PICTURES = 0.99
_FLAT = 2  # grey levels of standard deviation, under which a sketch is only compression noise


def near_duplicates(study: Study) -> np.ndarray:
    """K x 2 rows: a test image, and the training image most like it.

    CLIP puts different pictures of one thing as close as two copies, so the search is on pixels, and CLIP confirms.
    """
    if not len(study.train_rows):
        return np.empty((0, 2), int)
    return study.remembered(_inputs(study), lambda: {"pairs": _search(study)})["pairs"]


def pass_on(study: Study, copy: Study) -> None:
    """To a copy that lacks the pictures to search."""
    pairs = near_duplicates(study)
    copy.remembered(_inputs(copy), lambda: {"pairs": pairs}, always=True)


def _inputs(study: Study) -> tuple[str, ...]:
    return "near duplicates", study.manifest.backbones[0], study.manifest.image_root


def _search(study: Study) -> np.ndarray:
    sketches, features = study.dataset.sketches(study.keys), study.image_features(study.backbones[0])
    pictured = sketches.any()

    def described(rows: np.ndarray) -> np.ndarray:
        if not pictured:
            return unit(features[rows])
        grey = sketches[rows].astype(np.float32)
        return unit(grey - grey.mean(axis=1, keepdims=True)) * (grey.std(axis=1, keepdims=True) > _FLAT)

    training, found = described(study.train_rows), []
    for rows in chunks(study.test_rows, len(training) // 8 + 1):
        likeness = described(rows) @ training.T
        nearest = likeness.argmax(axis=1)
        close = likeness[np.arange(len(rows)), nearest] >= (SKETCH_CORRELATION if pictured else COSINE_WITHOUT_PICTURES)
        found.append(np.column_stack([rows, study.train_rows[nearest]])[close])
    pairs = np.concatenate(found)
    return pairs[(unit(features[pairs[:, 0]]) * unit(features[pairs[:, 1]])).sum(axis=1) >= FEATURE_COSINE]
