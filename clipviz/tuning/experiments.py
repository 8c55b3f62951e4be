"""The poster's experiments, each as the recipes to train."""

from collections.abc import Callable
from dataclasses import replace

from clipviz.tuning.recipe import TuneRecipe
from clipviz.tuning.tuners import TUNERS

STRENGTHS = (0.5, 1.0, 2.0, 4.0, 8.0)
SHARES = (0.0, 0.25, 0.5, 0.75, 1.0)


def without_dor(recipe: TuneRecipe) -> TuneRecipe:
    return replace(recipe, dor=False, strength=None, outlier_share=0.0)


def strength_sweep(recipe: TuneRecipe) -> list[TuneRecipe]:
    return [without_dor(recipe), *(replace(recipe, dor=True, strength=strength) for strength in STRENGTHS)]


def outlier_proportion(recipe: TuneRecipe) -> list[TuneRecipe]:
    """KgCoOp, with a growing share of the texts in its KG term swapped for outliers."""
    return [replace(without_dor(recipe), method="kgcoop", kg=None, outlier_share=share) for share in SHARES]


def kg_ablation(recipe: TuneRecipe) -> list[TuneRecipe]:
    """The tuner with no regulariser, with KgCoOp's, and with DOR."""
    bare = replace(without_dor(recipe), kg=0.0)
    return [bare, replace(bare, kg=TUNERS["kgcoop"].kg), replace(bare, dor=True, strength=recipe.strength)]


EXPERIMENTS: dict[str, Callable[[TuneRecipe], list[TuneRecipe]]] = {
    "lambda-sweep": strength_sweep,
    "outlier-proportion": outlier_proportion,
    "kg-ablation": kg_ablation,
}
