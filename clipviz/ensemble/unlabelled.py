"""What the backbones' logits tell without any label."""

import numpy as np

from clipviz.analysis.predictions import entropy, softmax

_TRUST_POWER = 8


def trust(logits: np.ndarray) -> np.ndarray:
    """A weight for each backbone, summing to 1, from its logits B x N x C.

    A good backbone is sure of each image and uses every class, so its guesses carry more information about the image.
    Its doubt is the information that it falls short by, and its weight is a steep inverse power of that.
    """
    certainty, spread = np.empty((2, len(logits)))
    for index, member in enumerate(logits):
        probabilities = softmax(member)
        certainty[index], spread[index] = -entropy(probabilities).mean(), entropy(probabilities.mean(axis=0))
    doubt = spread.max() - spread - certainty
    return softmax(-_TRUST_POWER * np.log(doubt + 1e-3)).astype(np.float32)


def balancing_bias(logits: np.ndarray, strength: float, row_weights: np.ndarray | None = None) -> np.ndarray:
    """An offset for each class that evens out how often it is guessed: 0 leaves it alone, and 1 forces equal shares.

    This is Sinkhorn's iteration with a soft constraint on the class totals.
    """
    probabilities = softmax(logits)
    classes = logits.shape[1]
    weights = np.ones(len(logits), np.float32) if row_weights is None else row_weights
    factors = np.ones(classes, np.float32)
    for _ in range(30):
        shares = (weights / (probabilities @ factors)) @ probabilities * (classes / len(logits))
        # The floor limits the lift for a class that these rows never show.
        factors = np.maximum(shares, 1e-3) ** np.float32(-strength)
    return np.log(factors)
