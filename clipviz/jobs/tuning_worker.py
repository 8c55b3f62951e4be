"""The process behind a tuning job: python -m clipviz.jobs.tuning_worker JOB_FOLDER"""

import json
import sys
import time
from pathlib import Path

from clipviz.analysis.study import Study
from clipviz.errors import ClipvizError
from clipviz.jobs.tuning import Job, Status
from clipviz.store.dataset import StoredDataset
from clipviz.tuning.recipe import TuneRecipe

_REPORT_SECONDS = 0.3


class _Cancelled(Exception):
    pass


class _Reporter:
    def __init__(self, job: Job, status: Status) -> None:
        self.job, self.status, self.stage_began, self.reported = job, status, 0.0, 0.0

    def __call__(self, stage: str, done: int, total: int) -> None:
        if self.job.cancel_file.exists():
            raise _Cancelled
        status, now = self.status, time.monotonic()
        if stage != status.stage or not done:
            self.stage_began, self.reported = now, 0.0
        status.stage, status.done, status.total = stage, done, total
        status.seconds_left = (now - self.stage_began) / done * (total - done) if done else None
        if now - self.reported > _REPORT_SECONDS:
            self.job.report(status)
            self.reported = now


def work(job: Job) -> None:
    request = json.loads(job.request_file.read_bytes())
    with job.worker_lock():
        status = Status("running", time.time(), len(request["recipes"]))
        job.report(status)
        try:
            from clipviz.tuning.training import tune  # after the lock, as torch takes seconds to import

            study = Study(StoredDataset(Path(request["dataset"])), split=request["split"], prompts=request["prompts"])
            for recipe in map(TuneRecipe.from_json, request["recipes"]):
                status.label, status.curves = f"{recipe.label}, seed {recipe.seed}", []
                run = tune(study, recipe, progress=_Reporter(job, status), on_step=status.curves.append)
                status.finished.append(run.identity)
            status.state = "done"
        except _Cancelled:
            status.state = "cancelled"
        except (ClipvizError, OSError) as error:
            status.state, status.error = "failed", str(error)
        job.report(status)


if __name__ == "__main__":
    work(Job(Path(sys.argv[1])))
