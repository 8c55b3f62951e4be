"""The poster's covariate-shift table, for backbones, combiners and tuning runs. Rates in rows are in percent."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd

from clipviz.analysis.calibration import ece
from clipviz.analysis.predictions import Predictions, Scores
from clipviz.analysis.study import Study
from clipviz.data.images import content_key
from clipviz.ensemble.model import Model, check_fits
from clipviz.errors import ClipvizError
from clipviz.shift.matching import Target
from clipviz.store.workspace import Arrays
from clipviz.tuning.recipe import first_half
from clipviz.tuning.runs import Run

TARGET_MEAN = "Target mean"
Scorer = Callable[[np.ndarray], Scores]  # a target's rows -> scores over all of the source's classes
RunLogits = Callable[[Run, Study, str, np.ndarray], np.ndarray]  # as tuning.scoring.logits_on, which needs torch


@dataclass(frozen=True)
class Entrant:
    name: str  # seeds of one recipe share it
    backbones: Sequence[str]
    scorer: Callable[[Target], Scorer]


def zero_shot_entrant(source: Study, backbone: str) -> Entrant:
    """With the source's prompts, under L2."""

    def scorer(target: Target) -> Scorer:
        head, images = source.head(backbone, "L2"), target.study.image_features(target.backbones[backbone])
        return lambda rows: Scores(head.logits(images[rows]))

    return Entrant(f"{backbone} zero-shot", [backbone], scorer)


def model_entrant(source: Study, model: Model, name: str = "") -> Entrant:
    if any(stage.details["fingerprint"] != source.fingerprint for stage in model.stages):
        raise ClipvizError(f"{name or model.name} was not fitted on {source.name} with this split, as it now is.")
    check_fits(model, source)

    def scorer(target: Target) -> Scorer:
        return partial(
            model.scores, lambda backbone, rows: target.study.image_features(target.backbones[backbone])[rows]
        )

    return Entrant(name or model.name, [member.name for member in model.members], scorer)


def run_entrant(source: Study, run: Run, among: Collection[int], logits_on: RunLogits | None = None) -> Entrant:
    """For a table `among` these classes. Without `logits_on`, a run that needs its model must be scored already."""
    recipe = run.recipe
    if not run.is_current(source):
        raise ClipvizError(
            f"{recipe.label} was not trained on {source.name} with this split and these prompts, as it now is."
        )

    def of_features(features: np.ndarray) -> Scores:
        logits = run.logits(features, "all")
        if set(among) <= set(recipe.base):  # DePT's head knows only those
            logits[:, list(recipe.base)] = run.logits(features, "base")
        return Scores(logits)

    def scorer(target: Target) -> Scorer:
        study, backbone = target.study, target.backbones[recipe.backbone]
        if not recipe.tuner.needs_model:
            return lambda rows: of_features(study.image_features(backbone)[rows])
        if study is source and "features" in run.arrays:
            return lambda rows: Scores(run.row_logits(study, rows, "all"))

        def compute() -> Arrays:
            if logits_on is None:
                raise ClipvizError(f"{recipe.label} needs its model to score {study.name}.")
            return {"logits": logits_on(run, study, backbone, study.test_rows)}

        kept = study.remembered(("shift", run.identity, run.seconds), compute, always=True)["logits"]
        return lambda rows: Scores(kept[np.searchsorted(study.test_rows, rows)])

    usual = {tuple(range(len(run.classes))): "", first_half(source): ", tuned on the first half"}
    tuned_on = usual.get(
        recipe.base, f", tuned on {len(recipe.base)} classes ({content_key(repr(recipe.base).encode())[:4]})"
    )
    return Entrant(f"{recipe.backbone} {recipe.label}{tuned_on}", [recipe.backbone], scorer)


def predictions_on(entrant: Entrant, target: Target) -> Predictions:
    """Among the shared classes alone, as ImageNet-A and -R are scored."""
    score = entrant.scorer(target)

    def among_shared(rows: np.ndarray) -> Scores:
        logits, votes = score(rows)
        return Scores(logits[:, target.source_classes], None if votes is None else votes[:, target.source_classes])

    return target.study.summarize(entrant.name, among_shared, target.rows, target.classes)


def shift_rows(
    entrants: Iterable[Entrant], targets: Sequence[Target], on_problem: Callable[[ClipvizError], None]
) -> Iterator[dict[str, object]]:
    """For each entrant on each target that has its backbones. The first target is the source."""
    for entrant in entrants:
        for target in (target for target in targets if set(entrant.backbones) <= target.backbones.keys()):
            try:
                predictions = predictions_on(entrant, target)
            except ClipvizError as problem:  # such as a deep tuner on a target whose images are gone
                on_problem(problem)
                continue
            yield {
                "model": entrant.name,
                "dataset": target.study.name,
                "role": "source" if target is targets[0] else "target",
                "accuracy": 100 * predictions.accuracy,
                "ece": 100 * ece(predictions),
                "n": len(predictions.rows),
                "classes": len(target.classes),
            }


def shift_table(rows: pd.DataFrame, measure: str) -> pd.DataFrame:
    """Models by datasets, as means over seeds. The targets' mean is blank for a model that lacks one of them."""
    table = rows.pivot_table(measure, "model", "dataset", sort=False).reindex(columns=rows["dataset"].unique())
    targets = table[rows["dataset"][rows["role"] == "target"].unique()]
    return table.assign(**{TARGET_MEAN: targets.mean(axis=1, skipna=False)}) if targets.shape[1] > 1 else table
