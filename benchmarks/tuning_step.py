"""Time a CoOp+DOR step beside the plain open_clip step, on the same features and words. Run on an idle machine.

python benchmarks/tuning_step.py CACHED_DATASET [--rounds 3] [--plain autocast] [--plain fp32]
"""

import argparse
import statistics
import sys
import time
from pathlib import Path

import numpy as np
import open_clip
import torch
from torch.nn import functional as F

import clipviz
from clipviz.encode import passes
from clipviz.ensemble import Trainer
from clipviz.tuning import outliers
from clipviz.tuning.diagnostics import frozen_text
from clipviz.tuning.learners import Words
from clipviz.tuning.loop import optimize, plan_steps
from clipviz.tuning.making import make_learner
from clipviz.tuning.recipe import TuneRecipe, base_rows, complete
from clipviz.tuning.training import embed_words

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from plain_towers import plain_features

OUR_STEPS_PER_ROUND = 6


def plain_steps(model, context, recipe, steps, images, labels, base, pool, autocast):
    context = torch.nn.Parameter(context.detach().clone())
    optimizer = torch.optim.Adam([context])
    for step in steps:
        with torch.autocast("cpu", enabled=autocast):
            text = F.normalize(plain_features(model, [*base.names, *(pool.names[i] for i in step.outliers)], context))
            logits = model.logit_scale.exp() * F.normalize(images) @ text[: len(base.names)].T
            drift = 1 - (text[len(base.names) :] * pool.anchors[step.outliers]).sum(dim=1).mean()
            task = F.cross_entropy(logits, labels)
        optimizer.zero_grad()
        (task + recipe.strength * drift).backward()
        optimizer.param_groups[0]["lr"] = step.rate
        optimizer.step()
        yield {"task": task.item(), "dor": drift.item()}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("name")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--plain", action="append", choices=["autocast", "fp32"])
    options = parser.parse_args()
    study = clipviz.open(options.name)
    recipe = complete(TuneRecipe(dor=True), study)
    record, rows = study.records[recipe.backbone], base_rows(Trainer(study), recipe)[0]
    backbone = passes.load_recorded(record)
    names = outliers.pool(study, recipe, backbone.checksum, lambda words: embed_words(backbone, words))
    data = (
        recipe,
        plan_steps(recipe, len(rows), len(names)),
        torch.from_numpy(study.image_features(recipe.backbone)[rows].astype(np.float32)),
        torch.from_numpy(np.searchsorted(recipe.base, study.labels[rows])),
        Words([study.classes[c] for c in recipe.base], torch.from_numpy(frozen_text(study, recipe)[list(recipe.base)])),
        Words(names, torch.from_numpy(embed_words(backbone, names))),
    )
    learner = make_learner(backbone, recipe, study.templates[0])
    model = open_clip.create_model(*record.weights.split(":")).eval().requires_grad_(False)
    context = learner.context.detach().clone()
    loops = {"clipviz": optimize(learner, *data)}
    loops |= {
        kind: plain_steps(model, context, *data, kind == "autocast") for kind in options.plain or ["autocast", "fp32"]
    }
    seconds = {name: [] for name in loops}
    for number in range(options.rounds):
        for name, loop in loops.items():
            count, started = OUR_STEPS_PER_ROUND if name == "clipviz" else 1, time.perf_counter()
            losses = [next(loop) for _ in range(count)]
            seconds[name].append((time.perf_counter() - started) / count)
            if not number:
                print(f"{name:9} first step: task loss {losses[0]['task']:.4f}, DOR {losses[0]['dor']:.4f}", flush=True)
    ours = statistics.median(seconds["clipviz"])
    for name, times in seconds.items():
        print(f"{name:9} {statistics.median(times):7.3f} s a step, {statistics.median(times) / ours:.1f}x clipviz's")


if __name__ == "__main__":
    main()
