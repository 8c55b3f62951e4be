"""Turn this process into a public server of anonymous copies."""

import os
from collections.abc import Collection, Sequence

from clipviz import access
from clipviz.analysis.study import Study
from clipviz.jobs.visitors import scratch_folder
from clipviz.paths import demo_folder
from clipviz.share.anonymous import anonymous_copies


def serve_publicly(studies: Sequence[Study], *, keep: Collection[str] = (), tuning: bool = False) -> list[str]:
    """Or of the demo, if there are no studies. The user's cache is then out of reach. Returns notes for the author."""
    own, cache = [study for study in studies if study.dataset.folder != demo_folder()], scratch_folder() / "cache"
    copies, notes = anonymous_copies(own, cache, keep=keep)
    for study, copy in zip(own, copies, strict=True):
        study.workspace.copy_outlier_pools(copy.workspace)
    demo = [demo_folder().name] if len(own) < len(studies) or not own else []
    os.environ["CLIPVIZ_CACHE"] = str(cache)
    access.go_public(access.Public([*(copy.name for copy in copies), *demo], tuning))
    return notes
