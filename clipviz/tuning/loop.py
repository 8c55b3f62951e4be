"""The one training loop."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from clipviz.errors import ClipvizError
from clipviz.tuning.learners import Learner, Words, drift
from clipviz.tuning.recipe import TuneRecipe
from clipviz.tuning.tuners import Schedule

_CONFLICT_EVERY = 3  # steps; the KG term's own gradient costs a second backward pass
_WARM_UP = 0.05  # of a schedule in steps


@dataclass(frozen=True)
class Step:
    rate: float
    rows: np.ndarray  # positions among the shots
    shared: bool  # condition the context on their mean image, so that the text tower runs once
    outliers: np.ndarray  # positions in the pool, for DOR
    swapped: np.ndarray  # likewise, for the KG term
    kept: np.ndarray  # the base classes that stay in the KG term


def plan_steps(recipe: TuneRecipe, shots: int, pool_size: int) -> list[Step]:
    """Every random draw, made up front, so that only the outliers that are drawn need embedding."""
    rng, plan, classes = np.random.default_rng(recipe.seed), recipe.plan, len(recipe.base)
    batch = min(plan.batch or shots, shots)
    per_epoch, swaps = shots // batch, round(recipe.outlier_share * classes)
    total = plan.steps or plan.epochs * per_epoch
    orders = [rng.permutation(shots)[: per_epoch * batch] for _ in range(math.ceil(total / per_epoch))]
    batches = np.concatenate(orders).reshape(-1, batch)

    def draw(count: int) -> np.ndarray:
        return rng.choice(pool_size, min(count, pool_size), replace=False) if count else np.empty(0, int)

    outliers, shared = (plan.outliers or classes) if recipe.dor else 0, int(plan.shared_share * total)
    return [
        Step(
            _rate(plan, step, per_epoch, total),
            np.arange(shots) if step < shared else batches[step],
            step < shared,
            draw(outliers),
            draw(swaps),
            rng.permutation(classes)[swaps:],
        )
        for step in range(total)
    ]


def optimize(
    learner: Learner,
    recipe: TuneRecipe,
    steps: Sequence[Step],
    images: Tensor,
    labels: Tensor,
    base: Words,
    pool: Words,
) -> Iterator[dict[str, float]]:
    """Train in place. Each step yields its unweighted loss terms, and now and then the gradient conflict."""
    parameters = list(learner.parameters())
    optimizers = _optimizers(recipe.plan, parameters)
    weights = {"task": 1.0, "kg": recipe.kg or 0.0, "dor": recipe.strength or 0.0}
    for number, step in enumerate(steps):
        terms = loss_terms(learner, recipe, step, images[step.rows], labels[step.rows], base, pool)
        record = {name: term.item() for name, term in terms.items()}
        if not all(map(math.isfinite, record.values())):
            raise ClipvizError(f"Training diverged at step {number + 1}. Try a smaller lambda or KG weight.")
        weighted = [weights[name] * term for name, term in terms.items()]
        if len(terms) > 1 and number % _CONFLICT_EVERY == _CONFLICT_EVERY - 1:
            each = [torch.autograd.grad(w, parameters, retain_graph=True, materialize_grads=True) for w in weighted]
            # Against the last term: DOR where there is one.
            task, other = (torch.cat([part.flatten() for part in gradient]) for gradient in (each[0], each[-1]))
            if other.any():
                record["conflict"] = F.cosine_similarity(task, other, dim=0).item()
            gradients: Sequence[Tensor] = [torch.stack(parts).sum(dim=0) for parts in zip(*each, strict=True)]
        else:
            gradients = torch.autograd.grad(torch.stack(weighted).sum(), parameters)
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient
        for optimizer, factor in zip(optimizers, (1, recipe.plan.head_factor), strict=False):
            optimizer.param_groups[0]["lr"] = step.rate * factor
            optimizer.step()
        yield record


def loss_terms(
    learner: Learner, recipe: TuneRecipe, step: Step, images: Tensor, labels: Tensor, base: Words, pool: Words
) -> dict[str, Tensor]:
    seen = images.mean(dim=0, keepdim=True) if step.shared else images

    def drift_of(drawn: np.ndarray) -> Tensor:
        words = Words([pool.names[index] for index in drawn], pool.anchors[drawn])
        return drift(learner.text(words, seen), words.anchors)

    text = learner.text(base, seen)
    terms = {"task": learner.loss(images, labels, text)}
    if recipe.kg:
        swapped = [drift_of(step.swapped)] if len(step.swapped) else []
        terms["kg"] = torch.cat([drift(text, base.anchors)[step.kept], *swapped]).mean()
    if recipe.dor:
        terms["dor"] = drift_of(step.outliers).mean()
    return terms


def _optimizers(plan: Schedule, parameters: Sequence[Tensor]) -> list[torch.optim.Optimizer]:
    """One for the context, which comes first, and one for any other parameters."""
    makers: dict[str, Callable[[Sequence[Tensor]], torch.optim.Optimizer]] = {
        "sgd": partial(torch.optim.SGD, momentum=0.9, weight_decay=5e-4),
        "adam": partial(torch.optim.Adam, eps=1e-3, weight_decay=5e-4),
        "muon": partial(torch.optim.Muon, momentum=0.85, weight_decay=0),
    }
    for_others = partial(torch.optim.Adam, betas=(0.8, 0.95)) if plan.optimizer == "muon" else makers[plan.optimizer]
    return [makers[plan.optimizer](parameters[:1]), *([for_others(parameters[1:])] if parameters[1:] else [])]


def _rate(plan: Schedule, step: int, per_epoch: int, total: int) -> float:
    if plan.epochs:
        epoch = step // per_epoch
        return plan.rate * (1 + math.cos(math.pi * (epoch - 1) / math.ceil(total / per_epoch))) / 2 if epoch else 1e-5
    return plan.rate * min((step + 1) / (_WARM_UP * total), 1, 2 * (1 - step / total))
