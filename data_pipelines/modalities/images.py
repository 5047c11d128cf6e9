"""Decodes images as users have them, and resizes them to the pixels that a backbone sees."""

import contextlib
import dataclasses
import io
import os
import re
import zlib
from collections.abc import Iterator, Sequence
from typing import IO, Any, ClassVar, Literal

import numpy as np
from etils import epath
from jaxtyping import Bool, UInt8, UInt16
from PIL import Image, ImageFile, ImageOps, UnidentifiedImageError

from data_pipelines.dataset import FULL_WHITE, DataRules, Row, array_key
from data_pipelines.errors import UserError
from data_pipelines.formats import allowance
from data_pipelines.modalities.modality import Arrays, Media, StorageForm
from data_pipelines.modalities.pixel_limit import MAX_PIXELS, raised_pillow_limit

ImageSource = str | os.PathLike[str] | bytes | Image.Image | np.ndarray
Pixels = UInt8[np.ndarray, "height width 3"]
ImageShape = Literal["vilt", "square", "crop"]
Levels16 = UInt16[np.ndarray, "height width channels"]  # A 16-bit image's grey or colour values.

# Pillow knows more, but some of its other readers start outside programs.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
NO_PIXELS = np.zeros((0, 0, 3), np.uint8)  # An image whose patches reach the device another way.
_MAX_UNCROPPED_SIDE = 2**15
_HEIC_SIGNATURE = re.compile(rb"(?s).{4}ftyp(.{4})*he(ic|ix|im|is|vc|vx)")
_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
# Of 16-bit colour Pillow keeps the high bytes. Told the other byte order, it keeps the low ones.
# This maps each such raw mode to the one that gives its low bytes.
_LOW_BYTE_MODES = {
    f"{mode};16{order}": f"{mode};16{'B' if order != 'B' else 'L'}"
    for mode in ("RGB", "RGBA", "RGBX")
    for order in "BLN"
} | {"LA;16B": "ARGB"}
# The most memory that decoding, turning and resizing an image takes, in bytes for each pixel.
_PLAIN_BYTES = 8  # Two copies in Pillow, which has four bytes for a pixel.
_BUFFERED_BYTES = 16  # The decoder buffers the whole picture too, or it is converted again.
_DEEP_BYTES = 32  # Values of 16 or 32 bits, which pass through NumPy.
_BYTES_PER_LINE = 2048  # For each row and column, which is what counts in a very thin image.


@dataclasses.dataclass(frozen=True)
class ImageRule:
    """Says how a backbone wants its images sized. The kinds are:

    vilt: keeps the aspect ratio, with a shorter side of `size`, in whole patches.
    square: stretches to `size` by `size`.
    crop: scales the shorter side to `size` and keeps the centre, as CLIP does.
    """

    kind: ImageShape
    size: int
    patch: int  # The side of a patch, in pixels.
    resampling: str = "bicubic"  # The name of one of Pillow's filters, in lower case.

    def __post_init__(self) -> None:
        """Raises a `UserError` if the size is less than one patch."""
        if self.size < self.patch:
            raise UserError(
                f"data.image_size is {self.size}, less than one patch of {self.patch} pixels."
            )

    @property
    def name(self) -> str:
        """Returns the kind, followed by the filter unless that is bicubic: "square_bilinear"."""
        return self.kind if self.resampling == "bicubic" else f"{self.kind}_{self.resampling}"

    @property
    def fingerprint(self) -> str:
        """Returns the rule as the text that prepared data is found by, which must not change."""
        return f"ImageRule(kind={self.name!r}, size={self.size}, patch={self.patch})"

    @property
    def longest_side(self) -> int:
        """Returns the most pixels on a side. ViLT allows 1333 for every 800 of the shorter one."""
        return int(1333 / 800 * self.size) if self.kind == "vilt" else self.size

    @property
    def max_patches(self) -> int:
        """Returns the most patches that a resized image can have."""
        return (self.size // self.patch) * (self.longest_side // self.patch)

    def output_size(self, height: int, width: int) -> tuple[int, int]:
        """Returns the height and width that an image of this size is resized to."""
        if self.kind != "vilt":
            return self.size, self.size
        scale = self.size / min(height, width)
        sides = (self.size, scale * width) if height < width else (scale * height, self.size)
        shrink = min(1.0, self.longest_side / max(sides))
        rows, columns = (max(1, int(side * shrink + 0.5) // self.patch) for side in sides)
        return rows * self.patch, columns * self.patch

    def resize(self, image: Image.Image) -> Pixels:
        """Returns the pixels of an RGB image, resized by this rule."""
        resampling = Image.Resampling[self.resampling.upper()]
        if self.kind == "crop":
            return np.asarray(_resize_and_crop(image, self.size, resampling))
        height, width = self.output_size(image.height, image.width)
        return np.asarray(image.resize((width, height), resampling))


@dataclasses.dataclass(frozen=True)
class ImageModality(Media):
    """Reads the kind "image", whose array is uint8 [height, width, 3], resized by `rule`."""

    rule: ImageRule

    stored_as: ClassVar[StorageForm] = "pixels"

    def encode(self, row: Row, rules: DataRules) -> tuple[Pixels | None, bool]:
        """Returns the row's image, decoded and resized, and False since nothing is truncated."""
        value = self.value(row)
        if value is None:
            return None, False
        return self.rule.resize(decode(value, rules.white_level)), False

    @property
    def fingerprint(self) -> str:
        """Returns the resizing rule as text, since nothing else decides the pixels."""
        return self.rule.fingerprint

    def digest(self, value: Any) -> bytes:
        """Returns the hash of an image's file or, for an image in memory, of its pixels."""
        is_in_memory = isinstance(value, Image.Image | np.ndarray)
        return super().digest(inspect(value, keyed=True) if is_in_memory else value)

    def inspect(self, value: Any, keyed: bool) -> tuple[int | None, int]:
        """Returns the key of the pixels, or None without one, and a 16-bit image's peak level."""
        key, peak = inspect(value, keyed)
        return key or None, peak

    def inspect_and_encode(self, value: Any) -> tuple[int | None, int, Pixels | None]:
        """Returns what a keyed `inspect` does and what `encode` does, from decoding the image once.

        There are no pixels for a bad image, nor for one of 16 bits, whose white is not yet known.
        """
        key, peak, image = _inspect(value, keyed=True)
        return key or None, peak, None if image is None else self.rule.resize(image)

    def tokens(self, length: int) -> int:
        """Returns the tokens of the largest image: the class token and one for each patch.

        `length` is ignored, since every image is padded to the same number of patches.
        """
        return 1 + self.rule.max_patches

    def collate(self, arrays: Sequence[np.ndarray | None], length: int) -> Arrays:
        """Returns "patches", uint8 [B, max_patches, pixels]."""
        return {"patches": split_into_patches(arrays, self.rule.max_patches, self.rule.patch)}


def split_into_patches(
    images: Sequence[np.ndarray | None], count: int, side: int
) -> UInt8[np.ndarray, "B P pixels"]:
    """Splits each image into flattened square patches, row by row, padded with zeros to `count`."""
    patches = np.zeros((len(images), count, side * side * 3), np.uint8)
    for image_patches, image in zip(patches, images, strict=True):
        if image is not None and image.size:
            rows = image.shape[0] // side
            columns = image.shape[1] // side
            tiles = image.reshape(rows, side, columns, side * 3).swapaxes(1, 2)
            # Reshaping the target and not the tiles saves a copy.
            image_patches[: rows * columns].reshape(tiles.shape)[...] = tiles
    return patches


def _resize_and_crop(image: Image.Image, size: int, resampling: Image.Resampling) -> Image.Image:
    """Scales an image's shorter side to `size`, and returns the square at its centre."""
    width, height = (size * side // min(image.size) for side in image.size)
    left = (width - size) // 2
    top = (height - size) // 2
    if max(width, height) <= _MAX_UNCROPPED_SIDE:
        resized = image.resize((width, height), resampling)
        with raised_pillow_limit:
            return resized.crop((left, top, left + size, top + size))
    # A very thin image would be enlarged to gigabytes, so scale only the part that is kept.
    x_scale = image.width / width
    y_scale = image.height / height
    box = (
        left * x_scale,
        top * y_scale,
        min((left + size) * x_scale, image.width),
        min((top + size) * y_scale, image.height),
    )
    return image.resize((size, size), resampling, box)


def decode(source: ImageSource, white_level: int = FULL_WHITE) -> Image.Image:
    """Returns an upright RGB image, with anything transparent laid on white.

    Args:
        source: A file's path or content, a Pillow image, or a uint8 array.
        white_level: In a 16-bit image, this value and all above it are white.

    Raises:
        UserError: If the image cannot be read or is too large. The message names it and the cause.
    """
    is_path = isinstance(source, str | os.PathLike)
    name = f"the image {source!s}" if is_path else "the image"
    try:
        image, levels = _load(source)
        return _to_rgb(image, levels, white_level)
    except allowance.Stopped:
        raise
    except FileNotFoundError:
        cause = "does not exist"
    except UnidentifiedImageError:
        cause = "is not a JPEG, PNG, WebP, AVIF, HEIC, GIF, BMP or TIFF file"
    except ImportError:
        cause = "is a HEIC file, which needs: pip install 'mmprompt-jax[heic]'"
    except Image.DecompressionBombError:
        cause = f"has more than the limit of {MAX_PIXELS // 10**6} megapixels"
    except Exception as error:  # Pillow's readers raise many types on damaged files.
        cause = f"cannot be read ({getattr(error, 'strerror', None) or error})"
    raise UserError(f"{name} {cause}")


def check_header(content: bytes) -> None:
    """Raises `allowance.Stopped` if an image is larger than is allowed, without decoding it."""
    try:
        _open_header(io.BytesIO(content))
    except allowance.Stopped:
        raise
    except Exception:  # `decode` reports a bad file, and can read some despite their headers.
        return


def inspect(source: Any, keyed: bool) -> tuple[int, int]:
    """Returns a hash of an image's pixels, and the brightest level of a 16-bit image.

    Unless `keyed`, an 8-bit file is not decoded, and its hash is 0. The level is 0 for any 8-bit
    image. It leaves out the brightest thousandth of the pixels, so that a stuck pixel does not
    darken a dataset.
    """
    key, peak, _ = _inspect(source, keyed)
    return key, peak


def _inspect(source: Any, keyed: bool) -> tuple[int, int, Image.Image | None]:
    """Returns what `inspect` does, and an 8-bit image in RGB if it has been decoded for that."""
    with contextlib.suppress(Exception):  # `decode` reports a bad file, with its row.
        if not keyed and isinstance(source, str | bytes) and not _has_16_bits(source):
            return 0, 0, None
        image, levels = _load(source)
        if levels is None:
            image = on_white(image)
            return array_key(np.asarray(image)), 0, image
        visible_levels = levels[_is_visible(image, levels)]
        return array_key(levels), int(np.quantile(visible_levels, 0.999, method="higher")), None
    return 0, 0, None


def white_level(peak: int) -> int:
    """Returns the value that stands for white in 16-bit images whose brightest level is `peak`.

    That is the largest value of the fewest bits, from 8 to 16, that can store `peak`: 4095 for a
    12-bit sensor.
    """
    return 2 ** max(peak.bit_length(), 8) - 1 if peak else FULL_WHITE


def _has_16_bits(source: str | bytes) -> bool:
    """Returns whether an image file has 16-bit values, reading only its header."""
    with _open_file(source) as file:
        header = _open_header(file)
        return header.mode.startswith("I") or _raw_mode(header) in _LOW_BYTE_MODES


def _memory_to_decode(header: ImageFile.ImageFile) -> int:
    """Returns the most bytes that it takes to decode and resize the image with this header."""
    is_streamed = (
        header.format in ("PNG", "JPEG", "MPO", "BMP") and "progressive" not in header.info
    )
    is_converted_twice = header.mode != "RGBA" and header.has_transparency_data
    if header.mode.startswith(("I", "F")) or _raw_mode(header) in _LOW_BYTE_MODES:
        bytes_per_pixel = _DEEP_BYTES
    elif is_streamed and not is_converted_twice:
        bytes_per_pixel = _PLAIN_BYTES
    else:
        bytes_per_pixel = _BUFFERED_BYTES
    return header.width * header.height * bytes_per_pixel + sum(header.size) * _BYTES_PER_LINE


def _load(source: ImageSource) -> tuple[Image.Image, Levels16 | None]:
    """Returns the upright image and, if it has 16 bits, its grey or colour values in full."""
    if isinstance(source, np.ndarray):
        if source.dtype != np.uint8 or source.shape[2:] not in [(), (3,), (4,)] or source.ndim < 2:
            raise ValueError(f"give uint8 [height, width, 3], not {source.dtype} {source.shape}")
        source = Image.fromarray(source)
    if isinstance(source, Image.Image):
        _check_size(source)
        _load_pixels(source)
        return _with_grey_levels(_upright(source.copy()))
    with _open_file(source) as file:
        try:
            return _read(file)
        except Exception:
            # Pillow refuses a PNG whose metadata is large or damaged, though its pixels are sound.
            file.seek(0)
            if file.read(len(_PNG_SIGNATURE)) != _PNG_SIGNATURE:
                raise
            without_metadata = b"".join([_PNG_SIGNATURE, *_png_chunks_for_pixels(file)])
            return _read(io.BytesIO(without_metadata))


def _open_file(source: str | os.PathLike[str] | bytes) -> IO[bytes]:
    return io.BytesIO(source) if isinstance(source, bytes) else epath.Path(source).open("rb")


def _open_header(file: IO[bytes]) -> ImageFile.ImageFile:
    """Returns the image in a file with its pixels not yet decoded, unless it is too large."""
    file.seek(0)
    if _HEIC_SIGNATURE.match(file.read(40)):
        import pillow_heif

        file.seek(0)
        image: ImageFile.ImageFile = pillow_heif.HeifImageFile(file)
    else:
        try:
            with raised_pillow_limit:
                image = Image.open(file, formats=FORMATS)
        except Image.DecompressionBombError:
            allowance.current().check_image(MAX_PIXELS)  # A lower limit is the one to name.
            raise
    allowance.current().check_image(image.width * image.height)
    _check_size(image)
    return image


def _read(file: IO[bytes]) -> tuple[Image.Image, Levels16 | None]:
    """Decodes a file, and returns the upright image and, if it has them, its 16-bit values."""
    header = _open_header(file)
    allowance.current().reserve(_memory_to_decode(header))
    low_byte_mode = _LOW_BYTE_MODES.get(_raw_mode(header))
    image = _upright(header)
    if not low_byte_mode:
        return _with_grey_levels(image)
    high_bytes = np.asarray(image)[..., :3]
    return image, high_bytes.astype(np.uint16) << 8 | _low_bytes(file, low_byte_mode)


def _low_bytes(file: IO[bytes], raw_mode: str) -> UInt8[np.ndarray, "height width channels"]:
    """Decodes a 16-bit file again, in a raw mode that makes Pillow keep each value's low byte."""
    image = _open_header(file)
    image.tile = [
        tile._replace(args=(raw_mode, *tile.args[1:]) if isinstance(tile.args, tuple) else raw_mode)
        for tile in image.tile
    ]
    channels = 1 if raw_mode == "ARGB" else 3  # That mode reads grey with alpha.
    return np.asarray(_upright(image))[..., :channels]


def _raw_mode(image: ImageFile.ImageFile) -> str:
    """Returns Pillow's name for how the file stores a pixel, such as "RGB;16B"."""
    decoder_args = image.tile[0].args if image.tile else ""
    return str(decoder_args[0] if isinstance(decoder_args, tuple) else decoder_args)


def _png_chunks_for_pixels(file: IO[bytes]) -> Iterator[bytes]:
    """Yields a PNG's chunks that affect its pixels: critical ones, transparency and sound EXIF."""
    while header := file.read(8):
        length = int.from_bytes(header[:4], "big")
        chunk_type = header[4:]
        chunk = header + file.read(length + 4)  # A checksum of four bytes follows the content.
        is_intact = zlib.crc32(chunk[4:-4]) == int.from_bytes(chunk[-4:], "big")
        is_critical = chunk_type[:1].isupper()
        if is_critical or chunk_type == b"tRNS" or (chunk_type == b"eXIf" and is_intact):
            yield chunk


def _check_size(image: Image.Image) -> None:
    """Raises if an image has more pixels than our limit, or none."""
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    if 0 in image.size:
        raise ValueError("it has no pixels")


def _load_pixels(image: Image.Image) -> None:
    """Decodes an image's pixels, unless that has been done."""
    # Pillow checks the size of a TIFF a second time when it decodes it.
    with raised_pillow_limit if image.format == "TIFF" else contextlib.nullcontext():
        image.load()


def _upright(image: Image.Image) -> Image.Image:
    """Decodes an image, turns it in place as its EXIF orientation says, and returns it."""
    _load_pixels(image)
    with contextlib.suppress(Exception):  # Damaged EXIF says nothing about the pixels.
        ImageOps.exif_transpose(image, in_place=True)
    return image


def _with_grey_levels(image: Image.Image) -> tuple[Image.Image, Levels16 | None]:
    """Returns an image with its 16-bit grey values, if it has any. A float image becomes 8-bit.

    Pillow's own conversion would clip nearly all such values to white.
    """
    if not image.mode.startswith(("I", "F")):
        return image, None
    values = np.asarray(image)
    white = 1 if image.mode == "F" else FULL_WHITE
    if not (values.min() >= 0 and values.max() <= white):
        raise ValueError(f"its 32-bit values are outside 0 to {white}; save it with 8 or 16 bits")
    if image.mode == "F":
        return Image.fromarray(np.rint(values * 255).astype(np.uint8)), None
    return image, values.astype(np.uint16)[..., None]


def _is_visible(image: Image.Image, levels: Levels16) -> Bool[np.ndarray, "height width"]:
    """Returns which pixels of a 16-bit image are not wholly transparent."""
    if image.mode == "RGBA":
        return np.asarray(image.getchannel("A")) > 0
    transparent_colour = np.array(image.info.get("transparency", -1))
    return (levels != transparent_colour).any(axis=-1)


def _to_rgb(image: Image.Image, levels: Levels16 | None, white_level: int) -> Image.Image:
    """Returns an image as 8-bit RGB on white, from its 16-bit `levels` if it has them."""
    if levels is not None:
        extra_bits = white_level.bit_length() - 8
        pixels = np.minimum(levels >> extra_bits, 255).astype(np.uint8)
        pixels[~_is_visible(image, levels)] = 255
        scaled = Image.fromarray(np.broadcast_to(pixels, (*pixels.shape[:2], 3)))
        if image.mode == "RGBA":
            scaled.putalpha(image.getchannel("A"))
        image = scaled
    return on_white(image)


def on_white(image: Image.Image) -> Image.Image:
    """Returns an 8-bit image as RGB, with anything transparent laid on white."""
    if image.has_transparency_data:
        rgba = image if image.mode == "RGBA" else image.convert("RGBA")
        image = Image.new("RGB", image.size, "white")
        image.paste(rgba, mask=rgba)
    return image if image.mode == "RGB" else image.convert("RGB")
