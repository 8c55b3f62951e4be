"""Linear probes that start from the text weights."""

import numpy as np

from clipviz.analysis.normalization import Head, prepare
from clipviz.ensemble.lbfgs import minimize
from clipviz.ensemble.training import balanced_weights, cross_entropy

PENALTY = 0.002


def fit_probe(head: Head, features: np.ndarray, labels: np.ndarray, penalty: float = PENALTY) -> Head:
    """Logistic regression with an L2 pull toward `head`, so that few labels leave it near zero-shot."""
    start, row_weights = head.logits(features), balanced_weights(labels)
    prepared = prepare(features, head.unit_length)
    mean = prepared.mean(axis=0)
    spread = max(float(np.sqrt(((prepared - mean) ** 2).sum(axis=1).mean())), 1e-3)
    # Centred features of unit size make one penalty fit every backbone and normalization.
    inputs = np.column_stack([(prepared - mean) / np.float32(spread), np.full(len(labels), 0.2, np.float32)])
    pull = np.float32(penalty / len(labels))

    def objective(change: np.ndarray) -> tuple[float, np.ndarray]:
        loss, by_logit = cross_entropy(start + inputs @ change, labels, row_weights)
        return loss + float(pull * np.vdot(change, change)) / 2, inputs.T @ by_logit + pull * change

    zero = np.zeros((inputs.shape[1], start.shape[1]), np.float32)
    change, _ = minimize(objective, zero, precondition=lambda gradient: 100 * gradient, tolerance=1e-3)
    weights = change[:-1].T / np.float32(spread)
    scale = np.float32(head.scale)
    bias = scale * head.bias + inputs[0, -1] * change[-1] - weights @ mean
    return Head(scale * head.weights + weights, bias, 1.0, head.unit_length)
