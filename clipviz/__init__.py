"""Choose, combine and tune CLIP backbones."""

from clipviz.analysis.study import Study
from clipviz.errors import ClipvizError
from clipviz.store import catalog
from clipviz.store.records import DEFAULT_PROMPTS

__all__ = ["ClipvizError", "Study", "datasets", "open"]


def open(name: str, *, split: str = "split", prompts: str = DEFAULT_PROMPTS) -> Study:
    """A cached dataset with its backbones. `split` names the column that marks test rows."""
    return Study(catalog.find(name), split=split, prompts=prompts)


def datasets() -> list[str]:
    return list(catalog.datasets())
