"""From a study and a recipe to a finished run."""

import time
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from clipviz.analysis.normalization import unit
from clipviz.analysis.study import Study
from clipviz.data.images import content_key
from clipviz.data.prompts import fill
from clipviz.encode import passes
from clipviz.encode.backbone import Backbone
from clipviz.ensemble import Trainer
from clipviz.progress import Progress, no_progress
from clipviz.store.workspace import word_vectors
from clipviz.tuning import outliers
from clipviz.tuning.diagnostics import frozen_text
from clipviz.tuning.learners import Learner, Words, make_learner
from clipviz.tuning.loop import Step, optimize, plan_steps
from clipviz.tuning.recipe import GROUPS, TuneRecipe, base_rows, complete
from clipviz.tuning.runs import Run

_WORDS_PER_PART = 1024
_PROMPTS_PER_PART = 256  # image and class pairs, when CoCoOp is scored


def tune(
    study: Study,
    recipe: TuneRecipe,
    *,
    progress: Progress = no_progress,
    on_step: Callable[[dict[str, float]], None] = lambda record: None,
) -> Run:
    """Train on the base classes' shots, and keep the run. Either callback may raise to cancel."""
    recipe = complete(recipe, study)
    progress(f"Loading {recipe.backbone}", 0, 0)
    record = study.records[recipe.backbone]
    backbone = passes.load_recorded(record)
    learner = make_learner(backbone, recipe, study.templates[0])
    rows, validation_rows = base_rows(Trainer(study), recipe)
    features = study.image_features(recipe.backbone)
    anchors = _tensor(frozen_text(study, recipe), backbone)

    def words(group: str) -> Words:
        classes = recipe.classes(group, len(study.classes))
        return Words([study.class_names[index] for index in classes], anchors[classes])

    steps, pool, drawn = _draw(study, recipe, backbone, len(rows), progress)
    images = _tensor(features[rows], backbone)
    labels = torch.from_numpy(np.searchsorted(recipe.base, study.labels[rows])).to(backbone.device)
    started, curves = time.perf_counter(), []
    progress("Training", 0, len(steps))
    for step in optimize(learner, recipe, steps, images, labels, words("base"), pool):
        curves.append(step)
        on_step(step)
        progress("Training", len(curves), len(steps))
    seconds = time.perf_counter() - started

    with torch.no_grad():
        learned = {f"learned/{name}": value for name, value in learner.state_dict().items()}
        learned |= learner.head() | {"text": learner.text(words("all"), images.mean(dim=0, keepdim=True))[0]}
        arrays = {name: value.cpu().numpy() for name, value in learned.items()} | {"validation_rows": validation_rows}
    if learner.per_image:
        scored = arrays["rows"] = np.union1d(study.test_rows, validation_rows)
        arrays["logits"] = np.zeros((len(scored), len(study.classes)), np.float32)
        for group in GROUPS:
            classes = recipe.classes(group, len(study.classes))
            among = np.flatnonzero(np.isin(study.labels[scored], classes))
            logits = per_image_logits(
                learner, words(group), features[scored[among]], f"Scoring {group} classes", progress
            )
            arrays["logits"][np.ix_(among, classes)] = logits
    run = Run(
        recipe.identity(study), recipe, record, study.classes, study.class_names, study.templates[0], curves, drawn,
        seconds, arrays,
    )  # fmt: skip
    study.workspace.save_run(run.identity, run.to_bytes())
    return run


@torch.no_grad()
def per_image_logits(
    learner: Learner, words: Words, features: np.ndarray, stage: str = "", progress: Progress = no_progress
) -> np.ndarray:
    size, parts = max(1, _PROMPTS_PER_PART // len(words.names)), []
    for start in range(0, len(features), size):
        progress(stage, start, len(features))
        images = torch.from_numpy(features[start : start + size].astype(np.float32)).to(learner.context.device)
        parts.append(learner.logits(images, learner.text(words, images)).cpu().numpy())
    progress(stage, len(features), len(features))
    return np.concatenate(parts)


def embed_words(backbone: Backbone, words: Sequence[str], progress: Progress = no_progress) -> np.ndarray:
    """Frozen unit features under the outlier template. Each is computed once for a set of weights."""
    kept = word_vectors(backbone.checksum)
    keys = [content_key(fill(outliers.TEMPLATE, word).encode()) for word in words]
    prompts = {key: fill(outliers.TEMPLATE, word) for key, word in zip(keys, words, strict=True)}
    new = kept.missing(keys)
    for start in range(0, len(new), _WORDS_PER_PART):
        progress("Embedding outlier words", start, len(new))
        part = new[start : start + _WORDS_PER_PART]
        vectors = backbone.encode_texts([prompts[key] for key in part]).astype(np.float16)
        kept.add(dict(zip(part, vectors, strict=True)))
        progress("Embedding outlier words", start + len(part), len(new))
    return unit(kept.get(keys))


def _draw(
    study: Study, recipe: TuneRecipe, backbone: Backbone, shots: int, progress: Progress
) -> tuple[list[Step], Words, list[str]]:
    """The steps, the pool with a frozen feature for each word that they draw, and those words."""

    def embed(words: Sequence[str]) -> np.ndarray:
        return embed_words(backbone, words, progress)

    names = outliers.pool(study, recipe, backbone.checksum, embed) if recipe.uses_outliers else []
    steps = plan_steps(recipe, shots, len(names))
    used = np.unique(np.concatenate([part for step in steps for part in (step.outliers, step.swapped)]))
    drawn, anchors = [names[index] for index in used], np.zeros((len(names), backbone.dimension), np.float32)
    if drawn:
        anchors[used] = embed(drawn)
    return steps, Words(names, _tensor(anchors, backbone)), drawn


def _tensor(values: np.ndarray, backbone: Backbone) -> Tensor:
    return torch.from_numpy(values.astype(np.float32)).to(backbone.device)
