"""A dataset's tuning job."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from clipviz import access
from clipviz.analysis.study import Study
from clipviz.jobs.job import Job
from clipviz.store.workspace import Workspace
from clipviz.tuning.recipe import TuneRecipe, check_originals


def tuning_job(workspace: Workspace) -> Job:
    return Job(workspace.folder / "job")


def tuning_request(study: Study, recipes: Sequence[TuneRecipe]) -> dict[str, Any]:
    where = {"dataset": str(study.dataset.folder), "split": study.split, "prompts": study.prompts}
    return {"task": "tune", **where, "recipes": [asdict(recipe) for recipe in recipes]}


def start_tuning(study: Study, recipes: Sequence[TuneRecipe]) -> None:
    access.refuse_if_public()
    for recipe in recipes:
        check_originals(study, recipe)
    tuning_job(study.workspace).start(tuning_request(study, recipes))


def start_scoring(study: Study, targets: Sequence[str]) -> None:
    """Of the kept runs that need their model, on the study and on these datasets."""
    access.refuse_if_public()
    tuning_job(study.workspace).start(tuning_request(study, []) | {"task": "score", "targets": list(targets)})
