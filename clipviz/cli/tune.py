"""`clipviz tune`."""

import argparse
from dataclasses import replace
from pathlib import Path

import pandas as pd

from clipviz.cli.output import Commands, add_command, add_json_option, print_json, print_table, progress_bars, remark
from clipviz.cli.study import add_study_options, open_study
from clipviz.data.tables import read_text
from clipviz.errors import ClipvizError
from clipviz.store.bundles import check_replaceable, save_bundle
from clipviz.tuning.diagnostics import ZERO_SHOT, score_rows, side_by_side
from clipviz.tuning.experiments import EXPERIMENTS
from clipviz.tuning.recipe import SOURCES, TuneRecipe, complete
from clipviz.tuning.tuners import SCHEDULES, TUNERS


def add_commands(commands: Commands) -> None:
    parser = add_command(commands, "tune", _tune)
    add_study_options(parser)
    parser.add_argument("--method", choices=TUNERS, default="coop")
    parser.add_argument("--backbone", default="", help="default: ViT-B-16, or else the dataset's first")
    parser.add_argument("--shots", type=int, default=16, metavar="K", help="of each base class (default: 16)")
    parser.add_argument("--seed", type=int, action="append", metavar="S", help="repeatable (default: 1)")
    parser.add_argument(
        "--base", action="append", default=[], metavar="CLASS", help="repeatable (default: the first half)"
    )
    parser.add_argument("--schedule", choices=SCHEDULES, default="live")
    parser.add_argument("--steps", type=int, help="in place of the schedule's length")
    parser.add_argument("--dor", action="store_true", help="add Dynamic Outlier Regularization")
    parser.add_argument("--lambda", type=float, dest="strength", metavar="WEIGHT", help="DOR's weight")
    parser.add_argument("--outliers", choices=[s for s in SOURCES if s != "own"], default="near")
    parser.add_argument("--words", type=Path, metavar="FILE", help="your own outliers, one a line")
    parser.add_argument("--dagger", action="store_true", help="keep the new classes' names out of the outliers")
    parser.add_argument("--kg", type=float, metavar="WEIGHT", help="of KgCoOp's term")
    parser.add_argument(
        "--experiment", choices=EXPERIMENTS, help="train all the runs of one of the poster's experiments"
    )
    parser.add_argument("--save", metavar="FILE", help="write the run, for `clipviz predict`")
    add_json_option(parser)


def _tune(options: argparse.Namespace) -> None:
    """Tune a prompt on the base classes, and score it on the base and the new classes."""
    study = open_study(options)
    if not (options.dor or options.experiment) and (
        options.strength is not None or options.words or options.dagger or options.outliers != "near"
    ):
        raise ClipvizError("--lambda, --outliers, --words and --dagger need --dor.")
    if unknown := [name for name in options.base if name not in study.class_labels]:
        raise ClipvizError(f"{study.name} has no class named {unknown[0]!r}.")
    words = tuple(filter(None, map(str.strip, read_text(options.words).splitlines()))) if options.words else ()
    shared = ("method", "backbone", "shots", "schedule", "steps", "dor", "strength", "dagger", "kg")
    recipe = TuneRecipe(
        **{name: getattr(options, name) for name in shared},
        source="own" if options.words else options.outliers,
        words=words,
        base=tuple(map(study.class_labels.index, options.base)),
    )
    variants = EXPERIMENTS[options.experiment](recipe) if options.experiment else [recipe]
    recipes = [complete(replace(each, seed=seed), study) for each in variants for seed in options.seed or [recipe.seed]]
    if options.save:
        if len(recipes) > 1:
            raise ClipvizError("--save writes one run, so it needs one seed and no --experiment.")
        check_replaceable(options.save)

    from clipviz.tuning.training import tune  # torch takes seconds to import

    with progress_bars() as progress:
        runs = [tune(study, each, progress=progress) for each in dict.fromkeys(recipes)]
    if options.save:
        save_bundle(options.save, runs[0].to_bytes())
    rows = score_rows(study, runs)
    remark(f"{recipes[0].backbone}, {len(recipes[0].base)} base classes, {SCHEDULES[options.schedule]}.")
    if options.json:
        frozen = rows["run"] == ZERO_SHOT
        baseline = rows[frozen].set_index("classes")[["accuracy", "ece"]].add_prefix("zero_shot_")
        print_json(rows[~frozen].join(baseline, on="classes").astype({"seed": int}))
    else:
        accuracy, error = side_by_side(rows, "accuracy"), side_by_side(rows, "ece")
        parts = [accuracy[["base", "new", "harmonic"]], error[["base", "new"]].add_suffix(" ECE"), accuracy["seeds"]]
        print_table(pd.concat(parts, axis=1).reset_index())
