"""A dataset's tuning job."""

from collections.abc import Sequence
from dataclasses import asdict

from clipviz.analysis.study import Study
from clipviz.jobs.job import Job
from clipviz.store.dataset import StoredDataset
from clipviz.store.workspace import Workspace
from clipviz.tuning.recipe import TuneRecipe


def tuning_job(dataset: StoredDataset) -> Job:
    return Job(Workspace(dataset).job_folder)


def start_tuning(study: Study, recipes: Sequence[TuneRecipe]) -> None:
    where = {"dataset": str(study.dataset.folder), "split": study.split, "prompts": study.prompts}
    tuning_job(study.dataset).start({"task": "tune", **where, "recipes": [asdict(recipe) for recipe in recipes]})
