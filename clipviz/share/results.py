"""What the site and the paper both start from."""

from clipviz.analysis.agreement import Agreement
from clipviz.analysis.study import Study
from clipviz.ensemble import Recipe, Trainer
from clipviz.progress import Progress


class Results:
    def __init__(self, study: Study, norm: str, progress: Progress) -> None:
        self.study, self.progress = study, progress
        self.trainer, self.recipe = Trainer(study), Recipe(normalization=norm)
        self.agreement = Agreement(self.trainer.members(self.recipe))
