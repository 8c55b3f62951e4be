"""What every classifier gives: a summary of its logits for each image."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from clipviz.analysis.normalization import chunks
from clipviz.errors import ClipvizError

TOP = 5


class Scores(NamedTuple):
    """A classifier's output, N x C. Probabilities are the softmax of `logits`."""

    logits: np.ndarray
    votes: np.ndarray | None = None  # where given, these rank the classes in place of the logits

    @property
    def ranking(self) -> np.ndarray:
        return self.logits if self.votes is None else self.votes

    def top(self, k: int) -> tuple[np.ndarray, np.ndarray]:
        """The best k columns of each row, and their probabilities."""
        columns = top_columns(self.ranking, k)
        return columns, np.take_along_axis(softmax(self.logits), columns, 1)


@dataclass(frozen=True, eq=False)
class Predictions:
    """One classifier's answers. Each array has an entry for each of `rows`; classes are the study's ids."""

    name: str
    fingerprint: str  # of the study's images and labels
    rows: np.ndarray
    classes: np.ndarray  # the candidates, ascending
    labels: np.ndarray
    top_classes: np.ndarray  # N x min(TOP, C); a tie goes to the lower id
    top_probabilities: np.ndarray
    true_rank: np.ndarray  # 0 where the first guess is right
    true_log_probability: np.ndarray
    entropy: np.ndarray
    squared_norm: np.ndarray  # of the probability vector, for the Brier score
    scores: Callable[[np.ndarray], Scores]  # for any of the study's rows, over `classes`

    @property
    def predicted(self) -> np.ndarray:
        return self.top_classes[:, 0]

    @property
    def confidence(self) -> np.ndarray:
        return self.top_probabilities[:, 0]

    @cached_property
    def correct(self) -> np.ndarray:
        return self.predicted == self.labels

    @property
    def accuracy(self) -> float:
        return float(self.correct.mean())

    def renamed(self, name: str) -> "Predictions":
        return replace(self, name=name)

    def top_k_accuracy(self, k: int) -> float:
        return float((self.true_rank < k).mean())


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


def softmax(logits: np.ndarray) -> np.ndarray:
    # The floor keeps denormal numbers, which are slow, out of later products.
    weights = np.exp(np.maximum(logits - logits.max(axis=-1, keepdims=True), -60))
    weights /= weights.sum(axis=-1, keepdims=True)
    return weights


def entropy(probabilities: np.ndarray) -> np.ndarray:
    return -np.einsum("...c,...c->...", probabilities, np.log(np.maximum(probabilities, 1e-30)))


def top_columns(scores: np.ndarray, k: int) -> np.ndarray:
    """N x min(k, C), best first. Repeated argmax breaks ties by position and beats a sort for small k."""
    remaining, everyone = scores.copy(), np.arange(len(scores))
    top = np.empty((len(scores), min(k, scores.shape[1])), np.intp)
    for place in range(top.shape[1]):
        top[:, place] = remaining.argmax(axis=1)
        remaining[everyone, top[:, place]] = -np.inf
    return top


def summarize(
    name: str,
    scores: Callable[[np.ndarray], Scores],
    *,
    rows: np.ndarray,
    labels: np.ndarray,
    classes: np.ndarray,
    fingerprint: str = "",
) -> Predictions:
    """Score `rows` in chunks, so that the full logits never exist at once."""
    if not len(rows):
        raise ClipvizError("There are no images to score.")
    columns = np.searchsorted(classes, labels)
    parts = [
        _summarize(scores(rows[at]), columns[at]) for at in chunks(np.arange(len(rows)), max(2 * len(classes), 2048))
    ]
    top, probabilities, rank, true_log_probability, entropy, squared_norm = map(
        np.concatenate, zip(*parts, strict=True)
    )
    return Predictions(
        name, fingerprint, rows, classes, labels, classes[top], probabilities.astype(np.float64), rank,
        true_log_probability.astype(np.float64), entropy, squared_norm.astype(np.float64), scores,
    )  # fmt: skip


def _summarize(scores: Scores, true_columns: np.ndarray) -> tuple[np.ndarray, ...]:
    ranking, true_column = scores.ranking, true_columns[:, None]
    top = top_columns(ranking, TOP)
    true_score = np.take_along_axis(ranking, true_column, 1)
    ahead = np.where(np.arange(ranking.shape[1]) < true_column, ranking >= true_score, ranking > true_score)
    log_probabilities = log_softmax(scores.logits)
    probabilities = np.exp(log_probabilities)
    return (
        top,
        np.take_along_axis(probabilities, top, 1),
        ahead.sum(axis=1),
        np.take_along_axis(log_probabilities, true_column, 1)[:, 0],
        entropy(probabilities),
        np.einsum("nc,nc->n", probabilities, probabilities),
    )


def check_comparable(members: Sequence[Predictions]) -> None:
    first = members[0]
    for other in members[1:]:
        if other.fingerprint != first.fingerprint or not np.array_equal(other.rows, first.rows):
            raise ClipvizError(f"{first.name} and {other.name} were scored on different images.")
        if not np.array_equal(other.classes, first.classes):
            raise ClipvizError(f"{first.name} and {other.name} chose among different classes.")
