"""What the sidebar has chosen, for pages to read."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import streamlit as st

from clipviz.analysis.agreement import Agreement
from clipviz.analysis.predictions import Predictions
from clipviz.analysis.study import Study
from clipviz.figures.style import Colours, backbone_colours
from clipviz.store.dataset import StoredDataset


@dataclass(frozen=True)
class View:
    study: Study
    backbones: list[str]
    normalization: str

    @cached_property
    def members(self) -> list[Predictions]:
        return [self.study.predictions(name, self.normalization) for name in self.backbones]

    @cached_property
    def agreement(self) -> Agreement:
        return Agreement(self.members)

    @cached_property
    def colours(self) -> Colours:
        return backbone_colours(self.study.backbones)


def current() -> View:
    return st.session_state["view"]


def open_study(dataset: StoredDataset, split: str = "split") -> Study:
    """Shared by all visitors until the dataset changes on disk."""
    return _open(str(dataset.folder), dataset.revision(), split)


@st.cache_resource(max_entries=4, show_spinner=False)
def _open(folder: str, revision: int, split: str) -> Study:
    return Study(StoredDataset(Path(folder)), split=split)
