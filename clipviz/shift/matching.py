"""Which classes, images and backbones of a target dataset a source's models can be scored on."""

from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from clipviz.analysis.study import Study
from clipviz.data.prompts import as_read
from clipviz.errors import ClipvizError
from clipviz.store import catalog
from clipviz.store.records import ORIGINAL_KEY


@dataclass(frozen=True, eq=False)
class Target:
    study: Study
    classes: np.ndarray  # its ids of the shared classes, ascending
    source_classes: np.ndarray  # the source's id for each of them
    rows: np.ndarray  # its test images of those classes
    left_out: int  # test images that the source trains on, or that were made from such images
    backbones: dict[str, str]  # the source's name -> its own, for those with the same weights


def shared_classes(source: Study, target: Study) -> dict[int, int]:
    """The target's id -> the source's. By label, such as a WordNet id, or else by name."""
    if source.classes == target.classes:
        return {index: index for index in range(len(source.classes))}
    by_name, by_label = _unique(list(map(as_read, source.classes))), _unique(source.manifest.labels or source.classes)
    found = {}
    for index, (name, label) in enumerate(zip(target.classes, target.manifest.labels or target.classes, strict=True)):
        same_label = by_label.get(label)
        # Unrelated datasets both count their classes from 0, so a number alone matches only a class with no name.
        if same_label is not None and (not label.isdecimal() or name in (label, source.classes[same_label])):
            found[index] = same_label
        elif as_read(name) in by_name:
            found[index] = by_name[as_read(name)]
    counts = Counter(found.values())
    return {own: theirs for own, theirs in found.items() if counts[theirs] == 1}


def match(source: Study, target: Study, among: Collection[int] | None = None) -> Target:
    """`among` limits the source's classes."""
    pairs = {own: theirs for own, theirs in shared_classes(source, target).items() if among is None or theirs in among}
    backbones = {
        name: own
        for name, record in source.records.items()
        for own, other in target.records.items()
        if record.same_weights(other) and (record.weights or record.checksum or name == own)
    }
    tested = target.test_rows[np.isin(target.labels[target.test_rows], list(pairs))]
    trained_on = {source.keys[row] for row in source.train_rows}
    seen = target.samples.iloc[tested].filter(["key", ORIGINAL_KEY]).isin(trained_on).any(axis=1).to_numpy()
    problems = {
        f"shares fewer than two classes with {source.name}, by name or by label": len(pairs) < 2,
        f"has none of {source.name}’s backbones": not backbones,
        f"has no test image of the shared classes that {source.name} does not train on": seen.all(),
    }
    for problem, found in problems.items():
        if found:
            raise ClipvizError(f"{target.name} {problem}.")
    return Target(
        target, np.array(list(pairs)), np.array(list(pairs.values())), tested[~seen], int(seen.sum()), backbones
    )


def possible_targets(source: Study) -> list[Study]:
    """The other cached datasets that `match` accepts, by name."""
    found = []
    for name, dataset in sorted(catalog.datasets().items()):
        with suppress(ClipvizError):
            if name != source.name:
                found.append(match(source, Study(dataset)).study)
    return found


def _unique(texts: list[str]) -> dict[str, int]:
    counts = Counter(texts)
    return {text: index for index, text in enumerate(texts) if counts[text] == 1}
