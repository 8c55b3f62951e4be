"""What each backbone costs to run, from measurements that can be compared."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

from clipviz.analysis.study import Study
from clipviz.errors import ClipvizError
from clipviz.store import catalog
from clipviz.store.records import BackboneRecord


@dataclass(frozen=True)
class Costs:
    milliseconds: dict[str, float]  # for one image through each backbone's image tower
    dataset: str
    device: str

    @property
    def measured_on(self) -> str:
        return ", ".join(filter(None, [self.dataset, self.device]))


def measured_costs(study: Study, backbones: Sequence[str]) -> Costs:
    """From the study, or else from a cached dataset with the same weights. All come from one device."""
    for dataset, records in _timed(study, backbones):
        speeds = [record.images_per_second for record in records if record.images_per_second]
        devices = {record.device for record in records}
        if len(speeds) == len(backbones) and len(devices) == 1:
            costs = {name: 1000 / speed for name, speed in zip(backbones, speeds, strict=True)}
            return Costs(costs, dataset, devices.pop())
    raise ClipvizError(f"These backbones have not all been timed on one device. Run: clipviz time '{study.name}'")


def _timed(study: Study, backbones: Sequence[str]) -> Iterator[tuple[str, list[BackboneRecord]]]:
    own = [study.records[name] for name in backbones]
    yield study.name, own
    for name, dataset in catalog.datasets().items():
        with suppress(ClipvizError):
            theirs = {record.weights: record for record in Study(dataset).records.values() if record.weights}
            yield name, [theirs[record.weights] for record in own if record.weights in theirs]
