"""Corruptions that make a shifted copy of a dataset."""

import io
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageFilter, ImageOps

from clipviz.errors import ClipvizError

SIDE = 224  # images are first brought to this short side, so that an amount means the same for every dataset


class Shift(NamedTuple):
    label: str
    amount: int  # the default
    most: int
    meaning: str  # of the amount
    apply: Callable[[Image.Image, int, np.random.Generator], Image.Image]


def _noise(image: Image.Image, amount: int, rng: np.random.Generator) -> Image.Image:
    pixels = np.asarray(image)
    return Image.fromarray((pixels + rng.normal(0, amount, pixels.shape)).round().clip(0, 255).astype(np.uint8))


def _jpeg(image: Image.Image, amount: int, rng: np.random.Generator) -> Image.Image:
    image.save(compressed := io.BytesIO(), "JPEG", quality=amount)
    return Image.open(compressed)


def _grey(image: Image.Image, amount: int, rng: np.random.Generator) -> Image.Image:
    return Image.blend(image, image.convert("L").convert("RGB"), amount / 100)


def _low_resolution(image: Image.Image, amount: int, rng: np.random.Generator) -> Image.Image:
    return ImageOps.cover(image, (amount, amount), Image.Resampling.BOX).resize(image.size, Image.Resampling.BICUBIC)


SHIFTS = {
    "blur": Shift(
        "Blur", 3, 50, "Gaussian, in pixels", lambda image, amount, _: image.filter(ImageFilter.GaussianBlur(amount))
    ),
    "noise": Shift("Noise", 25, 255, "Gaussian, in grey levels", _noise),
    "greyscale": Shift("Greyscale", 100, 100, "percent of the colour removed", _grey),
    "jpeg": Shift("JPEG", 10, 100, "quality", _jpeg),
    "low-resolution": Shift("Low resolution", 32, SIDE, "pixels on the short side", _low_resolution),
}


def parse_shift(text: str) -> tuple[str, int]:
    """KIND or KIND=AMOUNT."""
    kind, _, amount = text.lower().partition("=")
    if kind not in SHIFTS:
        raise ClipvizError(f"Unknown shift {kind!r}. Choose from {', '.join(SHIFTS)}.")
    shift = SHIFTS[kind]
    if amount and not (amount.isdecimal() and 1 <= int(amount) <= shift.most):
        raise ClipvizError(f"The amount of {kind} ({shift.meaning}) must be a whole number from 1 to {shift.most}.")
    return kind, int(amount or shift.amount)


def shifted(image: Image.Image, kind: str, amount: int, seed: int) -> bytes:
    """As PNG, which adds no loss of its own. The ends of a very long picture, which no model sees, are cut off."""
    size = np.minimum(np.array(image.size) * SIDE // min(image.size), 2 * SIDE).tolist()
    result = SHIFTS[kind].apply(ImageOps.fit(image, size), amount, np.random.default_rng(seed))
    result.save(output := io.BytesIO(), "PNG", compress_level=1, icc_profile=None)
    return output.getvalue()
