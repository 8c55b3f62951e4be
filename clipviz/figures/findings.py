"""The sentence that opens each page, in the app and on a static site. Each is HTML."""

from collections.abc import Sequence

import pandas as pd

from clipviz.analysis.agreement import Agreement
from clipviz.analysis.calibration import DEFAULT_BINS, ece, leaning
from clipviz.analysis.predictions import Predictions
from clipviz.analysis.report import ORACLE
from clipviz.analysis.statistics import SIGNIFICANCE, compare
from clipviz.ensemble import METHODS
from clipviz.ensemble.evaluation import Row
from clipviz.figures.prose import bold, count, join, percent
from clipviz.tuning.diagnostics import ZERO_SHOT, side_by_side


def overview(agreement: Agreement) -> str:
    best, members = agreement.best, len(agreement.names)
    if members == 1:
        return f"{bold(best.name)} is right on {percent(best.accuracy)} of the test images."
    others = [member for member in agreement.members.values() if member is not best]
    close = [bold(other.name) for other in others if compare(best, other).could_be_chance]
    return (
        f"{bold(best.name)} is the best backbone at {percent(best.accuracy)}, and at least one of the {members} is "
        f"right on {percent(agreement.oracle.mean())} of the test images."
        + (f" Its lead over {join(close)} could be chance." if close else "")
    )


def normalization(table: pd.DataFrame) -> str:
    """Of `normalization_table`."""
    backbones = table.drop(ORACLE)
    means, swings = backbones.mean(), backbones.max(axis=1) - backbones.min(axis=1)
    return (
        f"{bold(means.idxmax())} is best on average, at {percent(means.max() / 100)}, and the choice moves "
        f"{bold(swings.idxmax())} by {bold(f'{swings.max():.1f} points')}."
    )


def disagreement(agreement: Agreement) -> str:
    all_right, none_right = agreement.where(right=agreement.names).mean(), 1 - agreement.oracle.mean()
    return (
        f"On {percent(abs(1 - all_right - none_right))} of the test images, some backbones are right and others wrong; "
        f"all {len(agreement.names)} are right on {percent(all_right)}, and none on {percent(none_right)}."
    )


def calibration(members: Sequence[Predictions], bins: int = DEFAULT_BINS) -> str:
    errors = {member: 100 * ece(member, bins) for member in members}
    best, worst = min(errors, key=errors.__getitem__), max(errors, key=errors.__getitem__)
    others = f"{bold(best.name)} is best calibrated, with an ECE of {bold(f'{errors[best]:.1f}')}; "
    return (
        f"{others if len(members) > 1 else ''}{bold(worst.name)} is {leaning(worst)} on average, with an ECE of "
        f"{bold(f'{errors[worst]:.1f}')}."
    )


def combination(result: Row, baseline: str) -> str:
    """Of a row of `evaluate`."""
    labels = count(result["labels"], "label") if result["labels"] else "no labels"
    gain, direction = f"{abs(result['gain']):.1f} points", "above" if result["gain"] >= 0 else "below"
    return (
        f"{bold(METHODS[result['method']].label)} reaches {percent(result['accuracy'] / 100)} with {labels}: "
        f"{bold(gain)} {direction} {bold(baseline)}, the best single backbone"
        + ("." if result["p_value"] < SIGNIFICANCE else ", which could be chance.")
    )


def alphas(weights: pd.DataFrame) -> str:
    shares = weights.idxmax(axis=1).value_counts(normalize=True)
    second = f", and {bold(shares.index[1])} on {percent(shares.iloc[1], 0)}" if len(shares) > 1 else ""
    first = f"NNC gives {bold(shares.index[0])} the largest weight on {percent(shares.iloc[0], 0)} of the test images"
    return f"{first}{second}."


def tuning(rows: pd.DataFrame, labels: Sequence[str]) -> str:
    """Of `score_rows`."""
    accuracy, error = (side_by_side(rows, measure)["new"] for measure in ("accuracy", "ece"))
    clauses = [
        f"{bold(run)} has an ECE of {bold(f'{error[run]:.1f}')} at {accuracy[run]:.1f}% accuracy" for run in labels
    ]
    frozen = f"{error[ZERO_SHOT]:.1f} at {accuracy[ZERO_SHOT]:.1f}%"
    return f"On the classes it was not tuned on, {join(clauses)}; zero-shot has {frozen}."


def shift(rows: pd.DataFrame) -> str:
    """Of `shift_rows`, among the models that were scored on the most targets."""
    targets = rows[rows["role"] == "target"].groupby("model", sort=False)
    if not len(targets):
        return "No target has any of the chosen backbones."
    covered = targets["dataset"].nunique()
    means = targets[["accuracy", "ece"]].mean()[covered == covered.max()]
    best, calibrated = means["accuracy"].idxmax(), means["ece"].idxmin()
    lowest = means["ece"].min()
    at_home = rows[(rows["role"] == "source") & (rows["model"] == best)]["accuracy"].mean()
    return (
        f"{bold(best)} does best on the targets, at {percent(means['accuracy'].max() / 100)} against {at_home:.1f}% on "
        f"the source; {bold(calibrated)} is best calibrated there, with an ECE of {bold(f'{lowest:.1f}')}."
    )
