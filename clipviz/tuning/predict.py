"""Classify new image files with a saved run."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from clipviz.analysis.predictions import Scores
from clipviz.encode import passes
from clipviz.ensemble.model import Features
from clipviz.ensemble.predict import classify_files
from clipviz.progress import Progress, no_progress
from clipviz.tuning.learners import Words, make_learner
from clipviz.tuning.runs import Run
from clipviz.tuning.training import per_image_logits


def predict(
    run: Run, inputs: Iterable[str | Path], *, group: str = "all", progress: Progress = no_progress
) -> pd.DataFrame:
    """As `ensemble.predict`, among the `base` classes, the `new` ones, or `all`."""
    classes, name = run.recipe.classes(group, len(run.classes)), run.recipe.backbone
    learner = (
        make_learner(passes.load_recorded(run.record), run.recipe, run.template) if "logits" in run.arrays else None
    )
    if learner:
        learner.load_state_dict({key: torch.tensor(run.arrays[f"learned/{key}"]) for key in learner.state_dict()})

    def scores(features: Features, rows: np.ndarray) -> Scores:
        if learner is None:
            return Scores(run.logits(features(name, rows), group))
        words = Words([run.class_names[index] for index in classes], torch.empty(0))
        return Scores(per_image_logits(learner, words, features(name, rows)))

    return classify_files(
        inputs, {name: run.record}, scores, {index: run.classes[index] for index in classes.tolist()}, progress
    )
