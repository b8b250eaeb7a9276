"""Decoding one file of media, within bounds on memory."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

import av
import numpy as np
from av.container import InputContainer
from numpy.typing import NDArray
from PIL import Image, ImageOps

from pipeline.ingest.files import read_text

MOST_PIXELS = 50_000_000
KEYFRAMES = 8
AUDIO_SECONDS = 30
_LONGEST_SIDE = 768
_MOST_ASPECT = 4
_IMAGE_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
# Playlists are left out: they would make the decoder open other files and addresses.
_CONTAINERS = "mov,mp4,m4a,matroska,webm,avi,mpeg,mpegts,flv,asf,ogg,wav,mp3,flac,aac,aiff,gif"


def load_text(path: Path) -> str:
    text = read_text(path, path.name, "")[0].decode().strip()
    if not text:
        raise ValueError("it is empty")
    return text


def load_vector(path: Path) -> NDArray[np.float32]:
    vector = np.load(path, mmap_mode="r", allow_pickle=False)
    if not 0 < vector.size <= 2**16 or not np.isfinite(vector).all():
        raise ValueError("it must hold up to 65,536 finite numbers")
    return np.array(vector, np.float32).ravel()


def load_image(path: Path) -> Image.Image:
    with Image.open(path, formats=_IMAGE_FORMATS) as opened:
        _refuse_huge(*opened.size)
        opened.draft("RGB", (_LONGEST_SIDE, _LONGEST_SIDE))
        image = ImageOps.exif_transpose(opened)
    if image.mode.startswith("I"):
        # Converting 16-bit grey would clip it to white.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    image = image.convert("RGBA")
    return _shrunk(Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB"))


def load_keyframes(path: Path) -> list[Image.Image]:
    """Up to `KEYFRAMES`, spread over the whole video."""
    with _opened(path) as container:
        if not container.streams.video:
            raise ValueError("it has no picture")
        stream = container.streams.video[0]
        _refuse_huge(stream.codec_context.width, stream.codec_context.height)
        stream.codec_context.skip_frame = "NONKEY"
        frames: list[Image.Image] = []
        stride = 1
        for number, frame in enumerate(container.decode(stream)):
            if number % stride == 0:
                frames.append(_shrunk(frame.to_image()))
            if len(frames) > KEYFRAMES:
                frames, stride = frames[::2], 2 * stride
    if not frames:
        raise ValueError("it has no frames")
    return frames


def load_sound(path: Path, rate: int) -> NDArray[np.float32]:
    """The first `AUDIO_SECONDS` of a sound or video file, in mono."""
    with _opened(path) as container:
        if not container.streams.audio:
            raise ValueError("it has no sound")
        resampler = av.AudioResampler("flt", "mono", rate)
        pieces = (piece.to_ndarray()[0] for frame in container.decode(audio=0) for piece in resampler.resample(frame))
        samples = np.fromiter(
            islice((sample for piece in pieces for sample in piece.tolist()), rate * AUDIO_SECONDS), np.float32
        )
    if not len(samples):
        raise ValueError("its sound is empty")
    # Encoders need a window or two of samples.
    return np.pad(np.nan_to_num(samples), (0, max(0, rate // 10 - len(samples))))


@contextmanager
def _opened(path: Path) -> Iterator[InputContainer]:
    with path.open("rb") as file, av.open(file, "r", container_options={"format_whitelist": _CONTAINERS}) as container:
        yield container


def _refuse_huge(width: int, height: int) -> None:
    if width * height > MOST_PIXELS:
        raise ValueError(f"its {width} x {height} pixels are over the limit of {MOST_PIXELS:,}")


def _shrunk(image: Image.Image) -> Image.Image:
    """Encoders scale the short side up to their size, which would make a thin strip enormous: so crop it too."""
    most = _MOST_ASPECT * min(image.size)
    width, height = (min(side, most) for side in image.size)
    left, top = (image.width - width) // 2, (image.height - height) // 2
    image = image.crop((left, top, left + width, top + height))
    image.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    return image


def raise_unless_the_files_fault(error: Exception) -> None:
    """A file that the machine failed to read is no gap, which would be stored for as long as the file is the same."""
    of_the_machine = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOSPC, errno.ESTALE, errno.ETIMEDOUT)
    # FFmpeg reports some damaged files as EIO too.
    is_disk_fault = type(error) is OSError and error.errno == errno.EIO
    if isinstance(error, MemoryError) or is_disk_fault or getattr(error, "errno", None) in of_the_machine:
        raise error
