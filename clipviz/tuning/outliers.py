"""The pool of words that DOR draws its outliers from."""

from collections.abc import Callable, Sequence
from importlib.resources import files

import numpy as np

from clipviz.analysis.normalization import unit
from clipviz.analysis.study import Study
from clipviz.data.images import content_key
from clipviz.errors import ClipvizError
from clipviz.store.workspace import Workspace
from clipviz.tuning.recipe import TuneRecipe

POOL_SIZE = 5000
TEMPLATE = "a photo of a {}."

Embed = Callable[[Sequence[str]], np.ndarray]  # words -> their frozen unit features under TEMPLATE


def nouns() -> list[str]:
    lines = (files("clipviz.tuning") / "nouns.txt").read_text(encoding="utf-8").splitlines()
    return [line for line in lines if not line.startswith("#")]


def plain(name: str) -> str:
    return " ".join(name.lower().replace("_", " ").replace("-", " ").split())


def rank(words: Sequence[str], base_names: Sequence[str], embed: Embed) -> list[str]:
    """From near to far, by mean cosine to the base classes."""
    scores = embed(words) @ unit(embed(base_names)).mean(axis=0)
    return [words[index] for index in np.argsort(-scores, kind="stable")]


def pool(study: Study, recipe: TuneRecipe, checksum: str, embed: Embed) -> list[str]:
    """Ranked pools are kept by the weights' `checksum`, since ranking needs every noun's embedding."""
    base, new = ([study.class_names[c] for c in recipe.classes(g, len(study.classes))] for g in ("base", "new"))
    barred = {plain(name) for name in base + (new if recipe.dagger else [])}
    candidates = {"own": recipe.words, "new": new}.get(recipe.source) or nouns()
    words = [word for word in candidates if plain(word) not in barred]
    if not words:
        raise ClipvizError("Every outlier word is the name of a class, so none is left.")
    if recipe.source == "random":
        return np.random.default_rng(recipe.seed).permutation(words)[:POOL_SIZE].tolist()
    if recipe.source not in ("near", "far"):
        return words
    workspace, key = Workspace(study.dataset), content_key(repr((checksum, base, words, POOL_SIZE)).encode())
    ends = workspace.outlier_pools(key)
    if ends is None:
        ranked = rank(words, base, embed)
        ends = {"near": ranked[:POOL_SIZE], "far": ranked[::-1][:POOL_SIZE]}
        workspace.save_outlier_pools(key, ends)
    return ends[recipe.source]
