"""self-train: fit fusion's discriminant to the backbones' own soft guesses, with no labels."""

import numpy as np

from clipviz.analysis.predictions import softmax
from clipviz.ensemble.caps import check_time
from clipviz.ensemble.discriminant import Discriminant, Whitening, smaller_product
from clipviz.ensemble.training import UNLABELLED, Batch, Fit, Settings, join_features
from clipviz.ensemble.unlabelled import balancing_bias, trust

# The discriminant gets half of its weight when the pool holds this many images a class, plus this many more.
_HALF_TRUST_PER_CLASS, _HALF_TRUST_EXTRA = 2, 60
_FINAL_BALANCE = 0.5


def fit(batch: Batch, labels: np.ndarray, settings: Settings, seed: int) -> Fit:
    alphas = trust(batch.logits)
    zero_shot = np.tensordot(alphas, batch.logits, 1)
    images, classes = zero_shot.shape
    pool_trust = images / (images + _HALF_TRUST_PER_CLASS * classes + _HALF_TRUST_EXTRA)
    weight = settings["weight"] * pool_trust
    joint = join_features(batch.features, np.sqrt(alphas))
    whitening = Whitening(joint.values, settings["shrinkage"], smaller_product(joint.values))
    discriminant, logits, curve = refine(
        whitening,
        zero_shot,
        zero_shot,
        labels,
        weight=weight,
        balance=settings["balance"],
        rounds=max(1, round(settings["rounds"] * pool_trust**3)),  # on a small pool, later rounds drift
    )
    class_bias = balancing_bias(logits, min(_FINAL_BALANCE, settings["balance"]) * pool_trust)
    cooling = 1 / (1 + pool_trust)  # both terms hold the same evidence, so their plain sum would be overconfident
    parameters = discriminant.parameters(joint, cooling * weight, cooling * alphas, cooling * class_bias)
    return Fit(parameters, curve, {"trust in the pool": pool_trust})


def refine(
    whitening: Whitening,
    zero_shot: np.ndarray,
    logits: np.ndarray,
    labels: np.ndarray,
    *,
    weight: float,
    balance: float,
    rounds: int,
) -> tuple[Discriminant, np.ndarray, list[float]]:
    """Guess the unlabelled rows from `logits` and refit, in turn. Also gives the last logits, and each round's changes.

    A row's next guess comes from a fit that left it out, so a wrong guess cannot confirm itself.
    """
    known, changed = labels != UNLABELLED, []
    for _ in range(rounds):
        check_time()
        targets = softmax(logits + balancing_bias(logits, balance))
        targets[known] = labels[known, None] == np.arange(logits.shape[1])
        if known.any():  # labels are drawn from every class in the pool, so guesses at any other are mistakes
            targets *= targets[known].any(axis=0)
        discriminant = whitening.fit(targets)
        earlier, logits = logits, zero_shot + np.float32(weight) * discriminant.left_out
        changed.append(float((logits.argmax(axis=1) != earlier.argmax(axis=1)).mean()))
    return discriminant, logits, changed
