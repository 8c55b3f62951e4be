"""Where this browser session's runs go: the cache, or on a public server a folder that ends with the session."""

import shutil
import tempfile
from pathlib import Path

import streamlit as st

from clipviz import access
from clipviz.analysis.study import Study
from clipviz.jobs.job import Job
from clipviz.jobs.visitors import scratch_folder
from clipviz.store.workspace import Workspace


def workspace(study: Study) -> Workspace:
    return Workspace(study.dataset, _session_folder() / study.name) if access.public() else study.workspace


def _leave(folder: Path) -> None:
    running = [job for job in map(Job, folder.glob("*/job")) if job.is_active()]
    for job in running:
        job.cancel()
    if not running:
        shutil.rmtree(folder, ignore_errors=True)


@st.cache_resource(scope="session", on_release=_leave, show_spinner=False)
def _session_folder() -> Path:
    return Path(tempfile.mkdtemp(dir=scratch_folder()))
