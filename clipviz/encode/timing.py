"""Measure a dataset's backbones on this machine, for datasets that were imported or made on several."""

import time

import numpy as np

from clipviz.encode import passes
from clipviz.progress import Progress, no_progress
from clipviz.store import catalog

_BATCHES = 3


def time_backbones(name: str, progress: Progress = no_progress) -> dict[str, float]:
    """Records and returns images a second. The pixels are noise: a tower's speed does not depend on them."""
    catalog.find(name)
    dataset, speeds = catalog.writable(name), {}
    with dataset.writing():
        manifest, samples = dataset.read()
        for stored in map(dataset.backbone, manifest.backbones):
            record = stored.record()
            backbone = passes.load_recorded(record)
            shape = passes.batch_size(backbone), backbone.preprocess.height, backbone.preprocess.width, 3
            pixels, seconds = np.random.default_rng(0).integers(0, 256, shape, np.uint8), []
            for done in range(_BATCHES):
                progress(record.name, done, _BATCHES)
                started = time.perf_counter()
                backbone.encode_images(pixels)
                seconds.append(time.perf_counter() - started)
            progress(record.name, _BATCHES, _BATCHES)
            speeds[record.name] = record.images_per_second = len(pixels) / min(seconds)
            record.device = passes.describe_device(backbone)
            stored.save(record)
        dataset.publish(manifest, samples)  # so that an open dashboard reloads it
    return speeds
