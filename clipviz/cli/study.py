"""The options that choose a study."""

import argparse

import clipviz
from clipviz.analysis.study import Study
from clipviz.store.records import DEFAULT_PROMPTS


def add_study_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", help="a cached dataset")
    add_variant_options(parser)


def add_variant_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--split-column", default="split", metavar="C", help="another split that the dataset holds")
    parser.add_argument(
        "--prompts", default=DEFAULT_PROMPTS, metavar="SET", help="a prompt set saved on the Prompts page"
    )


def open_study(options: argparse.Namespace) -> Study:
    return clipviz.open(options.name, split=options.split_column, prompts=options.prompts)
