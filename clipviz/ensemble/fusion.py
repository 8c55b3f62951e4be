"""fusion: the zero-shot logits plus a discriminant on all backbones' features, mixed as left-out rows say.

Training images beyond the labelled ones then refine the discriminant as in self-train. Their labels are never read.
"""

from dataclasses import dataclass, replace

import numpy as np

from clipviz.ensemble.discriminant import Discriminant, Whitening, apply, smaller_product
from clipviz.ensemble.nnc import fit_mixing
from clipviz.ensemble.self_training import refine
from clipviz.ensemble.training import UNLABELLED, Batch, Fit, JointFeatures, Settings, balanced_weights, join_features
from clipviz.ensemble.unlabelled import balancing_bias, trust

_SHRINKAGES = (0.3, 0.06, 1.5)  # the first is the one-shot default
_ONE_SHOT_WEIGHT = 10.0
_PRIOR_PENALTY = 30.0
_POOL_SHRINKAGE = 1.0  # guessed labels are noisy, so the shrinkage moves toward this with their share
_BALANCE = 0.5


@dataclass(frozen=True)
class _Fusion:
    joint: JointFeatures
    discriminant: Discriminant
    shrinkage: float
    weight: float
    zero_shot_weight: float
    alphas: np.ndarray
    class_bias: np.ndarray
    curve: list[float]

    def result(self) -> Fit:
        parameters = self.discriminant.parameters(
            self.joint, self.weight, self.zero_shot_weight * self.alphas, self.zero_shot_weight * self.class_bias
        )
        chosen = {"shrinkage": self.shrinkage, "weight": self.weight, "zero-shot weight": self.zero_shot_weight}
        return Fit(parameters, self.curve, chosen)


def fit(batch: Batch, labels: np.ndarray, settings: Settings, seed: int) -> Fit:
    known = labels != UNLABELLED
    if known.all():
        return _fit_labelled(batch, labels, trust(batch.logits), settings).result()
    labelled = Batch(batch.logits[:, known], [part[known] for part in batch.features])
    if not settings["rounds"]:
        return fit(labelled, labels[known], settings, seed)

    start = _fit_labelled(labelled, labels[known], trust(batch.logits), settings)
    joint = join_features(batch.features, np.sqrt(start.alphas))
    shrinkage = settings["shrinkage"] or start.shrinkage * (_POOL_SHRINKAGE / start.shrinkage) ** float((~known).mean())
    discriminant, _, _ = refine(
        Whitening(joint.values, shrinkage, smaller_product(joint.values)),
        start.zero_shot_weight * (np.tensordot(start.alphas, batch.logits, 1) + start.class_bias),
        apply(start.result().parameters, batch).logits,
        labels,
        weight=start.weight,
        balance=_BALANCE,
        rounds=int(settings["rounds"]),
    )
    return replace(start, joint=joint, discriminant=discriminant, shrinkage=shrinkage).result()


def _fit_labelled(batch: Batch, labels: np.ndarray, alphas: np.ndarray, settings: Settings) -> _Fusion:
    zero_shot = np.tensordot(alphas, batch.logits, 1)
    targets = (labels[:, None] == np.arange(zero_shot.shape[1])).astype(np.float32)
    # A class that nobody labelled is not one that CLIP neglects.
    class_bias = balancing_bias(zero_shot, _BALANCE, balanced_weights(labels)) * targets.any(axis=0)
    joint = join_features(batch.features, np.sqrt(alphas))
    products = smaller_product(joint.values)
    scored = np.bincount(labels)[labels] > 1  # a class's only example cannot be left out
    weight = settings["weight"] or _ONE_SHOT_WEIGHT

    def candidate(shrinkage: float) -> _Fusion:
        discriminant = Whitening(joint.values, shrinkage, products).fit(targets)
        fixed = _Fusion(joint, discriminant, shrinkage, weight, 1.0, alphas, class_bias, [])
        if not scored.any():
            return fixed
        sources = np.stack([zero_shot + class_bias, np.float32(weight) * discriminant.left_out])[:, scored]
        pull = 1e9 if settings["weight"] else _PRIOR_PENALTY
        no_features, ones = joint.values[scored, :0], np.ones(2, np.float32)
        mix, _, curve = fit_mixing(sources, labels[scored], no_features, ones, penalty=1, bias_penalty=pull)
        return replace(fixed, zero_shot_weight=float(mix[0]), weight=weight * float(mix[1]), curve=curve)

    shrinkages = [settings["shrinkage"]] if settings["shrinkage"] else _SHRINKAGES[: None if scored.any() else 1]
    return min(map(candidate, shrinkages), key=lambda tried: tried.curve[-1:])
