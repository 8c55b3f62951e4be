"""Commands that make, list and export datasets."""

import argparse
import shlex
from pathlib import Path

import pandas as pd

import clipviz
from clipviz.cli.app import serve
from clipviz.cli.output import Commands, add_command, add_json_option, print_json, print_table, progress_bars, remark
from clipviz.data.prompts import DEFAULT_TEMPLATE
from clipviz.encode.importing import import_embeddings
from clipviz.encode.outcome import Outcome
from clipviz.encode.precompute import precompute
from clipviz.encode.weights import PAPER_BACKBONES
from clipviz.errors import ClipvizError
from clipviz.share.embeddings import export_embeddings

_SKIPPED_SHOWN = 10


def add_commands(commands: Commands) -> None:
    parser = add_command(commands, "precompute", _precompute)
    parser.add_argument("source", help="a folder of class folders, with or without train/val/test above them")
    parser.add_argument(
        "--backbone",
        action="append",
        default=[],
        help=f"a backbone to add; repeatable. One of {', '.join(PAPER_BACKBONES)} (a new dataset's default is all "
        "five), MODEL:TAG, MODEL:FILE, hf-hub:REPO or local-dir:FOLDER",
    )
    parser.add_argument(
        "--template",
        action="append",
        default=[],
        help=f"a prompt with {{}} for the class name; repeatable (default: {DEFAULT_TEMPLATE!r})",
    )
    parser.add_argument("--precision", choices=["auto", "fp32"], help="auto uses 16-bit products where they are faster")
    parser.add_argument("--test-fraction", type=float, metavar="F", help="for a source with no split (default: 0.5)")
    parser.add_argument("--seed", type=int, help="of that split (default: 0)")
    _add_target_options(parser)

    parser = add_command(commands, "import", _import)
    parser.add_argument("folder", help="holds samples.csv, classes.txt, templates.txt, backbones.json and .npy files")
    parser.add_argument("--images", metavar="DIR", help="the folder that the paths start from, for thumbnails")
    parser.add_argument("--split-column", default="split", metavar="C", help="the column that says train, val or test")
    _add_target_options(parser)

    parser = add_command(commands, "export", _export)
    parser.add_argument("names", nargs="+", metavar="NAME")
    parser.add_argument(
        "--embeddings",
        type=Path,
        required=True,
        metavar="DIR",
        help="a new folder; several datasets get one each in it",
    )

    add_json_option(add_command(commands, "list", _list))


def _add_target_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--name", help="of the dataset in the cache (default: the folder's name)")
    parser.add_argument("--replace", action="store_true", help="start afresh if the name is taken")
    parser.add_argument("--open", action="store_true", help="then open the dashboard")


def _precompute(options: argparse.Namespace) -> None:
    """Embed labelled images. Run it again to resume, or to add images, backbones or prompts."""
    with progress_bars() as progress:
        outcome = precompute(
            options.source,
            name=options.name,
            backbones=options.backbone,
            templates=options.template,
            precision=options.precision,
            test_fraction=options.test_fraction,
            seed=options.seed,
            replace_existing=options.replace,
            progress=progress,
        )
    _conclude(outcome, options)


def _import(options: argparse.Namespace) -> None:
    """Bring in embeddings that were computed elsewhere."""
    with progress_bars() as progress:
        outcome = import_embeddings(
            options.folder,
            name=options.name,
            images=options.images,
            split_column=options.split_column,
            replace_existing=options.replace,
            progress=progress,
        )
    _conclude(outcome, options)


def _conclude(outcome: Outcome, options: argparse.Namespace) -> None:
    for note in outcome.notes:
        remark(note)
    for entry in outcome.skipped[:_SKIPPED_SHOWN]:
        remark(f"Skipped {entry['path']}: {entry['reason']}")
    if len(outcome.skipped) > _SKIPPED_SHOWN:
        remark(f"Skipped {len(outcome.skipped):,} files in all. The Overview page lists them.")
    if outcome.images:
        added = ", ".join(f"{name} ({count:,} new)" for name, count in outcome.encoded.items())
        print(f"{outcome.name}: {outcome.images:,} images. {added}")
        remark(f"Next: clipviz app, or clipviz report {shlex.quote(outcome.name)}")
    failures = "\n".join(f"{name} failed. {cause}" for name, cause in outcome.failed.items())
    if options.open and outcome.images:
        remark(failures)
        serve()
    elif failures:
        raise ClipvizError(failures)


def _export(options: argparse.Namespace) -> None:
    """Write datasets as plain files."""
    for study in [clipviz.open(name) for name in options.names]:
        folder = options.embeddings / study.name if len(options.names) > 1 else options.embeddings
        export_embeddings(study, folder)
        print(f"{study.name}: written to {folder}")


def _list(options: argparse.Namespace) -> None:
    """List the cached datasets."""
    rows = []
    for name in clipviz.datasets():
        try:
            study = clipviz.open(name)
        except ClipvizError as error:
            remark(str(error))
            continue
        backbones = study.backbones if options.json else ", ".join(study.backbones)
        rows.append({"name": name, "images": len(study.labels), "classes": len(study.classes), "backbones": backbones})
    (print_json if options.json else print_table)(pd.DataFrame(rows))
