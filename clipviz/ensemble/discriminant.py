"""A shrinkage discriminant with exact leave-one-out scores, for hard or soft labels.

Features are whitened by their total covariance plus a ridge, and a class's score is the projection on its whitened
mean. The whitening does not depend on labels, so one factorisation serves every refit and every left-out row.
"""

from dataclasses import dataclass

import numpy as np

from clipviz.analysis.predictions import Scores
from clipviz.ensemble.training import Batch, JointFeatures, Parameters, linear

_EMPTY = 1e-4  # a class with less label mass than this has no examples


@dataclass(frozen=True)
class Discriminant:
    directions: np.ndarray  # D x C, scaled so that a class's mean scores about 1
    left_out: np.ndarray  # N x C: each row's scores from a fit without that row
    seen: np.ndarray  # C

    def parameters(self, joint: JointFeatures, weight: float, alphas: np.ndarray, class_bias: np.ndarray) -> Parameters:
        """For `apply`: `weight` times this, plus the backbones' logits mixed by `alphas`, plus `class_bias`."""
        layer = joint.layer(np.float32(weight) * self.directions)
        return layer | {"alphas": alphas, "class_bias": class_bias, "seen": self.seen}


class Whitening:
    def __init__(self, features: np.ndarray, shrinkage: float, products: np.ndarray) -> None:
        """`products` is `smaller_product(features)`, which all shrinkages share."""
        from scipy.linalg import lapack  # slow to import; NumPy would work in float64, at twice the time

        ridged = products.copy()
        ridged.flat[:: len(ridged) + 1] += shrinkage
        factor = lapack.spotrf(ridged.T, lower=True, overwrite_a=True)[0]
        self._root = lapack.strtri(factor, lower=True, overwrite_c=True)[0]  # root.T @ root inverts `ridged`
        self._features, self._by_rows = features, len(products) == len(features)
        if self._by_rows:
            leverage = 1 - np.float32(shrinkage) * np.einsum("ij,ij->j", self._root, self._root)
        else:
            whitened = features @ self._root.T
            leverage = np.einsum("nd,nd->n", whitened, whitened)
        self._leverage = leverage[:, None]

    def fit(self, targets: np.ndarray) -> Discriminant:
        """`targets` is N x C: each row's share in each class."""
        features, root, leverage = self._features, self._root, self._leverage
        sums = features.T @ (root.T @ (root @ targets)) if self._by_rows else root.T @ (root @ (features.T @ targets))
        projections, counts = features @ sums, targets.sum(axis=0)
        squares = np.maximum(np.einsum("nc,nc->c", targets, projections), 1e-12)  # of each whitened class sum
        seen = counts > _EMPTY
        typical_length = np.sqrt((squares[seen] / counts[seen]).sum() / counts.sum())

        # Sherman and Morrison's formula takes a row out of the covariance and of its classes' sums.
        others = projections - targets * leverage
        projections += others  # in place from here on: at ImageNet's size, each of these arrays takes 128 MB
        projections *= targets
        squares_without = np.subtract(squares, projections, out=projections)
        left_out = others / (1 - leverage)
        others *= left_out
        squares_without += others
        left_out /= np.sqrt(np.maximum(squares_without, 1e-6 * squares, out=squares_without), out=squares_without)
        left_out /= typical_length
        left_out = fill_unseen(left_out, counts - targets > _EMPTY)
        return Discriminant(sums * seen / np.sqrt(squares) / typical_length, left_out, seen)


def smaller_product(features: np.ndarray) -> np.ndarray:
    return features @ features.T if len(features) <= features.shape[1] else features.T @ features


def fill_unseen(scores: np.ndarray, seen: np.ndarray) -> np.ndarray:
    """A class with no examples ties with the best of the others, which leaves it to the zero-shot logits."""
    if seen.all():
        return scores
    return np.where(seen, scores, np.maximum(np.where(seen, scores, -np.inf).max(axis=1, keepdims=True), 0))


def apply(parameters: Parameters, batch: Batch) -> Scores:
    zero_shot = np.tensordot(parameters["alphas"], batch.logits, 1) + parameters["class_bias"]
    return Scores(zero_shot + fill_unseen(linear(parameters, batch.features), parameters["seen"]))
