"""Writes that a reader sees whole or not at all."""

import json
import os
import threading
from pathlib import Path
from typing import Any

from clipviz.data.images import content_key

PARTIAL_SUFFIX = ".partial"


def write_atomically(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.{os.getpid()}.{threading.get_ident()}{PARTIAL_SUFFIX}")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    write_atomically(path, (json.dumps(value, indent=1, ensure_ascii=False) + "\n").encode())


def write_immutable(folder: Path, content: bytes, suffix: str) -> Path:
    """Name a file after its content, so that the name is also its checksum."""
    path = folder / (content_key(content) + suffix)
    write_atomically(path, content)
    return path


def is_intact(path: Path) -> bool:
    return content_key(path.read_bytes()) == path.stem
