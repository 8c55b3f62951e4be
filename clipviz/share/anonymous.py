"""A copy of a study that says nothing of who made it. Every export is made from such a copy."""

import getpass
import os
import re
import socket
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import pandas as pd

from clipviz.analysis import duplicates
from clipviz.analysis.study import Study
from clipviz.data.splits import units
from clipviz.encode.weights import published_name
from clipviz.ensemble.costs import measured_costs
from clipviz.errors import ClipvizError
from clipviz.store.dataset import StoredDataset, keyed_prompts
from clipviz.store.records import DEFAULT_PROMPTS, BackboneRecord, Manifest
from clipviz.tuning.runs import kept_runs

KEEPABLE = {
    "file-names": "File names",
    "columns": "Extra columns",
    "training-images": "Thumbnails of training images",
    "backbone-names": "Names of your own checkpoints",
}


def anonymous_copy(study: Study, parent: Path, *, backbones: Sequence[str] = (), keep: Collection[str] = ()) -> Study:
    """In a new folder under `parent`. The study's split becomes the copy's only one."""
    name = study.name
    if _reveals(name) or (parent / name).exists():
        name = f"dataset-{len(list(parent.glob('*'))) + 1}"
    target = StoredDataset(parent / name)
    chosen = [known for known in study.backbones if known in map(study.known, backbones or study.backbones)]
    records = _records(study, chosen, keep)
    manifest = Manifest(
        study.classes,
        {DEFAULT_PROMPTS: study.templates},
        [study.backbone_ids[backbone] for backbone in chosen],
        prompt_names=study.class_names if study.class_names != study.classes else [],
        group_column="group" if study.manifest.group_column else "",
        imported=True,
        notes=[note for note in study.manifest.notes if not (os.sep in note or _reveals(note))],
    )
    if skipped := len(study.manifest.skipped):
        manifest.notes.append(f"Files of the source that were skipped: {skipped:,}.")
    prompt_keys = [key for key, _ in keyed_prompts(study.class_names, study.templates)]
    for backbone in chosen:
        stored, texts = target.backbone(study.backbone_ids[backbone]), study.text_features(backbone)
        stored.save(records[backbone])
        stored.images.add(dict(zip(study.keys, study.image_features(backbone), strict=True)))
        stored.texts.add(dict(zip(prompt_keys, texts.reshape(len(prompt_keys), -1), strict=True)))
    shown = np.arange(len(study.keys)) if "training-images" in keep else study.test_rows
    for start in range(0, len(shown), target.thumbnails.capacity):
        rows = shown[start : start + target.thumbnails.capacity]
        found = zip(rows, study.thumbnails(rows), strict=True)
        target.thumbnails.add({study.keys[row]: picture for row, picture in found if picture})
    target.publish(manifest, _samples(study, keep))

    copy = Study(target)
    duplicates.pass_on(study, copy)
    for run in kept_runs(study, on_damage=lambda error: None):
        if run.is_current(study) and run.recipe.backbones <= set(chosen):
            recipe = run.recipe.renamed({old: record.name for old, record in records.items()})
            moved = replace(run, identity=recipe.identity(copy), recipe=recipe, record=records[run.recipe.backbone])
            copy.workspace.save_run(moved.identity, moved.to_bytes())
    return copy


def revealing_texts(study: Study) -> list[str]:
    """Class names and templates that hold this machine's user or host name. Results depend on them, so they stay."""
    return [text for text in dict.fromkeys([*study.classes, *study.class_names, *study.templates]) if _reveals(text)]


def _records(study: Study, backbones: list[str], keep: Collection[str]) -> dict[str, BackboneRecord]:
    records: dict[str, BackboneRecord] = {}
    timings: dict[str, dict[str, Any]] = {}
    with suppress(ClipvizError):  # an import borrows its timings from a dataset that does not come along
        costs = measured_costs(study, backbones)
        timings = {
            name: {"images_per_second": 1000 / ms, "device": costs.device} for name, ms in costs.milliseconds.items()
        }
    for backbone in backbones:
        record, taken = study.records[backbone], [other.name for other in records.values()]
        known = published_name(record.weights or record.name)
        name = backbone if "backbone-names" in keep else known
        if name is None or name in taken:
            name = f"custom-{sum(other.startswith('custom-') for other in taken) + 1}"
        records[backbone] = replace(
            record, name=name, weights=record.weights if known else "", **timings.get(backbone, {})
        )
    return records


def _samples(study: Study, keep: Collection[str]) -> pd.DataFrame:
    samples = study.samples[["path", "class_id", study.split, "key"]].rename(columns={study.split: "split"})
    if "file-names" not in keep:
        samples["path"] = [f"{row:06d}" for row in range(len(samples))]
    elif absolute := [path for path in samples["path"] if Path(path).is_absolute()]:
        common = os.path.commonpath([str(PurePosixPath(path).parent) for path in absolute])
        samples["path"] = samples["path"].str.removeprefix(common).str.lstrip("/")
    if "columns" in keep:
        samples = samples.join(study.samples[study.extra_columns].rename(columns={"group": "source_group"}))
    if column := study.manifest.group_column:  # it decides which rows may be trained on
        samples["group"] = pd.factorize(pd.Series(units(study.samples, column)))[0].astype(str)
    return samples


def _reveals(text: str) -> bool:
    words = {getpass.getuser(), socket.gethostname().partition(".")[0]}
    return any(re.search(rf"(?<![a-z]){re.escape(word)}(?![a-z])", text, re.IGNORECASE) for word in words if word)
