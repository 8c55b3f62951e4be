"""Synthetic data for tests: coloured noise as images, and clustered vectors as embeddings."""

import numpy as np
import pandas as pd
from PIL import Image

from clipviz.data.embeddings_folder import BackboneEmbeddings, EmbeddingsFolder, write_embeddings_folder


def save_image(path, seed, size=(48, 40)):
    path.parent.mkdir(parents=True, exist_ok=True)
    coarse = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), np.uint8)
    Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC).save(path)
    return path


def save_class_folders(root, classes=("cat", "dog", "owl"), each=10, seed=0):
    for index, name in enumerate(classes):
        for number in range(each):
            save_image(root / name / f"{number}.png", [seed, index, number])
    return root


def embeddings(classes=("a", "b", "c", "d", "e", "f"), backbones=("one", "two", "three"), train=12, test=20, seed=0):
    """Classes are clusters around a shared offset, and each text feature is a poor estimate of its cluster."""
    rng = np.random.default_rng(seed)
    labels = np.repeat(np.arange(len(classes)), train + test)
    samples = pd.DataFrame(
        {
            "path": [f"image-{row}.png" for row in range(len(labels))],
            "class_id": labels,
            "split": (["train"] * train + ["test"] * test) * len(classes),
        }
    )
    made = []
    for number, name in enumerate(backbones):
        centres = rng.normal(size=(len(classes), 24))
        images = centres[labels] + (2.0 - 0.2 * number) * rng.normal(size=(len(labels), 24)) + 4 * rng.normal(size=24)
        texts = (centres + 0.6 * rng.normal(size=centres.shape) + 4 * rng.normal(size=24))[:, None]
        made.append(
            BackboneEmbeddings(name, "", 100.0, images.astype("f4"), texts.astype("f4"), 40 / (number + 1) ** 2)
        )
    return EmbeddingsFolder(samples, list(classes), ["a {}"], made)


def save_embeddings(folder, content=None, **options):
    write_embeddings_folder(folder, content or embeddings(**options))
    return folder
