"""CoPrompt's class descriptions, from a file."""

from collections.abc import Sequence
from pathlib import Path

from clipviz.analysis.study import Study
from clipviz.data.prompts import as_read
from clipviz.data.tables import read_json
from clipviz.errors import ClipvizError


def read_descriptions(file: Path, study: Study, base: Sequence[int]) -> tuple[tuple[str, ...], ...]:
    """For each base class, from a JSON object that maps a class name to its sentences."""
    content = read_json(file)
    given = {as_read(name): texts for name, texts in content.items()} if isinstance(content, dict) else {}
    found = []
    for index in base:
        texts = given.get(as_read(study.classes[index])) or given.get(as_read(study.class_names[index]))
        texts = [texts] if isinstance(texts, str) else texts
        if not (isinstance(texts, list) and texts and all(isinstance(text, str) for text in texts)):
            raise ClipvizError(
                f'{file.name} has no description of {study.classes[index]!r}. Use {{"NAME": ["SENTENCE"]}}.'
            )
        found.append(tuple(texts))
    return tuple(found)
