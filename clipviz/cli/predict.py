"""`clipviz predict`."""

import argparse
from pathlib import Path

from clipviz.cli.output import Commands, add_command, add_json_option, print_json, print_table, progress_bars
from clipviz.ensemble import load
from clipviz.ensemble.predict import predict
from clipviz.errors import ClipvizError
from clipviz.store.bundles import bundle_kind
from clipviz.tuning import runs
from clipviz.tuning.recipe import GROUPS


def add_commands(commands: Commands) -> None:
    parser = add_command(commands, "predict", _predict)
    parser.add_argument("file", type=Path, help="a model or a tuning run, from --save")
    parser.add_argument("images", nargs="+", metavar="IMAGE_OR_DIR")
    parser.add_argument("--classes", choices=[*GROUPS, "all"], default="all", help="a tuning run's candidates")
    add_json_option(parser)


def _predict(options: argparse.Namespace) -> None:
    """Classify images with a saved model or tuning run."""
    with progress_bars() as progress:
        if bundle_kind(options.file) == runs.KIND:
            from clipviz.tuning.predict import predict as predict_with_run  # torch takes seconds to import

            table = predict_with_run(
                runs.load_run(options.file), options.images, group=options.classes, progress=progress
            )
        elif options.classes != "all":
            raise ClipvizError(f"{options.file} is not a tuning run, so it has no {options.classes} classes.")
        else:
            table = predict(load(options.file), options.images, progress=progress)
    answered, unread = table[table["error"].isna()].drop(columns="error"), table.dropna(subset="error")
    if options.json:
        print_json(answered)
    elif len(answered):
        print_table(answered[["path", "label", "confidence"]])
    if len(unread):
        raise ClipvizError("\n".join(f"{row.path} was not classified: {row.error}" for row in unread.itertuples()))
