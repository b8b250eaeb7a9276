"""Decoding one file of text or one image, within bounds on memory. `recordings.py` decodes video and sound.

A file that cannot be used raises `ValueError`, whose message says why, or whatever its decoder raises.
"""

from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from pipeline.reading.files import read_text
from pipeline.reading.text import UNDECODED

MAX_PIXELS = 50_000_000
_LONGEST_SIDE = 768
_MAX_ASPECT_RATIO = 4
_IMAGE_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")


def load_text(path: Path) -> str:
    """Return a file's text without the space around it. It must be in UTF-8, or have a BOM."""
    utf8, _ = read_text(path, path.name, "")
    text = utf8.decode().strip()
    if not text:
        raise ValueError("it is empty")
    if UNDECODED in text:
        raise ValueError("it is not in UTF-8")
    return text


def load_image(path: Path) -> Image.Image:
    """Return an image upright, in RGB on a white background, and no larger than an encoder needs."""
    with Image.open(path, formats=_IMAGE_FORMATS) as original:
        refuse_if_huge(original.width, original.height)
        # A JPEG can be decoded at a fraction of its size.
        original.draft("RGB", (_LONGEST_SIDE, _LONGEST_SIDE))
        image = ImageOps.exif_transpose(original)
    if image.mode.startswith("I"):
        # Converting 16-bit grey would clip it to white.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    image = image.convert("RGBA")
    image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    return shrink(image.convert("RGB"))


def refuse_if_huge(width: int, height: int) -> None:
    """Raise `ValueError` if a picture of this size has more than `MAX_PIXELS`."""
    if width * height > MAX_PIXELS:
        raise ValueError(f"its {width} x {height} pixels are over the limit of {MAX_PIXELS:,}")


def shrink(image: Image.Image) -> Image.Image:
    """Crop an image to at most `_MAX_ASPECT_RATIO`, and scale it down to at most `_LONGEST_SIDE` pixels."""
    # Encoders scale the short side up to their size, which would make a thin strip enormous. So keep only its middle.
    longest_side = _MAX_ASPECT_RATIO * min(image.size)
    width = min(image.width, longest_side)
    height = min(image.height, longest_side)
    left = (image.width - width) // 2
    top = (image.height - height) // 2
    image = image.crop((left, top, left + width, top + height))
    image.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    return image
