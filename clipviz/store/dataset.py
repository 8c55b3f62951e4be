"""One dataset's folder. The manifest is written last, so a reader always finds a whole dataset."""

import json
import os
import shutil
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from filelock import FileLock, Timeout

from clipviz.data.images import SKETCH_SIDE, content_key, sketch
from clipviz.data.prompts import fill
from clipviz.data.source import Packed
from clipviz.errors import MAKE_ROOM, ClipvizError
from clipviz.progress import Progress
from clipviz.store.files import PARTIAL_SUFFIX, is_intact, write_immutable, write_json
from clipviz.store.records import FORMAT_VERSION, BackboneRecord, Manifest
from clipviz.store.shards import Thumbnails, Vectors

MANIFEST = "manifest.json"
_ORIGINALS = "originals"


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
        self._sketches = Vectors(folder / "sketches")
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

    def sketches(self, keys: Sequence[str]) -> np.ndarray:
        """N x pixels, with zeros for an image that has none."""
        lacking = set(self._sketches.missing(keys))
        stored = np.array([key not in lacking for key in keys])
        sketches = np.zeros((len(keys), SKETCH_SIDE**2), np.uint8)
        if stored.any():
            sketches[stored] = self._sketches.get([key for key in keys if key not in lacking])
        return sketches

    def _add_sketches(self, keys: Sequence[str]) -> None:
        new = self._sketches.missing(keys)
        with ThreadPoolExecutor() as pool:
            for start in range(0, len(new), Vectors.capacity):
                part = new[start : start + Vectors.capacity]
                pictures = {key: found for key, found in zip(part, self.thumbnails.get(part), strict=True) if found}
                self._sketches.add(dict(zip(pictures, pool.map(sketch, pictures.values()), strict=True)))
        self._sketches.merge_small()

    def clear_pictures(self) -> None:
        self.thumbnails.clear()
        self._sketches.clear()

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Hold the writer's lock. The system releases it if the process dies."""
        self.folder.mkdir(parents=True, exist_ok=True)
        try:
            held = FileLock(self.folder / ".lock").acquire(blocking=False)
        except Timeout:
            raise ClipvizError(f"Another process is writing {self.name}. Wait for it to finish, or stop it.") from None
        with held:
            for part in ("samples", "thumbnails", "sketches", "backbones"):
                for leftover in (self.folder / part).rglob(f"*{PARTIAL_SUFFIX}"):
                    leftover.unlink()
            yield

    def publish(self, manifest: Manifest, samples: pd.DataFrame) -> None:
        self._add_sketches(samples["key"].tolist())
        table = write_immutable(
            self.folder / "samples", samples.to_parquet(index=False, compression="zstd"), ".parquet"
        )
        write_json(self._manifest_file, asdict(replace(manifest, samples_file=table.name)))
        # The table before this one stays, for a reader that holds the previous manifest.
        others = sorted(set(table.parent.glob("*.parquet")) - {table}, key=lambda path: path.stat().st_mtime_ns)
        for old in others[:-1]:
            old.unlink()
        for unpacked in self.folder.glob(f"{_ORIGINALS}/*/"):
            if unpacked != self.folder / manifest.image_root:
                shutil.rmtree(unpacked)

    def unpack(self, packed: Packed, count: int, progress: Progress) -> str:
        """Returns the image root. A folder has its final name only when it is whole."""
        root = Path(_ORIGINALS, packed.stamp())
        if not (self.folder / root).is_dir():
            partial = self.folder / root.with_suffix(PARTIAL_SUFFIX)
            shutil.rmtree(partial, ignore_errors=True)
            if packed.size > shutil.disk_usage(self.folder).free:
                raise ClipvizError(f"Unpacking needs {packed.size / 1e9:.1f} GB in {self.folder}. {MAKE_ROOM}")
            for done, (path, content) in enumerate(packed.files()):
                progress("Unpacking", min(done, count - 1), count)
                (partial / path).parent.mkdir(parents=True, exist_ok=True)
                (partial / path).write_bytes(content)
            progress("Unpacking", count, count)
            partial.rename(self.folder / root)
        return root.as_posix()

    def size(self) -> int:
        """Bytes on disk."""
        total = 0
        for folder, _, names in os.walk(self.folder):
            for name in names:
                with suppress(FileNotFoundError):  # a writer may have removed it
                    total += Path(folder, name).stat().st_size
        return total

    def delete(self) -> None:
        """The manifest goes first, so that an interruption leaves no half of a dataset in the list."""
        if self.folder.is_symlink():
            self.folder.unlink()
            return
        with self.writing():
            self._manifest_file.unlink(missing_ok=True)
            shutil.rmtree(self.folder, ignore_errors=True)


def _read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError):
        raise DamagedCache(path) from None
