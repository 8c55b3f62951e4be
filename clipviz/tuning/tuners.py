"""Every tuner, by name. Pages and commands read this table."""

from dataclasses import dataclass
from typing import Literal

from clipviz.errors import ClipvizError


@dataclass(frozen=True)
class Schedule:
    rate: float
    batch: int | None = None  # all rows, if None
    steps: int = 0
    epochs: int = 0  # gives the published warm-up and cosine, and the length unless steps does
    shared_share: float = 0.0  # of the steps, taken first on all rows with one context, that of their mean image
    optimizer: Literal["muon", "sgd", "adam"] = "muon"  # Muon takes the context only, and leaves the rest to Adam
    head_factor: float = 1.0  # the rate of every parameter but the context, over the context's
    outliers: int | None = None  # a step; as many as there are base classes, if None
    strength: float = 2.0  # DOR's lambda


@dataclass(frozen=True)
class Tuner:
    label: str
    summary: str
    context: int | str  # that many random vectors, or those words' vectors
    live: Schedule
    paper: Schedule
    kg: float = 0.0  # weight of the term that holds the base classes near their zero-shot features


WORDS = "a photo of a"
SCHEDULES = {"live": "live schedule", "paper": "paper schedule, no augmentation"}

TUNERS = {
    "coop": Tuner(
        "CoOp",
        "Learns 16 context vectors that every class name follows.",
        16,
        Schedule(0.1, steps=100, outliers=24, strength=0.5),
        Schedule(0.002, 32, epochs=200, optimizer="sgd", strength=8.0),
    ),
    "kgcoop": Tuner(
        "KgCoOp",
        "CoOp with 4 vectors, holding the base classes near their zero-shot features.",
        WORDS,
        Schedule(0.05, steps=50, outliers=24),
        Schedule(0.002, 128, epochs=100, optimizer="sgd"),
        kg=8.0,
    ),
    "cocoop": Tuner(
        "CoCoOp",
        "Shifts the context for each image. The text tower runs once an image, so it is slow.",
        WORDS,
        Schedule(0.05, 4, steps=80, shared_share=0.75, head_factor=0.02, outliers=8),
        Schedule(0.002, 1, epochs=10, optimizer="sgd"),
    ),
    "tcp": Tuner(
        "TCP",
        "KgCoOp, with vectors made from each class’s zero-shot feature put in two thirds of the way up the text tower.",
        4,
        Schedule(0.05, steps=40, head_factor=0.06, outliers=24),
        Schedule(0.002, 32, epochs=50, optimizer="adam"),
        kg=8.0,
    ),
    "dept": Tuner(
        "DePT",
        "CoOp, with a linear head that takes over most of the work on the base classes.",
        16,
        Schedule(0.1, steps=50, head_factor=0.2, outliers=24),
        Schedule(0.0035, 4, epochs=10, optimizer="sgd", head_factor=6.5),
    ),
}


def find_tuner(name: str) -> Tuner:
    if name not in TUNERS:
        raise ClipvizError(f"Unknown tuner {name!r}. Choose from {', '.join(TUNERS)}.")
    return TUNERS[name]
