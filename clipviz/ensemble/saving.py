"""A model as one safetensors file: arrays as tensors, and the rest as JSON in its header."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError, safe_open

from clipviz.analysis.normalization import Head
from clipviz.ensemble.methods import find_method
from clipviz.ensemble.model import Cascade, Combination, Member, Model
from clipviz.ensemble.training import Fit
from clipviz.errors import ClipvizError
from clipviz.store.files import write_atomically
from clipviz.store.records import BackboneRecord

MODEL_FORMAT = 1
_HEADER_KEY = "clipviz"


def to_bytes(model: Model) -> bytes:
    stages = [model.first, model.second] if isinstance(model, Cascade) else [model]
    tensors: dict[str, np.ndarray] = {}
    header = {
        "format": MODEL_FORMAT,
        "classes": list(model.classes),
        "stages": [_describe(stage, f"{number}/", tensors) for number, stage in enumerate(stages)],
        "threshold": model.threshold if isinstance(model, Cascade) else None,
    }
    # safetensors writes an array's memory as it lies, whatever its strides.
    contiguous = {name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}
    return safetensors.numpy.save(contiguous, {_HEADER_KEY: json.dumps(header)})


def save(model: Model, file: str | Path) -> None:
    """Replaces an earlier model, and no other kind of file."""
    path = Path(file).expanduser()
    if path.is_dir() or (path.exists() and path.stat().st_size):
        try:
            load(path)
        except ClipvizError:
            raise ClipvizError(f"{path} exists and is not a clipviz model, so it was left alone.") from None
    write_atomically(path, to_bytes(model))


def load(file: str | Path) -> Model:
    path = Path(file).expanduser()
    if not path.is_file():
        raise ClipvizError(f"There is no model file at {path}.")
    try:
        with safe_open(path, "np") as opened:
            header, names = json.loads(opened.metadata()[_HEADER_KEY]), opened.keys()
            if header["format"] > MODEL_FORMAT:
                raise ClipvizError(f"{path} was saved by a newer clipviz. Upgrade to use it.")
            tensors = {name: opened.get_tensor(name) for name in names}
        stages = [_rebuild(stage, f"{n}/", tensors, header["classes"]) for n, stage in enumerate(header["stages"])]
        return stages[0] if header["threshold"] is None else Cascade(stages[0], stages[1], header["threshold"])
    except (SafetensorError, LookupError, TypeError, ValueError):
        raise ClipvizError(f"{path} is not a whole clipviz model. Make one with: clipviz ensemble --save") from None


def _describe(stage: Combination, prefix: str, tensors: dict[str, np.ndarray]) -> dict[str, Any]:
    tensors.update({f"{prefix}fit/{name}": value for name, value in stage.fit.parameters.items()})
    members = []
    for number, member in enumerate(stage.members):
        head = member.head
        tensors.update({f"{prefix}{number}/weights": head.weights, f"{prefix}{number}/bias": head.bias})
        members.append(
            {"name": member.name, "record": asdict(member.record), "scale": head.scale, "unit_length": head.unit_length}
        )
    fit = {"parameters": list(stage.fit.parameters), "curve": list(stage.fit.curve), "chosen": dict(stage.fit.chosen)}
    return {"method": stage.method, "members": members, "fit": fit, "details": stage.details}


def _rebuild(
    stage: Mapping[str, Any], prefix: str, tensors: Mapping[str, np.ndarray], classes: list[str]
) -> Combination:
    find_method(stage["method"])
    members = []
    for number, member in enumerate(stage["members"]):
        weights, bias = tensors[f"{prefix}{number}/weights"], tensors[f"{prefix}{number}/bias"]
        head = Head(weights, bias, member["scale"], member["unit_length"])
        members.append(Member(member["name"], BackboneRecord(**member["record"]), head))
    parameters = {name: tensors[f"{prefix}fit/{name}"] for name in stage["fit"]["parameters"]}
    fit = Fit(parameters, stage["fit"]["curve"], stage["fit"]["chosen"])
    return Combination(stage["method"], members, classes, fit, stage["details"])
