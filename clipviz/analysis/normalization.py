"""The four normalizations of Rodriguez-Opazo et al., each as a linear classifier over raw image features."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from clipviz.errors import ClipvizError

NORMALIZATIONS = ("UN", "DN", "L2", "DN+L2")
DEFAULT_NORMALIZATION = "L2"
_CHUNK_VALUES = 2**21


def widened(values: np.ndarray) -> np.ndarray:
    """Finite values as float32. Moving float16's bits into place is exact, and four times as fast as NumPy's cast."""
    if values.dtype != np.float16:
        return values.astype(np.float32, copy=False)
    bits = np.left_shift(values.view(np.int16), 13, dtype=np.int32)
    bits &= ~0x70000000  # the sign was copied into these
    floats = bits.view(np.float32)
    floats *= np.float32(2.0 ** (127 - 15))  # the exponents' biases
    return floats


def unit(vectors: np.ndarray) -> np.ndarray:
    vectors = widened(vectors)
    return vectors / np.maximum(lengths(vectors), 1e-12)[..., None]


def lengths(vectors: np.ndarray) -> np.ndarray:
    vectors = widened(vectors)
    return np.sqrt(np.einsum("...d,...d->...", vectors, vectors))


def chunks(rows: np.ndarray, width: int) -> Iterator[np.ndarray]:
    """Parts of `rows` small enough that an array `width` wide for each takes a few megabytes."""
    size = max(1, _CHUNK_VALUES // width)
    return (rows[start : start + size] for start in range(0, len(rows), size))


def is_unit_length(normalization: str) -> bool:
    if normalization not in NORMALIZATIONS:
        raise ClipvizError(f"Unknown normalization {normalization!r}. Choose from {', '.join(NORMALIZATIONS)}.")
    return "L2" in normalization


@dataclass(frozen=True, eq=False)
class Head:
    """A linear classifier over one backbone's image features."""

    weights: np.ndarray  # C x D
    bias: np.ndarray  # C
    scale: float
    unit_length: bool

    def logits(self, raw: np.ndarray) -> np.ndarray:
        """N x C for raw features N x D."""
        logits = prepare(raw, self.unit_length) @ self.weights.T
        logits += self.bias
        logits *= np.float32(self.scale)
        return logits if self._first_twin is None else logits[:, self._first_twin]

    def rescaled(self, factor: float) -> "Head":
        return replace(self, scale=self.scale * factor)

    @cached_property
    def _first_twin(self) -> np.ndarray | None:
        """Classes with one name must tie exactly, whatever rounding BLAS gives each column."""
        first: dict[bytes, int] = {}
        twins = [first.setdefault(row.tobytes() + self.bias[c].tobytes(), c) for c, row in enumerate(self.weights)]
        return np.array(twins) if len(first) < len(twins) else None


def prepare(raw: np.ndarray, unit_length: bool) -> np.ndarray:
    return unit(raw) if unit_length else widened(raw)


def class_features(texts: np.ndarray, unit_length: bool) -> np.ndarray:
    """C x D from raw C x T x D, averaging the templates."""
    means = [prepare(part, unit_length).mean(axis=1) for part in chunks(texts, texts[0].size)]
    return prepare(np.concatenate(means), unit_length)


def mean_feature(images: np.ndarray, rows: np.ndarray, unit_length: bool) -> np.ndarray:
    parts = chunks(rows, images.shape[1])
    total = np.sum([prepare(images[part], unit_length).sum(axis=0, dtype=np.float64) for part in parts], axis=0)
    return (total / len(rows)).astype(np.float32)


def zero_shot_head(weights: np.ndarray, image_mean: np.ndarray | None, unit_length: bool, logit_scale: float) -> Head:
    """From `class_features`. With an image mean, DN subtracts half of each side's (equation 6), and no L2 follows."""
    bias = np.zeros(len(weights), np.float32)
    if image_mean is not None:
        weights = weights - weights.mean(axis=0) / 2
        bias = -(weights * image_mean).sum(axis=1) / 2
    return Head(weights, bias, logit_scale, unit_length)
