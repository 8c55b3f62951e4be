"""Tune a prompt, with or without DOR, and see what it does to the classes that it was not tuned on."""

from collections import defaultdict

import streamlit as st

from clipviz.analysis.agreement import MAX_COMPARED
from clipviz.errors import ClipvizError
from clipviz.figures.tuning import sweep
from clipviz.tuning import experiments
from clipviz.tuning.diagnostics import SUMMARY, ZERO_SHOT, side_by_side, summary, with_published
from clipviz.tuning.recipe import TuneRecipe, complete, seeded, shortfall
from clipviz.tuning.runs import Run, kept_runs
from clipviz.tuning.tuners import SCHEDULES
from clipviz.ui import controls, view, words
from clipviz.ui.tuning_form import job_panel, recipe_form, train_button, untrained
from clipviz.ui.tuning_views import Comparison, score_table, scores

study = view.current().study
damaged: list[ClipvizError] = []
everything = kept_runs(study, damaged.append)
current = [run for run in everything if run.is_current(study)]

words.title("Prompt tuning")
headline = st.container()
with st.container(horizontal=True, vertical_alignment="bottom", gap="medium"):
    recipe, seeds = recipe_form(study)
    train_button("Train", study, [recipe], seeds, current, primary=True)
with st.container():
    job_panel(study)
with words.explaining_misfits(ClipvizError):
    protocol = complete(TuneRecipe(backbone=recipe.backbone, base=recipe.base), study)

by_label: dict[str, list[Run]] = defaultdict(list)
for run in sorted(current, key=lambda run: (run.recipe.method != "coop", run.recipe.label, run.recipe.seed)):
    if (run.recipe.backbone, run.recipe.base) == (protocol.backbone, protocol.base):
        by_label[run.recipe.label].append(run)
first_two = list(by_label)[:2]
if trained := st.session_state.pop("just_trained", None):
    fresh = [label for label, runs in by_label.items() if any(run.identity in trained for run in runs)]
    earlier = [label for label in st.session_state.get("runs") or first_two if label in by_label and label not in fresh]
    controls.set_controls(runs=(earlier + fresh)[1 - MAX_COMPARED :])


def experiment(title: str, axis: str, recipes: list[TuneRecipe], ticks: list[str]) -> None:
    words.section(title)
    labels = [seeded(study, [each], seeds[:1])[0].label for each in recipes]
    done = {label: tick for label, tick in zip(labels, ticks, strict=True) if label in by_label}
    if done:
        rows = scores([run for label in done for run in by_label[label]])
        for column, (measure, name) in zip(
            st.columns(2, gap="large"), {"ece": "ECE", "accuracy": "Accuracy (%)"}.items(), strict=True
        ):
            with column:
                controls.chart(
                    sweep(side_by_side(rows, measure).loc[list(done)], list(done.values()), axis, name),
                    f"{axis}-{measure}",
                )
    if missing := untrained(study, recipes, seeds, current):
        train_button(
            f"Train {words.count(len(missing), 'run')} for the {title[0].lower()}{title[1:]}",
            study,
            recipes,
            seeds,
            current,
        )


def the_posters_experiments() -> None:
    with words.explaining_misfits(ClipvizError):
        strengths = ["0", *(f"{strength:g}" for strength in experiments.STRENGTHS)]
        experiment(f"Lambda sweep of {recipe.tuner.label}", "λ", experiments.strength_sweep(recipe), strengths)
        experiment("Regulariser ablation", "Regulariser", experiments.kg_ablation(recipe), ["None", "+KG", "+DOR"])
        shares = [f"{share:.0%}" for share in experiments.SHARES]
        experiment("Outlier proportion in KgCoOp’s term", "Outliers", experiments.outlier_proportion(recipe), shares)


views = {}
if by_label:
    picked = controls.pick_some(
        "Compare with zero-shot",
        list(by_label),
        "runs",
        placeholder=words.join(first_two),
        max_selections=MAX_COMPARED - 1,
    )
    comparison = Comparison(study, {label: by_label[label] for label in picked or first_two})
    rows = scores(comparison.runs)
    accuracy, error = side_by_side(rows, "accuracy"), side_by_side(rows, "ece")
    with headline:
        clauses = [
            f"{words.bold(label)} has an ECE of {words.bold(format(error.at[label, 'new'], '.1f'))} at "
            f"{accuracy.at[label, 'new']:.1f}% accuracy"
            for label in list(comparison.by_label)[-2:]
        ]
        frozen = f"{error.at[ZERO_SHOT, 'new']:.1f} at {accuracy.at[ZERO_SHOT, 'new']:.1f}%"
        words.finding(f"On the classes it was not tuned on, {words.join(clauses)}; zero-shot has {frozen}.")
    score_table(with_published(summary(rows, SUMMARY), study, comparison.runs))
    schedules = words.join(sorted({SCHEDULES[run.recipe.schedule] for run in comparison.runs}))
    most_shots = max((run.recipe for run in comparison.runs), key=lambda each: each.shots)
    words.aside(
        f"{words.plain(protocol.backbone)}, {schedules}. The {len(protocol.base)} base classes and the "
        f"{len(study.classes) - len(protocol.base)} new ones are each scored among themselves, under L2. ± is the "
        f"standard deviation over seeds. {shortfall(study, most_shots)}"
    )
    views = {
        "Reliability": comparison.reliability,
        "Fixed and broken": comparison.images,
        "Why": comparison.why,
        "More scores": comparison.more_scores,
        "One run": comparison.details,
    }
else:
    with headline:
        words.finding("Tuning a prompt on some classes can make CLIP overconfident on the others. Press Train to see.")
    words.aside(recipe.tuner.summary)
if elsewhere := len(current) - sum(map(len, by_label.values())):
    st.caption(f"Not shown: {words.count(elsewhere, 'run')} on other backbones or base classes.")
if stale := len(everything) - len(current):
    st.caption(f"Not shown: {words.count(stale, 'run')} on another split or prompt set, or on data that has changed.")
for problem in damaged:
    st.warning(words.escape(str(problem)))
controls.tabs(views | {"Experiments": the_posters_experiments}, "tuning")
