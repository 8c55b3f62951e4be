"""What a test needs from the machine. A missing need skips the test, or fails it under CI=true."""

import os
from pathlib import Path

import pytest

DATA = Path(os.environ.get("CLIPVIZ_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))


def missing(reason):
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


def real_data(name):
    if not (DATA / name).exists():
        missing(f"needs the reference data set {name}: set CLIPVIZ_TEST_DATA to the folder that holds it")
    return DATA / name
