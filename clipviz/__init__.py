"""Choose, combine and tune CLIP backbones."""

from clipviz.analysis.study import Study
from clipviz.errors import ClipvizError
from clipviz.store import catalog

__all__ = ["ClipvizError", "Study", "datasets", "open"]


def open(name: str, *, split: str = "split") -> Study:
    """A cached dataset with its backbones. `split` names the column that says which rows are test rows."""
    return Study(catalog.find(name), split=split)


def datasets() -> list[str]:
    return list(catalog.datasets())
