"""The accuracy tables of docs/ensembles.md, as Markdown: python benchmarks/combiner_accuracy.py CACHED_DATASET...

Every setting is its default. A skewed pool keeps a share of each class's training images that falls from 1 to 1/10.
"""

import sys
from dataclasses import replace

import numpy as np

import clipviz
from clipviz.analysis.agreement import Agreement
from clipviz.analysis.study import Study
from clipviz.ensemble import Recipe, Trainer
from clipviz.ensemble.evaluation import all_methods, best_probe

SEEDS = (0, 1, 2)
SHOTS = (1, 2, 4, 16, None)


def with_pool(study, keep, seed):
    """The study with only `keep(rank from 0 to 1, size)` training images of each class."""
    rng, rows = np.random.default_rng(seed), study.train_rows
    ranks = rng.permutation(np.linspace(0, 1, len(study.classes)))
    by_class = [rng.permutation(rows[study.labels[rows] == index]) for index in range(len(study.classes))]
    thinned = Study(study.dataset, split=study.split)
    thinned.train_rows = np.sort(
        np.concatenate([r[: keep(rank, len(r))] for r, rank in zip(by_class, ranks, strict=True)])
    )
    return thinned


POOLS = {
    "whole": lambda rank, size: size,
    "10:1 skew": lambda rank, size: max(1, round(size * 10**-rank)),
    "3 a class": lambda rank, size: 3,
}


def line(*cells):
    print("|", " | ".join(f"{cell:.2f}" if isinstance(cell, float) else cell for cell in cells), "|", flush=True)


def spread(accuracies):
    return f"{100 * np.mean(accuracies):.1f} ({100 * min(accuracies):.1f})"


def main(name):
    study = clipviz.open(name)
    trainer = Trainer(study)
    print(f"\n## {name}: {len(study.test_rows)} test and {len(study.train_rows)} training images\n")
    for recipe in (Recipe(), Recipe(probe=True)):
        agreement = Agreement(trainer.members(recipe))
        print("\nOver probes" if recipe.probe else "\nOver zero-shot logits")
        for member in agreement.members.values():
            line(member.name, 100 * member.accuracy)
        line("oracle", 100 * agreement.oracle.mean())
        for row in all_methods(trainer, recipe):
            line(row["method"], row["accuracy"], row["ece"])

    print(f"\nMean (lowest) over seeds {SEEDS}, by labels a class {SHOTS}")
    for pool, keep in POOLS.items():
        trainers = [Trainer(with_pool(study, keep, seed)) for seed in SEEDS]
        contenders = {
            "nnc": lambda t, recipe: t.predictions(replace(recipe, method="nnc")),
            "fusion": lambda t, recipe: t.predictions(replace(recipe, method="fusion")),
        }
        if pool == "whole":
            contenders["fusion, rounds=0"] = lambda t, r: t.predictions(
                replace(r, method="fusion", settings={"rounds": 0})
            )
            contenders["best probe"] = best_probe
        for label, predict in contenders.items():
            cells = [[predict(trainers[seed], Recipe(shots=k, seed=seed)).accuracy for seed in SEEDS] for k in SHOTS]
            line(pool, label, *map(spread, cells))
        line(pool, "self-train", spread([t.predictions(Recipe("self-train")).accuracy for t in trainers]))


if __name__ == "__main__":
    for dataset in sys.argv[1:]:
        main(dataset)
