"""A learner for a recipe: fresh, or as a run left it."""

import numpy as np
import torch

from clipviz.encode import passes
from clipviz.encode.backbone import Backbone
from clipviz.tuning.deep import CoPrompt, MaPLe, PromptKD, PromptSRC
from clipviz.tuning.learners import TCP, CoCoOp, DePT, Learner
from clipviz.tuning.recipe import TuneRecipe
from clipviz.tuning.runs import Run

_KINDS = {"cocoop": CoCoOp, "tcp": TCP, "dept": DePT, "maple": MaPLe, "promptsrc": PromptSRC, "coprompt": CoPrompt}


def make_learner(
    backbone: Backbone, recipe: TuneRecipe, template: str, teacher_text: np.ndarray | None = None
) -> Learner:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(recipe.seed)
        if recipe.tuner.distils:
            return PromptKD(backbone, recipe, torch.tensor(teacher_text)).to(backbone.device)
        return _KINDS.get(recipe.method, Learner)(backbone, recipe, template).to(backbone.device)


def restore(run: Run) -> tuple[Backbone, Learner]:
    backbone = passes.load_recorded(run.record)
    learner = make_learner(backbone, run.recipe, run.template, run.arrays["text"])
    learner.load_state_dict({key: torch.tensor(run.arrays[f"learned/{key}"]) for key in learner.state_dict()})
    return backbone, learner.eval()
