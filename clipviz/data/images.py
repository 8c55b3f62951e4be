"""One decoder for models and thumbnails, so that both see the same picture."""

import hashlib
import io
import threading
import warnings
from collections.abc import Iterable
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pillow_heif
from PIL import Image, ImageOps, UnidentifiedImageError

from clipviz.data.limits import MAX_FILE_BYTES, MAX_PIXELS
from clipviz.errors import ClipvizError

pillow_heif.register_heif_opener()

# Raster formats only: Pillow would hand an EPS file to Ghostscript.
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "HEIF", "AVIF", "JPEG2000")
_SUFFIXES = tuple(suffix for suffix, name in Image.registered_extensions().items() if name in _FORMATS)
Image.MAX_IMAGE_PIXELS = MAX_PIXELS
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # `decode` refuses those images
_HUGE_PIXELS, _ONE_HUGE_AT_A_TIME = 50_000_000, threading.Lock()
THUMBNAIL_SIDE = 224
SKETCH_SIDE = 24
TOO_LARGE = f"over the limit of {MAX_FILE_BYTES >> 30} GiB"


class UnreadableImage(ClipvizError):
    pass


def content_key(content: bytes) -> str:
    """The 32 hex digits under which the cache knows an image or a prompt."""
    return hashlib.sha256(content).hexdigest()[:32]


def files_key(files: Iterable[Path]) -> str:
    """Of files too large to read at once."""
    digests = b""
    for file in files:
        with file.open("rb") as stream:
            digests += hashlib.file_digest(stream, "sha256").digest()
    return content_key(digests)


def is_image_name(path: str) -> bool:
    return path.lower().endswith(_SUFFIXES)


def read_image_file(file: Path) -> bytes:
    try:
        if file.stat().st_size > MAX_FILE_BYTES:
            raise UnreadableImage(TOO_LARGE)
        if not file.is_file():  # reading a pipe would never end
            raise UnreadableImage("not a file")
        return file.read_bytes()
    except (OSError, ValueError) as error:
        raise UnreadableImage(f"cannot be opened: {getattr(error, 'strerror', error)}") from None


def decode(content: bytes) -> Image.Image:
    """The first frame, upright, in 8-bit RGB, with transparency laid on white."""
    try:
        image = Image.open(io.BytesIO(content), formats=_FORMATS)
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        with _ONE_HUGE_AT_A_TIME if image.width * image.height > _HUGE_PIXELS else nullcontext():
            image.load()
            ImageOps.exif_transpose(image, in_place=True)
            return _to_rgb(image)
    except UnidentifiedImageError:
        raise UnreadableImage("not a readable image" if content else "empty file") from None
    except Image.DecompressionBombError:
        raise UnreadableImage(f"over the limit of {MAX_PIXELS // 10**6} megapixels") from None
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError) as error:
        raise UnreadableImage(f"damaged image: {error}") from None


def thumbnail(image: Image.Image, side: int = THUMBNAIL_SIDE) -> bytes:
    """WebP with no metadata. The short side is at most `side` and the long side at most twice that."""
    shrink = min(1, side / min(image.size), 2 * side / max(image.size))
    size = max(1, round(image.width * shrink)), max(1, round(image.height * shrink))
    output = io.BytesIO()
    small = image.resize(size, Image.Resampling.BICUBIC, reducing_gap=2)
    small.save(output, "WEBP", quality=80, method=2, exif=b"", icc_profile=b"", xmp=b"")
    return output.getvalue()


def sketch(picture: bytes) -> np.ndarray:
    """A few grey pixels, in which near-duplicates match."""
    return np.asarray(decode(picture).convert("L").resize((SKETCH_SIDE,) * 2, Image.Resampling.BOX)).ravel()


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        # Pillow's own conversion clips deep grey to white.
        values = np.nan_to_num(np.asarray(image, np.float32))
        white = 1 if image.mode == "F" else 65535
        if values.min() < 0 or values.max() > white:
            raise UnreadableImage(f"grey values lie outside 0 to {white}")
        image = Image.fromarray(np.round(values * (255 / white)).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
