"""Split names, and the seeded split for sources that bring none."""

from collections import Counter
from collections.abc import Mapping

import pandas as pd

from clipviz.data.images import content_key

DEFAULT_TEST_FRACTION = 0.5
_SPELLINGS = {
    "train": ("train", "training", "trainval"),
    "val": ("val", "valid", "validation", "dev"),
    "test": ("test", "testing"),
}


def split_named(text: str) -> str | None:
    """`train`, `val` or `test` for any usual spelling of one."""
    return next((split for split, spellings in _SPELLINGS.items() if text.strip().lower() in spellings), None)


def draw_split(samples: pd.DataFrame, *, test_fraction: float, seed: int, earlier: Mapping[str, str]) -> list[str]:
    """A split for each row of `samples` (key, class_id), stratified by class. Train and val share the rest 4 to 1.

    Keys in `earlier` stay where they were. New ones go, in an order set by the seed and the image's content, to
    whichever split of their class is furthest below its share. Copies of one image have one key, and so one split.
    """
    shares = {"test": test_fraction, "train": 0.8 * (1 - test_fraction), "val": 0.2 * (1 - test_fraction)}
    placed = dict(earlier)
    for _, column in samples.groupby("class_id")["key"]:
        keys = set(column)
        counts = Counter(placed[key] for key in keys if key in placed)
        for key in sorted(keys - placed.keys(), key=lambda key: content_key(f"{seed}:{key}".encode())):
            total = counts.total() + 1
            placed[key] = max(shares, key=lambda split: shares[split] * total - counts[split])
            counts[placed[key]] += 1
    return [placed[key] for key in samples["key"]]
