"""What a precompute or an import did."""

from dataclasses import dataclass, field

from clipviz.errors import ClipvizError


@dataclass
class Outcome:
    name: str
    images: int = 0
    encoded: dict[str, int] = field(default_factory=dict)  # finished backbone -> images it embedded in this run
    failed: dict[str, str] = field(default_factory=dict)  # backbone -> cause
    skipped: list[dict[str, str]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def raise_failures(self) -> None:
        if self.failed:
            raise ClipvizError("\n".join(f"{name} failed. {cause}" for name, cause in self.failed.items()))
