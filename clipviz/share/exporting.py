"""The steps that every export shares: anonymous copies in, and a folder that appears whole or not at all."""

import json
import shutil
import tempfile
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

from clipviz.analysis.normalization import DEFAULT_NORMALIZATION
from clipviz.analysis.study import Study
from clipviz.errors import ClipvizError
from clipviz.progress import Progress, no_progress
from clipviz.share.anonymous import KEEPABLE, anonymous_copy, revealing_texts

DEFAULT_MEGABYTES = 50.0
_CONTENTS = ".clipviz-export.json"


@dataclass(frozen=True)
class Options:
    backbones: Sequence[str] = ()  # all, if empty
    normalization: str = DEFAULT_NORMALIZATION
    keep: Collection[str] = ()  # of KEEPABLE
    megabytes: float = DEFAULT_MEGABYTES  # of a site
    figure_format: str = "pdf"
    live_tuning: bool = False


@dataclass(frozen=True)
class Export:
    """What a writer works from."""

    originals: Sequence[Study]
    studies: Sequence[Study]  # their anonymous copies
    options: Options
    progress: Progress
    notes: list[str]  # for the author, and not for the export


def export(
    kind: str,
    studies: Sequence[Study],
    folder: str | Path,
    options: Options | None = None,
    *,
    replace_existing: bool = False,
    progress: Progress = no_progress,
) -> list[str]:
    """`kind` is `site`, `app` or `paper`. Returns notes for the author."""
    folder, options = Path(folder).expanduser().resolve(), options or Options()
    if unknown := set(options.keep) - KEEPABLE.keys():
        raise ClipvizError(f"{min(unknown)!r} cannot be kept. Choose from {', '.join(KEEPABLE)}.")
    earlier = _earlier_files(folder, replace_existing)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".clipviz-", dir=folder.parent) as scratch:
        copies, notes, staged = [], [], Path(scratch, "export")
        for study in studies:
            progress(f"Copying {study.name}", 0, 0)
            copies.append(anonymous_copy(study, Path(scratch, "cache"), backbones=options.backbones, keep=options.keep))
            notes += _disclosures(study, copies[-1])
        staged.mkdir()
        _writer(kind)(Export(studies, copies, options, progress, notes), staged)
        files = sorted(file.relative_to(staged).as_posix() for file in staged.rglob("*") if file.is_file())
        if clashes := [path for path in files if path not in earlier and (folder / path).exists()]:
            raise ClipvizError(f"{folder / clashes[0]} is not from an earlier export, so it was left alone.")
        (staged / _CONTENTS).write_text(json.dumps(files), encoding="utf-8")
        for path in earlier:
            (folder / path).unlink(missing_ok=True)
        for emptied in sorted(
            {above for path in earlier for above in (folder / path).parents if folder in above.parents}
        )[::-1]:
            if emptied.is_dir() and not any(emptied.iterdir()):
                emptied.rmdir()
        if folder.exists():
            shutil.copytree(staged, folder, copy_function=shutil.move, dirs_exist_ok=True)
        else:
            staged.rename(folder)
    return notes


def _writer(kind: str) -> Callable[[Export, Path], None]:
    """Imported only now, as the writers' libraries are slow to import."""
    module = {"app": "bundle"}.get(kind, kind)
    return getattr(import_module(f"clipviz.share.{module}"), f"write_{module}")


def _earlier_files(folder: Path, replace_existing: bool) -> set[str]:
    """Those that an earlier export wrote. Anything else, such as .git, is the user's."""
    if not (folder.exists() and any(folder.iterdir())):
        return set()
    if not (folder / _CONTENTS).is_file():
        raise ClipvizError(f"{folder} is not empty. Choose a new folder, so that nothing is overwritten.")
    if not replace_existing:
        raise ClipvizError(f"{folder} holds an earlier export. Pass --replace to overwrite its files.")
    listed = json.loads((folder / _CONTENTS).read_bytes())
    return {path for path in listed if (folder / path).resolve().is_relative_to(folder)}


def _disclosures(study: Study, copy: Study) -> list[str]:
    names = {stored: name for name, stored in study.backbone_ids.items()}
    renamed = [(study.name, copy.name), *((names[stored], alias) for alias, stored in copy.backbone_ids.items())]
    notes = [f"{old} appears as {new}." for old, new in renamed if old != new]
    if texts := revealing_texts(copy):
        notes.append(f"Check before you share: {texts[0]!r} holds your user or host name, and is exported as it is.")
    return notes
