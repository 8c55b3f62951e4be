"""Start, watch and cancel a dataset's tuning job. Its state is on disk, so it outlives a page, a tab or the server."""

import json
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal

from filelock import FileLock, Timeout

from clipviz.analysis.study import Study
from clipviz.errors import ClipvizError
from clipviz.store.files import write_json
from clipviz.store.workspace import Workspace
from clipviz.tuning.recipe import TuneRecipe

_START_SECONDS = 60  # for the worker to take its lock


@dataclass
class Status:
    state: Literal["starting", "running", "done", "cancelled", "failed"]
    started: float
    runs: int
    finished: list[str] = field(default_factory=list)  # identities
    label: str = ""
    stage: str = "Starting"
    done: int = 0
    total: int = 0
    seconds_left: float | None = None  # of the stage
    curves: list[dict[str, float]] = field(default_factory=list)
    error: str = ""

    @property
    def active(self) -> bool:
        return self.state in ("starting", "running")


class Job:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.request_file, self.cancel_file, self._status_file = (
            folder / n for n in ("request.json", "cancel", "status.json")
        )

    @staticmethod
    def of(study: Study) -> "Job":
        return Job(Workspace(study.dataset).job_folder)

    def start(self, study: Study, recipes: Sequence[TuneRecipe]) -> None:
        with FileLock(self.folder / "starting.lock"):
            if (status := self.status()) and status.active:
                raise ClipvizError(f"{study.name} is already being tuned. Wait for that, or cancel it.")
            self.cancel_file.unlink(missing_ok=True)
            where = {"dataset": str(study.dataset.folder), "split": study.split, "prompts": study.prompts}
            write_json(self.request_file, where | {"recipes": [asdict(recipe) for recipe in recipes]})
            self.report(Status("starting", time.time(), len(recipes)))
            with (self.folder / "log.txt").open("wb") as log:
                command = [sys.executable, "-m", "clipviz.jobs.tuning_worker", str(self.folder)]
                subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True)

    def cancel(self) -> None:
        self.cancel_file.touch()

    def report(self, status: Status) -> None:
        write_json(self._status_file, asdict(status))

    def worker_lock(self) -> FileLock:
        return FileLock(self.folder / "worker.lock")

    def status(self) -> Status | None:
        if not self._status_file.exists():
            return None
        try:
            with self.worker_lock().acquire(blocking=False):  # held, so that no worker reports meanwhile
                status = self._read()
        except Timeout:
            return self._read()
        if status.state == "running" or (status.state == "starting" and time.time() - status.started > _START_SECONDS):
            status.state, status.error = "failed", f"The training process ended early. See {self.folder / 'log.txt'}."
        return status

    def _read(self) -> Status:
        return Status(**json.loads(self._status_file.read_bytes()))
