"""Class folders, with or without train, val and test above them."""

import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from clipviz.data.images import SUFFIXES
from clipviz.data.splits import split_named
from clipviz.errors import ClipvizError

_CLUTTER = {"__macosx", "__pycache__", "thumbs.db", "desktop.ini"}


@dataclass(frozen=True)
class Source:
    root: Path
    samples: pd.DataFrame  # path (relative to root), class_id, and split if the source has test images
    classes: list[str]
    skipped: dict[str, str]  # path -> reason
    notes: list[str]


def read_class_folders(root: Path) -> Source:
    if not root.is_dir():
        raise ClipvizError(f"{root} is not a folder. Give a folder that holds one folder of images for each class.")
    splits = _split_folders(root)
    depth = 2 if splits else 1
    found, skipped = [], {}
    for file in _files(root):
        path = file.relative_to(root)
        # A name that is not UTF-8 cannot be stored.
        storable = path.as_posix().encode(errors="replace").decode()
        if storable != path.as_posix():
            skipped[storable] = "the file name is not valid UTF-8"
        elif path.suffix.lower() not in SUFFIXES:
            skipped[storable] = "not an image file type"
        elif len(path.parts) <= depth:
            skipped[storable] = "not in a class folder"
        elif splits and path.parts[0] not in splits:
            skipped[storable] = "not under train, val or test"
        else:
            found.append((storable, unicodedata.normalize("NFC", path.parts[depth - 1]), splits.get(path.parts[0])))
    if not found:
        raise ClipvizError(
            f"{root} has no images in class folders. Arrange them as CLASS/IMAGE, or as train/CLASS/IMAGE "
            "and test/CLASS/IMAGE."
        )
    table = pd.DataFrame(found, columns=["path", "label", "split"])
    classes = sorted(set(table["label"]))
    table.insert(1, "class_id", pd.Index(classes).get_indexer(table.pop("label")))
    notes = []
    given = set(table["split"].dropna())
    if "test" not in given and "val" in given:
        table["split"] = table["split"].replace("val", "test")
        notes.append("The source has no labelled test images, so its validation images are the test split.")
    elif "test" not in given:
        del table["split"]
    return Source(root, table, classes, skipped, notes)


def image_files(folder: Path) -> Iterator[Path]:
    return (file for file in _files(folder) if file.suffix.lower() in SUFFIXES)


def _split_folders(root: Path) -> dict[str, str]:
    """Folder name -> split, or nothing where `train` is a class like `car`."""
    folders = [entry for entry in _entries(root) if entry.is_dir()]
    splits = {folder.name: split for folder in folders if (split := split_named(folder.name))}
    with_classes = sum(any(entry.is_dir() for entry in _entries(root / name)) for name in splits)
    return splits if with_classes >= (1 if len(splits) == len(folders) or len(splits) > 1 else 2) else {}


def _entries(folder: Path) -> list[Path]:
    return sorted(p for p in folder.iterdir() if not p.name.startswith(".") and p.name.lower() not in _CLUTTER)


def _files(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    target = folder.resolve()
    if target in above:  # a symlink loop
        return
    for entry in _entries(folder):
        if entry.is_dir():
            yield from _files(entry, above | {target})
        else:
            yield entry
