"""One dataset's folder. The manifest is written last, so a reader always finds a whole dataset."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import pandas as pd
from filelock import FileLock, Timeout

from clipviz.data.images import content_key
from clipviz.data.prompts import fill
from clipviz.errors import ClipvizError
from clipviz.store.files import PARTIAL_SUFFIX, is_intact, write_immutable, write_json
from clipviz.store.records import FORMAT_VERSION, BackboneRecord, Manifest
from clipviz.store.shards import Thumbnails, Vectors

MANIFEST = "manifest.json"


class DamagedCache(ClipvizError):
    def __init__(self, path: Path) -> None:
        super().__init__(
            f"{path} is missing or damaged. Run the precompute or import again, which reuses what is intact."
            + (
                " The settings were in that file, so add --replace and all your options."
                if path.name == MANIFEST
                else ""
            )
        )


def keyed_prompts(classes: Sequence[str], templates: Sequence[str]) -> list[tuple[str, str]]:
    """(key, prompt) for each class and then each template.

    Classes that share a name get different keys, as an import may hold different embeddings for them.
    """
    seen: Counter[str] = Counter()
    keyed = []
    for name in classes:
        spoken = fill("{}", name)
        seen[spoken] += 1
        prompts = [fill(template, name) for template in templates]
        keyed += [(content_key(f"{seen[spoken]}:{prompt}".encode()), prompt) for prompt in prompts]
    return keyed


class StoredBackbone:
    """The embeddings that one set of weights made at one precision."""

    def __init__(self, folder: Path) -> None:
        self.id = folder.name
        self.images = Vectors(folder / "images")
        self.texts = Vectors(folder / "texts")
        self._record_file = folder / "backbone.json"

    def record(self) -> BackboneRecord:
        try:
            return BackboneRecord(**_read_json(self._record_file))
        except TypeError:
            raise DamagedCache(self._record_file) from None

    def has_record(self) -> bool:
        try:
            self.record()
        except DamagedCache:
            return False
        return True

    def save(self, record: BackboneRecord) -> None:
        write_json(self._record_file, asdict(record))


class StoredDataset:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.name = folder.name
        self.thumbnails = Thumbnails(folder / "thumbnails")
        self._manifest_file = folder / MANIFEST

    def exists(self) -> bool:
        return self._manifest_file.is_file()

    def revision(self) -> int:
        """Changes whenever the dataset does."""
        return self._manifest_file.stat().st_mtime_ns

    def read(self) -> tuple[Manifest, pd.DataFrame]:
        """The manifest and its samples: path, class_id, split, key and any extra columns."""
        manifest = self.manifest()
        samples_file = self.folder / "samples" / Path(manifest.samples_file).name
        if not (samples_file.is_file() and is_intact(samples_file)):
            raise DamagedCache(samples_file)
        return manifest, pd.read_parquet(samples_file)

    def manifest(self) -> Manifest:
        fields = _read_json(self._manifest_file)
        try:
            if fields["format"] > FORMAT_VERSION:
                raise ClipvizError(
                    f"{self.name} is in cache format {fields['format']}, and this clipviz reads up to "
                    f"{FORMAT_VERSION}. Upgrade clipviz."
                )
            return Manifest(**fields)
        except (KeyError, TypeError):
            raise DamagedCache(self._manifest_file) from None

    def every_backbone(self) -> list[StoredBackbone]:
        """Also those that the manifest does not list."""
        return [stored for stored in map(StoredBackbone, self.folder.glob("backbones/*/")) if stored.has_record()]

    def backbone(self, backbone_id: str) -> StoredBackbone:
        return StoredBackbone(self.folder / "backbones" / Path(backbone_id).name)

    def backbone_for(self, weights_identity: str, precision: str) -> StoredBackbone:
        return self.backbone(content_key(f"{weights_identity}:{precision}".encode())[:12])

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Hold the writer's lock. The system releases it if the process dies."""
        self.folder.mkdir(parents=True, exist_ok=True)
        try:
            held = FileLock(self.folder / ".lock").acquire(blocking=False)
        except Timeout:
            raise ClipvizError(f"Another process is writing {self.name}. Wait for it to finish, or stop it.") from None
        with held:
            for part in ("samples", "thumbnails", "backbones"):
                for leftover in (self.folder / part).rglob(f"*{PARTIAL_SUFFIX}"):
                    leftover.unlink()
            yield

    def publish(self, manifest: Manifest, samples: pd.DataFrame) -> None:
        table = write_immutable(
            self.folder / "samples", samples.to_parquet(index=False, compression="zstd"), ".parquet"
        )
        write_json(self._manifest_file, asdict(replace(manifest, samples_file=table.name)))
        # The table before this one stays, for a reader that holds the previous manifest.
        others = sorted(set(table.parent.glob("*.parquet")) - {table}, key=lambda path: path.stat().st_mtime_ns)
        for old in others[:-1]:
            old.unlink()


def _read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError):
        raise DamagedCache(path) from None
