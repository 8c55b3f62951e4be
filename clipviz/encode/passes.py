"""One backbone's pass over the images and prompts that it has not embedded yet."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Literal

import numpy as np

from clipviz.encode.pixels import Pixels
from clipviz.encode.weights import Weights, parse_weights
from clipviz.errors import ClipvizError
from clipviz.progress import Progress, no_progress
from clipviz.store.dataset import StoredBackbone
from clipviz.store.records import BackboneRecord

if TYPE_CHECKING:
    from clipviz.encode.backbone import Backbone

Precision = Literal["auto", "fp32"]
_SAVE_EVERY_SECONDS = 10


class BackboneFailed(ClipvizError):
    """The cause lies in one backbone, so the others can go on."""


def load(weights: Weights, precision: Precision) -> "Backbone":
    from clipviz.encode.backbone import Backbone  # torch takes seconds to import, and a rerun may not need it

    try:
        return Backbone(weights, precision)
    except ClipvizError as error:
        raise BackboneFailed(str(error)) from error


def load_recorded(record: BackboneRecord) -> "Backbone":
    """The backbone that made a record's embeddings."""
    if not record.weights:
        raise ClipvizError(f"{record.name} was imported without its weights being named, so it cannot be run.")
    backbone = load(parse_weights(record.weights), "fp32" if record.dtype == "float32" else "auto")
    if record.checksum not in ("", backbone.checksum):
        raise ClipvizError(f"The weights of {record.name} ({record.weights}) have changed since they were used.")
    return backbone


def describe_device(backbone: "Backbone") -> str:
    import torch

    return f"cpu x{torch.get_num_threads()}" if backbone.device == "cpu" else backbone.device


def batch_size(backbone: "Backbone") -> int:
    return 16 if backbone.device == "cpu" else 256


def attach(backbone: "Backbone", weights: Weights, precision: Precision, stored: StoredBackbone) -> None:
    """Record the loaded backbone. Embeddings that other weights made under the same name are dropped."""
    record = BackboneRecord(
        name=weights.name,
        weights=weights.spec,
        logit_scale=backbone.logit_scale,
        family=backbone.family,
        precision=backbone.precision,
        dtype="float32" if precision == "fp32" else "float16",
        checksum=backbone.checksum,
        device=describe_device(backbone),
        preprocessing={**asdict(backbone.preprocess), "mean": backbone.pixel_mean, "std": backbone.pixel_std},
    )
    earlier = stored.record() if stored.has_record() else record
    if earlier.checksum != record.checksum:
        stored.images.clear()
        stored.texts.clear()
    elif (earlier.device, earlier.precision) == (record.device, record.precision):
        record.images_per_second = earlier.images_per_second
    stored.save(record)


def embed_prompts(
    backbone: "Backbone", stored: StoredBackbone, prompts: Mapping[str, str], progress: Progress = no_progress
) -> None:
    # Sorted, so that a part holds prompts that share their opening words.
    keys = sorted(stored.texts.missing(prompts), key=prompts.__getitem__)
    record = stored.record()
    for start in range(0, len(keys), stored.texts.capacity):
        progress(f"{record.name} prompts", start, len(keys))
        part = keys[start : start + stored.texts.capacity]
        texts = list(dict.fromkeys(prompts[key] for key in part))
        try:
            embedded = dict(zip(texts, _storable(backbone.encode_texts(texts), record), strict=True))
        except ClipvizError as error:
            raise BackboneFailed(str(error)) from error
        stored.texts.add({key: embedded[prompts[key]] for key in part})
        progress(f"{record.name} prompts", start + len(part), len(keys))
    stored.texts.merge_small()


def embed_images(
    backbone: "Backbone", stored: StoredBackbone, pixels: Pixels, keys: Sequence[str], *, keep: bool, progress: Progress
) -> None:
    record = stored.record()
    unsaved: dict[str, np.ndarray] = {}

    def save() -> float:
        pixels.save_thumbnails()
        stored.images.add(unsaved)
        stored.save(record)
        unsaved.clear()
        return time.monotonic()

    on_cpu = backbone.device == "cpu"
    size = batch_size(backbone)
    saved_at = time.monotonic()
    progress(record.name, 0, len(keys))
    try:
        for number, batch in enumerate(
            pixels.batches(keys, backbone.preprocess, size=size, keep=keep, ahead=not on_cpu)
        ):
            if batch:
                started = time.perf_counter()
                vectors = backbone.encode_images(np.stack(list(batch.values())))
                rate = len(batch) / (time.perf_counter() - started)
                record.images_per_second = max(rate, record.images_per_second or 0)
                unsaved.update(zip(batch, _storable(vectors, record), strict=True))
            if time.monotonic() - saved_at > _SAVE_EVERY_SECONDS:
                saved_at = save()
            progress(record.name, min((number + 1) * size, len(keys)), len(keys))
    finally:
        save()
    stored.images.merge_small()


def _storable(vectors: np.ndarray, record: BackboneRecord) -> np.ndarray:
    stored = vectors.astype(record.dtype)
    if not np.isfinite(stored).all():
        raise BackboneFailed(f"{record.name} gave embeddings that are not finite. Try --precision fp32.")
    return stored
