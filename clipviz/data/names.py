"""Class names for prompts, where the source's labels are codes."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from clipviz.data.prompts import as_read
from clipviz.data.source import Source
from clipviz.data.tables import NoHeader, read_json, read_table, read_text, refuse_cells
from clipviz.errors import ClipvizError

Names = dict[str, str] | list[str]
_COLUMNS = {"label": ("label", "code", "id", "class id", "class", "folder"), "name": ("name", "class name")}


def read_names(file: Path) -> Names:
    """A JSON object or list, a table with the columns label and name, or plain lines."""
    if file.suffix.lower() == ".json":
        names = read_json(file)
        values = names.values() if isinstance(names, dict) else names
        if not (isinstance(names, dict | list) and all(isinstance(name, str) for name in values)):
            raise ClipvizError(f'{file} must map each label to a name, as in {{"n01440764": "tench"}}.')
        return names
    try:
        table = read_table(file, _COLUMNS)
    except NoHeader:
        if file.suffix.lower() != ".txt":
            raise
        return [line.strip() for line in read_text(file).strip().splitlines()]
    table = table[~table.duplicated(["label", "name"])]
    refuse_cells(file, table, table["label"].duplicated(), "label", "an earlier line gives it another name")
    return dict(zip(table["label"].str.normalize("NFC"), table["name"], strict=True))


def with_names(source: Source, names: Names | None) -> Source:
    """Names are joined by label, never by order, unless the labels are the line numbers."""
    if names is None:
        return source
    given = _by_label(names, source.labels) if isinstance(names, list) else names
    # A spreadsheet turns the label 007 into 7, and a web page its spaces into unbreakable ones.
    given = {_bare(label): name for label, name in given.items()} | given
    found = [(given.get(label) or given.get(_bare(label)) or "").strip() for label in source.labels]
    unnamed = [label for label, name in zip(source.labels, found, strict=True) if not name]
    unused = sorted(set(map(_bare, given)) - set(map(_bare, source.labels)))
    if len(unnamed) == len(found) or (unnamed and unused):
        other = f", but names {unused[0]!r}, which is no label here" if unused else ""
        raise ClipvizError(f"The names file has no name for the label {unnamed[0]!r}{other}.")
    if unnamed:
        source.notes.append(f"The names file leaves {len(unnamed):,} of the classes with their own labels.")
    return replace(source, classes=[name or old for name, old in zip(found, source.classes, strict=True)])


def merge_spellings(source: Source) -> Source:
    """`Cat` in train and `cat` in test are one class, unless the source numbers them or a names file parts them."""
    first: dict[tuple[str, str], int] = {}
    pairs = zip(map(as_read, source.labels), map(as_read, source.classes), strict=True)
    targets = [first.setdefault(pair, index) for index, pair in enumerate(pairs)]
    if source.numbered or len(first) == len(targets):
        return source
    kept, ids = np.unique(targets, return_inverse=True)
    index = next(index for index, target in enumerate(targets) if target != index)
    source.notes.append(
        f"Labels that differ only in letter case or spacing are one class, such as {source.labels[targets[index]]!r} "
        f"and {source.labels[index]!r}."
    )
    return replace(
        source,
        samples=source.samples.assign(class_id=ids[source.samples["class_id"]]),
        labels=[source.labels[index] for index in kept],
        classes=[source.classes[index] for index in kept],
    )


def _by_label(lines: list[str], labels: list[str]) -> dict[str, str]:
    pairs = {
        _bare(cells[0]): cells[1] for line in lines if len(cells := re.split(r"\.?[\s,;:]+", line, maxsplit=1)) == 2
    }
    if set(map(_bare, labels)) <= pairs.keys() or (len(pairs) == len(lines) and all(map(str.isdecimal, pairs))):
        return pairs
    for start in (0, 1):
        if set(map(_bare, labels)) == set(map(str, range(start, start + len(lines)))):
            return {str(number): name for number, name in enumerate(lines, start)}
    raise ClipvizError(
        f"A plain list of {len(lines):,} names fits only labels that count from 0 or 1 to the same length. "
        "Use a table with the columns label and name."
    )


def _bare(label: str) -> str:
    return label.lstrip("0") or "0" if label.isdecimal() else " ".join(label.split())
