"""A large dataset's slow results, computed before anyone waits for a page."""

from clipviz.analysis.duplicates import near_duplicates
from clipviz.analysis.normalization import DEFAULT_NORMALIZATION, NORMALIZATIONS
from clipviz.analysis.study import Study
from clipviz.progress import Progress, no_progress


def warm_up(study: Study, progress: Progress = no_progress) -> None:
    if not study.is_large:
        return
    for done, backbone in enumerate(study.backbones):
        progress("Scoring", done, len(study.backbones))
        for normalization in NORMALIZATIONS:
            study.predictions(backbone, normalization)
        if len(study.train_rows):
            study.predictions(backbone, DEFAULT_NORMALIZATION, scaling="fitted")
    near_duplicates(study)
    progress("Scoring", len(study.backbones), len(study.backbones))
