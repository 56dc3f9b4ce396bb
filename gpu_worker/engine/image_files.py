"""Opens the image files that users send, within limits that bound the time and memory it takes."""

import io
import struct
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from gpu_worker.engine.errors import RequestError

FORMATS = ("JPEG", "PNG", "WEBP", "GIF")
MAX_PIXELS_PER_IMAGE = 64_000_000
MAX_ASPECT_RATIO = 200
SIDEWAYS = (5, 6, 7, 8)  # These EXIF orientations swap the width and the height.


def read_size(file: bytes, name: str = "The image") -> tuple[int, int]:
    """Return the width and height that `decode` will give, mostly from the header alone."""
    with _opened(file, name) as image:
        is_sideways = _orientation(image) in SIDEWAYS
        return (image.height, image.width) if is_sideways else image.size


def decode(file: bytes, name: str = "The image") -> Image.Image:
    """Return the image as a viewer shows it: upright, in RGB, and on white where it is clear."""
    with _opened(file, name) as opened:
        image: Image.Image = opened
        image.load()
        if _orientation(image):
            ImageOps.exif_transpose(image, in_place=True)
        if image.mode == "I;16":
            # A plain conversion would clip 16-bit greys, and leave nearly all of them white.
            greys = np.asarray(image)
            is_clear = greys == image.info.get("transparency", -1)
            image = Image.fromarray(np.where(is_clear, 255, greys >> 8).astype(np.uint8))
        if not image.has_transparency_data:
            return image.convert("RGB")
        shown = Image.new("RGB", image.size, "white")
        shown.paste(clear := image.convert("RGBA"), mask=clear)
        return shown


def _orientation(image: Image.Image) -> int | None:
    try:
        return image.getexif().get(ExifTags.Base.Orientation)
    except (SyntaxError, struct.error):  # A viewer shows an image with broken EXIF data as it is.
        return None


@contextmanager
def _opened(file: bytes, name: str) -> Iterator[Image.Image]:
    too_large = f"{name} has more than {MAX_PIXELS_PER_IMAGE:,} pixels."
    try:
        with Image.open(io.BytesIO(file), formats=FORMATS) as image:
            if image.width * image.height > MAX_PIXELS_PER_IMAGE:
                raise RequestError("invalid_image", too_large)
            if max(image.size) > MAX_ASPECT_RATIO * min(image.size):
                message = f"{name} is over {MAX_ASPECT_RATIO} times as long as it is wide."
                raise RequestError("invalid_image", message)
            yield image
    except Image.DecompressionBombError:
        raise RequestError("invalid_image", too_large) from None
    except UnidentifiedImageError:
        raise RequestError(
            "invalid_image", f"{name} is not a JPEG, PNG, WebP or GIF file."
        ) from None
    except RequestError:
        raise
    except Exception as error:  # Pillow's decoders raise many unrelated types of error.
        raise RequestError("invalid_image", f"{name} is broken: {error!s:.200}") from None
