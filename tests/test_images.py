import io

import numpy as np
import pytest
from PIL import Image

from clipviz.data import images
from clipviz.data.images import UnreadableImage, decode, thumbnail

PICTURE = Image.fromarray(np.uint8([[[200, 30, 30], [30, 30, 200]]])).resize((64, 32), Image.Resampling.NEAREST)


def saved(image, file_format, **options):
    output = io.BytesIO()
    image.save(output, file_format, **options)
    return output.getvalue()


def distance(first, second):
    return np.abs(np.asarray(first, float) - np.asarray(second, float)).mean()


@pytest.mark.parametrize(
    ("mode", "file_format"),
    [("CMYK", "JPEG"), ("RGB", "WEBP"), ("RGB", "HEIF"), ("RGB", "TIFF"), ("RGB", "GIF"), ("RGBA", "PNG")],
)
def test_formats_give_the_same_picture(mode, file_format):
    assert distance(decode(saved(PICTURE.convert(mode), file_format)), PICTURE) < 6


def test_model_and_thumbnail_see_the_upright_picture_without_metadata():
    exif = Image.Exif()
    exif.update({274: 6, 315: "a photographer"})
    decoded = decode(saved(PICTURE.rotate(90, expand=True), "JPEG", exif=exif))
    assert distance(decoded, PICTURE) < 6
    assert distance(decode(thumbnail(decoded)), PICTURE) < 8
    assert b"photographer" not in thumbnail(decoded)


def test_a_16_bit_ramp_stays_a_ramp():
    ramp = Image.fromarray((257 * np.arange(256, dtype=np.uint16))[None])
    assert np.asarray(decode(saved(ramp, "PNG")))[0, :, 0].tolist() == list(range(256))


def test_colour_under_transparency_does_not_matter():
    assert np.asarray(decode(saved(Image.new("RGBA", (4, 4), (9, 200, 9, 0)), "PNG"))).min() == 255


@pytest.mark.parametrize(("size", "expected"), [((900, 600), (336, 224)), ((64, 64), (64, 64)), ((1, 9000), (1, 448))])
def test_thumbnail_sizes(size, expected):
    assert decode(thumbnail(Image.new("RGB", size))).size == expected


@pytest.mark.parametrize(
    ("content", "reason"), [(b"", "empty"), (b"<html>", "not a readable"), (saved(PICTURE, "JPEG")[:-30], "damaged")]
)
def test_unreadable_files_give_a_reason(content, reason):
    with pytest.raises(UnreadableImage, match=reason):
        decode(content)


def test_too_many_pixels_are_refused(monkeypatch):
    monkeypatch.setattr(images, "MAX_PIXELS", 100)
    with pytest.raises(UnreadableImage, match="megapixels"):
        decode(saved(PICTURE, "PNG"))
