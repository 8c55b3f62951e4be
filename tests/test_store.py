import json
import shutil

import numpy as np
import pytest

import clipviz
from clipviz import ClipvizError
from clipviz.data.images import content_key
from clipviz.store.shards import Thumbnails, Vectors

KEYS = [content_key(bytes([number])) for number in range(25)]


def test_shards_round_trip_and_merge_under_a_reader(tmp_path, monkeypatch):
    monkeypatch.setattr(Vectors, "capacity", 10)
    values, writer, reader = np.arange(75, dtype=np.float16).reshape(25, 3), Vectors(tmp_path), Vectors(tmp_path)
    for key, value in zip(KEYS, values, strict=True):
        writer.add({key: value})
    assert reader.missing([*KEYS, "absent"]) == ["absent"]
    writer.merge_small()
    assert len(list(tmp_path.iterdir())) == 3
    assert np.array_equal(reader.get([*KEYS[::-1], KEYS[0]]), values[[*range(24, -1, -1), 0]])


def test_thumbnails_are_packed(tmp_path):
    Thumbnails(tmp_path).add({key: key.encode() * (number + 1) for number, key in enumerate(KEYS)})
    assert len(list(tmp_path.iterdir())) == 1
    assert Thumbnails(tmp_path).get([KEYS[2], "absent", KEYS[0]]) == [KEYS[2].encode() * 3, None, KEYS[0].encode()]


def test_a_dataset_can_be_moved_and_renamed(make_study, cache, tmp_path, monkeypatch):
    accuracy = make_study().predictions("one").accuracy
    shutil.move(cache / "synthetic", tmp_path / "elsewhere" / "renamed")
    shutil.rmtree(tmp_path / "synthetic")
    monkeypatch.setenv("CLIPVIZ_CACHE", str(tmp_path / "elsewhere"))
    assert clipviz.open("renamed").predictions("one").accuracy == accuracy
    assert {file.suffix for file in (tmp_path / "elsewhere").rglob("*.*")} <= {".json", ".npy", ".parquet", ""}


def test_a_newer_format_is_refused(make_study, cache):
    make_study()
    manifest = cache / "synthetic/manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 99, "new_field": 1}))
    with pytest.raises(ClipvizError, match="Upgrade clipviz"):
        clipviz.open("synthetic")


@pytest.mark.parametrize("pattern", ["manifest.json", "samples/*", "backbones/*/backbone.json"])
def test_a_damaged_file_is_named(make_study, cache, pattern):
    make_study()
    file = next((cache / "synthetic").glob(pattern))
    file.write_bytes(file.read_bytes()[:20])
    with pytest.raises(ClipvizError, match=f"{file.name} is missing or damaged"):
        clipviz.open("synthetic")
