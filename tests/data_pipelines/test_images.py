import struct
import zlib
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from data_pipelines.errors import UserError
from data_pipelines.modalities.images import ImageRule, decode
from tests.data_pipelines.samples import encoded, noise, write

VILT = ImageRule("vilt", 384, 32)
sides = st.integers(1, 20_000)


@pytest.mark.parametrize(
    ("size", "expected"),
    [
        ((384, 640), (352, 608)),
        ((480, 640), (384, 512)),
        ((1, 1), (384, 384)),
        ((20, 900), (32, 608)),
    ],
)
def test_vilt_sizes(size, expected):
    assert VILT.output_size(*size) == expected


@given(sides, sides)
def test_vilt_rule_matches_exact_arithmetic(height, width):
    scale = min(Fraction(384, min(height, width)), Fraction(639, max(height, width)))
    size = VILT.output_size(height, width)
    for side, actual in zip((height, width), size, strict=True):
        # An exact half may round either way in floating point, as in the authors' code.
        nearest = {int(side * scale + Fraction(1, 2) + nudge) for nudge in (0, -Fraction(1, 10**9))}
        assert actual in {max(32, pixels // 32 * 32) for pixels in nearest}
    assert size[0] * size[1] // 32**2 <= VILT.max_patches == 228
    assert VILT.output_size(width, height) == size[::-1]


@given(st.sampled_from(["vilt", "square", "crop"]), st.integers(1, 90), st.integers(1, 90))
def test_every_rule_gives_the_size_it_announces(kind, height, width):
    rule = ImageRule(kind, 28, 14)
    pixels = rule.resize(Image.new("RGB", (width, height), (9, 99, 199)))
    assert pixels.shape == (*rule.output_size(height, width), 3)
    assert (pixels == (9, 99, 199)).all()


def test_crop_scales_the_shorter_side_and_keeps_the_centre():
    image = Image.fromarray(noise(0, 30, 50))
    expected = np.asarray(image.resize((20, 12), Image.Resampling.BICUBIC))[:, 4:16]
    np.testing.assert_array_equal(ImageRule("crop", 12, 4).resize(image), expected)


def test_crop_of_a_very_thin_image_is_its_centre():
    strip = np.zeros((1, 200_000, 3), np.uint8)
    strip[:, 99_990:100_010] = 200
    assert (ImageRule("crop", 224, 16).resize(Image.fromarray(strip)) == 200).all()


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF"])
def test_formats_are_read_whatever_the_extension(tmp_path, kind):
    path = write(tmp_path / "photo.jpg", encoded(Image.new("RGB", (8, 6), (200, 100, 50)), kind))
    np.testing.assert_allclose(np.asarray(decode(path)), np.full((6, 8, 3), (200, 100, 50)), atol=3)


@pytest.mark.parametrize(
    ("mode", "value", "kind", "options", "expected"),
    [
        ("1", 1, "PNG", {}, 255),
        ("L", 77, "PNG", {}, 77),
        ("I;16", 77 * 257, "PNG", {}, 77),
        ("I;16B", 77 * 257, "TIFF", {}, 77),
        ("I;16", 500, "PNG", {"transparency": 500}, 255),
        ("F", 0.2, "TIFF", {}, 51),
        ("CMYK", (0, 255, 255, 0), "JPEG", {}, (255, 0, 0)),
        ("P", (10, 20, 30), "PNG", {}, (10, 20, 30)),
        ("P", (10, 20, 30), "GIF", {"transparency": 0}, 255),
        ("RGBA", (0, 0, 0, 0), "PNG", {}, 255),
        ("RGBA", (0, 0, 255, 51), "PNG", {}, (204, 204, 255)),
        ("LA", (0, 51), "PNG", {}, 204),
    ],
)
def test_colour_modes(mode, value, kind, options, expected):
    pixels = np.asarray(decode(encoded(Image.new(mode, (4, 4), value), kind, **options)))
    np.testing.assert_array_equal(pixels, np.full((4, 4, 3), expected))


@pytest.mark.parametrize("kind", ["PNG", "TIFF"])
def test_exif_rotation_is_applied_once_to_files_and_to_opened_images(tmp_path, kind):
    pixels, exif = noise(1, 4, 6), Image.Exif()
    exif[0x0112] = 6
    path = write(tmp_path / "turned", encoded(pixels, kind, exif=exif))
    with Image.open(path) as opened:
        for source in (path, path.read_bytes(), opened):
            np.testing.assert_array_equal(decode(source), np.rot90(pixels, -1))


def test_a_hundred_megapixels_are_read_without_a_warning(recwarn):
    image = decode(encoded(Image.new("1", (10_000, 10_000), 1), compress_level=1))
    assert (image.size, image.getpixel((9_999, 9_999))) == ((10_000, 10_000), (255, 255, 255))
    assert not recwarn


def claiming(side):
    png = encoded(noise(0))
    header = b"IHDR" + struct.pack(">II", side, side) + png[24:29]
    return png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is not a JPEG"),
        (b"<html>404</html>", "is not a JPEG"),
        (encoded(noise(0), "EPS"), "is not a JPEG"),
        (encoded(noise(0, 64, 64), "JPEG")[:-500], "truncated"),
        (claiming(16_000), "limit of 250 megapixels"),
        (claiming(100_000), "limit of 250 megapixels"),
    ],
    ids=range(6),
)
def test_bad_files_are_named_with_the_cause(tmp_path, content, cause):
    with pytest.raises(UserError, match=rf"bad\.jpg .*{cause}"):
        decode(write(tmp_path / "bad.jpg", content))


def test_arrays_must_be_bytes():
    np.testing.assert_array_equal(decode(noise(2)), noise(2))
    with pytest.raises(UserError, match="uint8"):
        decode(noise(2) / 255)
