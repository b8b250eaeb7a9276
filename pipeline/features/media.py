"""Decoding one file of media, within bounds on memory."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import groupby, islice
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.container import InputContainer
from numpy.typing import NDArray
from PIL import Image, ImageOps

from pipeline.ingest.files import read_text

MOST_PIXELS = 50_000_000
FRAMES = 8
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


def load_frames(path: Path) -> list[Image.Image]:
    """Up to `FRAMES`, at even steps of time, and turned as a player would show them."""
    with _opened(path) as container:
        if not container.streams.video:
            raise ValueError("it has no picture")
        stream = container.streams.video[0]
        _refuse_huge(stream.codec_context.width, stream.codec_context.height)
        frames = _at_even_times(container, stream) if stream.duration or container.duration else []
    if not frames:
        # A recording that was never closed has neither a length nor an index.
        with _opened(path) as container:
            frames = _thinned(_decoded(container, container.streams.video[0]))
    if not frames:
        raise ValueError("it has no frames")
    return [_shrunk(frame.to_image()).rotate(frame.rotation, expand=True) for frame in frames]


def _at_even_times(container: InputContainer, stream: av.VideoStream) -> list[av.VideoFrame]:
    length = stream.duration or int((container.duration or 0) / av.time_base / (stream.time_base or 1))
    frames: list[av.VideoFrame] = []
    for step in range(FRAMES):
        # The middles of the steps, since a clip often starts and ends in black.
        target = (stream.start_time or 0) + length * (2 * step + 1) // (2 * FRAMES)
        with suppress(av.FFmpegError):
            container.seek(target, stream=stream)
            later = (each for each in _decoded(container, stream) if (each.pts or 0) + (each.duration or 0) >= target)
            frames += islice(later, 1)
    return frames if len(frames) > FRAMES / 2 else []


def _thinned(decoded: Iterator[av.VideoFrame]) -> list[av.VideoFrame]:
    frames, stride = [], 1
    for number, frame in enumerate(decoded):
        if number % stride == 0:
            frames.append(frame)
        if len(frames) > FRAMES:
            frames, stride = frames[::2], 2 * stride
    return frames


def _decoded(container: InputContainer, stream: Any) -> Iterator[Any]:
    """A stream's frames. Like a player, this skips a bad packet, and stops where the file is cut off."""
    with suppress(av.FFmpegError):
        for packet in container.demux(stream):
            with suppress(av.FFmpegError):
                yield from packet.decode()


def load_sound(path: Path, rate: int) -> NDArray[np.float32]:
    """The first `AUDIO_SECONDS` of a sound or video file, in mono."""
    with _opened(path) as container:
        if not container.streams.audio:
            raise ValueError("it has no sound")
        pieces = _resampled(_decoded(container, container.streams.audio[0]), rate)
        every = (sample for piece in pieces for sample in piece.tolist())
        samples = np.fromiter(islice(every, rate * AUDIO_SECONDS), np.float32)
    if not len(samples):
        raise ValueError("its sound is empty")
    # Encoders need a window or two of samples.
    return np.pad(np.nan_to_num(samples), (0, max(0, rate // 10 - len(samples))))


def _resampled(frames: Iterator[av.AudioFrame], rate: int) -> Iterator[NDArray[Any]]:
    """A resampler takes one format, and a damaged or joined file may change it half way."""
    for _, alike in groupby(frames, lambda frame: (frame.format.name, frame.layout.name, frame.sample_rate)):
        resampler = av.AudioResampler("flt", "mono", rate)
        yield from (piece.to_ndarray()[0] for frame in alike for piece in resampler.resample(frame))


@contextmanager
def _opened(path: Path) -> Iterator[InputContainer]:
    options = {"format_whitelist": _CONTAINERS}
    with path.open("rb") as file, av.open(file, "r", container_options=options, metadata_errors="replace") as container:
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
