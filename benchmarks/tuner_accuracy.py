"""The tuners' table of docs/results.md, as Markdown. Runs that the dataset already keeps are not trained again.

python benchmarks/tuner_accuracy.py CACHED_DATASET [--split-column C] [--method M]... [--seed S]...
"""

import argparse

import numpy as np

from clipviz.cli.study import add_study_options, open_study
from clipviz.tuning.diagnostics import score_rows, side_by_side
from clipviz.tuning.recipe import TuneRecipe, complete
from clipviz.tuning.runs import kept_runs
from clipviz.tuning.training import tune
from clipviz.tuning.tuners import TUNERS


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_study_options(parser)
    parser.add_argument("--method", action="append", choices=TUNERS)
    parser.add_argument("--seed", action="append", type=int)
    options = parser.parse_args()
    study = open_study(options)
    kept = {run.recipe: run for run in kept_runs(study) if run.is_current(study)}
    recipes = [
        complete(TuneRecipe(method, dor=dor, seed=seed), study)
        for method in options.method or TUNERS
        for dor in (False, True)
        for seed in options.seed or (1, 2, 3)
    ]
    rows = score_rows(study, [kept.get(recipe) or tune(study, recipe) for recipe in recipes])
    tables = [side_by_side(rows, measure) for measure in ("accuracy", "ece")]
    print("| Run | Seeds | Base accuracy | New accuracy | Base ECE | New ECE |\n|---|---|---|---|---|---|")
    for run in tables[0].index:
        cells = [
            f"{table.at[run, group]:.2f}" + ("" if np.isnan(sd := table.at[run, f"{group}_sd"]) else f" ± {sd:.1f}")
            for table in tables
            for group in ("base", "new")
        ]
        print("|", " | ".join([run, str(tables[0].at[run, "seeds"]), *cells]), "|")


if __name__ == "__main__":
    main()
