"""A study's original images as the image tower takes them: plain, or augmented as the tuners' recipes say."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms import InterpolationMode, v2

from clipviz.analysis.study import Study
from clipviz.data.images import decode
from clipviz.encode.backbone import Backbone
from clipviz.encode.pixels import THREADS
from clipviz.tuning.recipe import originals_gone


def plain_views(study: Study, backbone: Backbone, rows: Sequence[int] | np.ndarray) -> Tensor:
    """1 x N x 3 x H x W."""
    with ThreadPoolExecutor(THREADS) as pool:
        crops = list(pool.map(lambda row: backbone.preprocess(_original(study, row)), rows))
    return backbone.normalized(np.stack(crops))[None]


def augmented_views(study: Study, backbone: Backbone, rows: np.ndarray, views: int, seed: int) -> Tensor:
    """V x N x 3 x H x W, by random resized crop and flip. Two views also get a RandAugment draw each."""
    size = backbone.preprocess.height, backbone.preprocess.width
    crop = [v2.RandomResizedCrop(size, interpolation=InterpolationMode.BICUBIC), v2.RandomHorizontalFlip()]
    augment = v2.Compose([*crop, v2.RandAugment()] if views > 1 else crop)
    with ThreadPoolExecutor(THREADS) as pool, torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        crops = [
            [np.asarray(augment(image)) for _ in range(views)]
            for image in pool.map(lambda row: _original(study, row), rows)
        ]
    return torch.stack([backbone.normalized(view) for view in np.swapaxes(crops, 0, 1)])


def _original(study: Study, row: int) -> Image.Image:
    if (content := study.original(row)) is None:
        raise originals_gone(study, row)
    return decode(content)
