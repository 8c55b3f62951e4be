"""Split names, and the seeded split for sources that bring none."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping

import pandas as pd

from clipviz.data.images import content_key

DEFAULT_TEST_FRACTION = 0.5
_SPELLINGS = {
    "train": ("train", "training", "trainval"),
    "val": ("val", "valid", "validation", "dev", "eval"),
    "test": ("test", "testing"),
}


def split_named(text: str) -> str | None:
    """`train`, `val` or `test` for any usual spelling of one."""
    return next((split for split, spellings in _SPELLINGS.items() if str(text).strip().lower() in spellings), None)


def split_within(name: str) -> str | None:
    """For a name such as `training_set` or `test1`, that holds one split's word among others."""
    found = set(filter(None, map(split_named, re.split(r"[\W_\d]+", name))))
    return found.pop() if len(found) == 1 else None


def units(samples: pd.DataFrame, group_column: str = "") -> list[str]:
    """For each row, a name that it shares with its copies, its group, and their copies and groups in turn."""
    if not group_column:
        return samples["key"].tolist()
    above: dict[str, str] = {}

    def top(node: str) -> str:
        while above.setdefault(node, node) != node:
            above[node] = above[above[node]]
            node = above[node]
        return node

    for key, group in zip(samples["key"], samples[group_column], strict=True):
        if group:
            first, second = sorted([top(key), top(f" {group}")])
            above[second] = first
    return [top(key) for key in samples["key"]]


def draw_split(
    samples: pd.DataFrame, *, test_fraction: float, seed: int, earlier: Mapping[str, str], group_column: str = ""
) -> list[str]:
    """A split for each row of `samples` (key, class_id), stratified by class. Train and val share the rest 4 to 1.

    A unit, which is an image with its copies and its group, is never divided. One with a key in `earlier` stays where
    it was. The others go, in an order set by the seed, to the split in which their classes are furthest below share.
    """
    shares = {"test": test_fraction, "train": 0.8 * (1 - test_fraction), "val": 0.2 * (1 - test_fraction)}
    unit_of_row, placed = units(samples, group_column), dict[str, str]()
    members: dict[str, Counter[int]] = defaultdict(Counter)
    for unit, key, class_id in set(zip(unit_of_row, samples["key"], samples["class_id"], strict=True)):
        members[unit][class_id] += 1
        if key in earlier:  # where a new copy joins two sides, the test side keeps its images
            placed[unit] = min(earlier[key], placed.get(unit, "val"))
    counts: dict[int, Counter[str]] = defaultdict(Counter)

    def shortfall(unit: str, split: str) -> float:
        return sum(
            n * (shares[split] * (counts[c].total() + n) - counts[c][split]) for c, n in sorted(members[unit].items())
        )

    for unit in sorted(members, key=lambda unit: (unit not in placed, content_key(f"{seed}:{unit}".encode()))):
        if unit not in placed:
            placed[unit] = max((split for split in shares if shares[split]), key=lambda split: shortfall(unit, split))
        for class_id, count in members[unit].items():
            counts[class_id][placed[unit]] += count
    return [placed[unit] for unit in unit_of_row]
