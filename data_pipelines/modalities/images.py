"""From an image as users have it to the pixels that a backbone sees."""

import dataclasses
import io
import os
from typing import Literal

import numpy as np
from etils import epath
from jaxtyping import UInt8
from PIL import Image, ImageOps, UnidentifiedImageError

from data_pipelines.errors import UserError

ImageSource = str | os.PathLike[str] | bytes | Image.Image | np.ndarray

# Pillow knows more, but some of its other readers start outside programs.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")
MAX_PIXELS = 250_000_000  # The largest phone cameras give 200 million.
_TOO_LARGE = f"has more than the limit of {MAX_PIXELS // 10**6} megapixels"
_MAX_UNCROPPED_SIDE = 2**15


@dataclasses.dataclass(frozen=True)
class ImageRule:
    """How a backbone wants its images sized.

    vilt: keeps the aspect ratio, with a shorter side of `size`, in whole patches.
    square: stretches to `size` by `size`.
    crop: scales the shorter side to `size` and keeps the centre, as CLIP does.
    """

    kind: Literal["vilt", "square", "crop"]
    size: int
    patch: int

    def __post_init__(self) -> None:
        if self.size < self.patch:
            raise UserError(
                f"data.image_size is {self.size}, less than one patch of {self.patch} pixels."
            )

    @property
    def longest_side(self) -> int:
        return int(1333 / 800 * self.size) if self.kind == "vilt" else self.size

    @property
    def max_patches(self) -> int:
        return (self.size // self.patch) * (self.longest_side // self.patch)

    def output_size(self, height: int, width: int) -> tuple[int, int]:
        if self.kind != "vilt":
            return self.size, self.size
        scale = self.size / min(height, width)
        sides = (self.size, scale * width) if height < width else (scale * height, self.size)
        shrink = min(1.0, self.longest_side / max(sides))
        rows, columns = (max(1, int(side * shrink + 0.5) // self.patch) for side in sides)
        return rows * self.patch, columns * self.patch

    def resize(self, image: Image.Image) -> UInt8[np.ndarray, "height width 3"]:
        if self.kind == "crop":
            return np.asarray(_resize_and_crop(image, self.size))
        height, width = self.output_size(image.height, image.width)
        return np.asarray(image.resize((width, height), Image.Resampling.BICUBIC))


def _resize_and_crop(image: Image.Image, size: int) -> Image.Image:
    width, height = (size * side // min(image.size) for side in image.size)
    left, top = (width - size) // 2, (height - size) // 2
    if max(width, height) <= _MAX_UNCROPPED_SIDE:
        resized = image.resize((width, height), Image.Resampling.BICUBIC)
        return resized.crop((left, top, left + size, top + size))
    # A very thin image would be enlarged to gigabytes, so scale only the part that is kept.
    x, y = image.width / width, image.height / height
    box = (
        left * x,
        top * y,
        min((left + size) * x, image.width),
        min((top + size) * y, image.height),
    )
    return image.resize((size, size), Image.Resampling.BICUBIC, box)


def decode(source: ImageSource) -> Image.Image:
    """Returns an upright RGB image, with anything transparent laid on white."""
    is_path = isinstance(source, str | os.PathLike)
    name = f"the image {source!s}" if is_path else "the image"
    try:
        return _to_rgb(_load(source))
    except FileNotFoundError:
        cause = "does not exist"
    except UnidentifiedImageError:
        cause = "is not a JPEG, PNG, WebP, GIF, BMP or TIFF file"
    except Image.DecompressionBombError:
        cause = _TOO_LARGE
    except Exception as error:  # Pillow's readers raise many types on damaged files.
        cause = f"cannot be read ({getattr(error, 'strerror', None) or error})"
    raise UserError(f"{name} {cause}")


def _load(source: ImageSource) -> Image.Image:
    if isinstance(source, np.ndarray):
        if source.dtype != np.uint8 or source.shape[2:] not in [(), (3,), (4,)] or source.ndim < 2:
            raise ValueError(f"give uint8 [height, width, 3], not {source.dtype} {source.shape}")
        source = Image.fromarray(source)
    if isinstance(source, Image.Image):
        _check_size(source)
        return ImageOps.exif_transpose(source)
    if Image.MAX_IMAGE_PIXELS is not None:  # Pillow's own limit is below what cameras produce.
        Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)
    with io.BytesIO(source) if isinstance(source, bytes) else epath.Path(source).open("rb") as file:
        image = Image.open(file, formats=FORMATS)
        _check_size(image)
        image.load()
        ImageOps.exif_transpose(image, in_place=True)
    return image


def _check_size(image: Image.Image) -> None:
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    if 0 in image.size:
        raise ValueError("it has no pixels")


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        image = _deep_grey_to_8_bits(image)
    if image.has_transparency_data:
        rgba = image.convert("RGBA")
        image = Image.new("RGB", image.size, "white")
        image.paste(rgba, mask=rgba)
    return image if image.mode == "RGB" else image.convert("RGB")


def _deep_grey_to_8_bits(image: Image.Image) -> Image.Image:
    """Scales the values, where Pillow's own conversion would clip nearly all of them to white."""
    values = np.asarray(image)
    white = 1 if image.mode == "F" else 2**16 - 1
    if not (values.min() >= 0 and values.max() <= white):
        raise ValueError(f"its 32-bit values are outside 0 to {white}; save it with 8 or 16 bits")
    grey = (np.rint(values * 255) if image.mode == "F" else values >> 8).astype(np.uint8)
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return Image.fromarray(grey)
