"""Which classifiers are right on which images."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from clipviz.analysis.predictions import Predictions, check_comparable

# Pages enumerate every subset, and a link holds them all.
MAX_COMPARED = 10


@dataclass(frozen=True)
class Intersection:
    right: tuple[str, ...]  # these are right, and the others wrong
    count: int


@dataclass(frozen=True)
class Overlap:
    same_guess: float  # share of images on which all give one answer, right or wrong
    right_together: float  # images that all get right, over images that any gets right; NaN if there are none


def subsets(names: Sequence[str], smallest: int = 1) -> Iterator[tuple[str, ...]]:
    return (subset for size in range(smallest, len(names) + 1) for subset in combinations(names, size))


class Agreement:
    def __init__(self, members: Sequence[Predictions]) -> None:
        check_comparable(members)
        self.members = {member.name: member for member in members}
        self.names = list(self.members)
        self.rows, self.labels = members[0].rows, members[0].labels
        self.correct: np.ndarray = np.stack([member.correct for member in members])  # B x N
        self.oracle = ~self.where(wrong=self.names)
        self.best = max(members, key=lambda member: member.accuracy)  # in hindsight

    @property
    def oracle_gap(self) -> float:
        return float(self.oracle.mean()) - self.best.accuracy

    def where(self, *, right: Iterable[str] = (), wrong: Iterable[str] = ()) -> np.ndarray:
        """For each image: whether all of `right` are right and all of `wrong` are wrong."""
        conditions = np.concatenate([self.correct[self._indices(right)], ~self.correct[self._indices(wrong)]])
        return np.asarray(conditions.all(axis=0))

    def exactly(self, right: Sequence[str]) -> np.ndarray:
        return self.where(right=right, wrong=[name for name in self.names if name not in right])

    def intersections(self) -> list[Intersection]:
        """Those that hold images: most members first, then largest first."""
        codes, counts = np.unique((1 << np.arange(len(self.names))) @ self.correct, return_counts=True)
        found = [
            Intersection(tuple(name for bit, name in enumerate(self.names) if code >> bit & 1), int(count))
            for code, count in zip(codes, counts, strict=True)
        ]
        return sorted(found, key=lambda intersection: (-len(intersection.right), -intersection.count))

    def unique_wins(self) -> dict[str, int]:
        return {name: int(self.exactly([name]).sum()) for name in self.names}

    def subset_oracles(self) -> dict[tuple[str, ...], float]:
        return {subset: 1 - float(self.where(wrong=subset).mean()) for subset in subsets(self.names)}

    def overlap(self, names: Sequence[str]) -> Overlap:
        guesses = np.stack([self.members[name].predicted for name in names])
        any_right = int((~self.where(wrong=names)).sum())
        together = int(self.where(right=names).sum()) / any_right if any_right else np.nan
        return Overlap(float((guesses == guesses[0]).all(axis=0).mean()), together)

    def families(self, family_of: Mapping[str, str]) -> dict[str, list[str]]:
        """The families with two members or more."""
        grouped = defaultdict(list)
        for name in self.names:
            grouped[family_of.get(name, "")].append(name)
        return {family: names for family, names in grouped.items() if family and len(names) > 1}

    def _indices(self, names: Iterable[str]) -> list[int]:
        return [self.names.index(name) for name in names]
