"""Why normalization changes predictions."""

from dataclasses import dataclass

import numpy as np

from clipviz.analysis.normalization import lengths
from clipviz.analysis.predictions import Predictions
from clipviz.analysis.study import Study


@dataclass(frozen=True)
class Geometry:
    text_lengths: np.ndarray  # of each class's raw feature
    modality_gap: float  # distance between the mean unit image feature and the mean unit text feature

    @property
    def text_length_spread(self) -> float:
        """Standard deviation over mean."""
        return float(self.text_lengths.std() / self.text_lengths.mean())


def geometry(study: Study, backbone: str) -> Geometry:
    gap = study.image_statistics(backbone)["test"] - study.class_features(backbone, unit_length=True).mean(axis=0)
    return Geometry(lengths(study.class_features(backbone, unit_length=False)), float(lengths(gap)))


def class_shares(predictions: Predictions) -> tuple[np.ndarray, np.ndarray]:
    """For each class id: its share of the guesses, and its share of the labels."""
    width, count = int(predictions.classes[-1]) + 1, len(predictions.rows)
    guessed, labelled = (np.bincount(ids, minlength=width) for ids in (predictions.predicted, predictions.labels))
    return guessed / count, labelled / count
