"""Decoding one file of video or sound, within bounds on memory. Its faults are raised as those of `media.py` are.

Import this only where a recording is read, since it loads FFmpeg.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import groupby
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.container import InputContainer
from numpy.typing import NDArray
from PIL import Image

from pipeline.features.media import refuse_if_huge, shrink

FRAMES = 8
AUDIO_SECONDS = 30
# Playlists are left out: they would make the decoder open other files and addresses.
_CONTAINERS = "mov,mp4,m4a,matroska,webm,avi,mpeg,mpegts,flv,asf,ogg,wav,mp3,flac,aac,aiff,gif"


def load_frames(path: Path) -> list[Image.Image]:
    """Return up to `FRAMES` of a video's frames, at even steps of time, and turned as a player would show them."""
    with _open_container(path) as container:
        if not container.streams.video:
            raise ValueError("it has no picture")
        stream = container.streams.video[0]
        refuse_if_huge(stream.codec_context.width, stream.codec_context.height)
        frames = _frames_by_seeking(container, stream)
    if not frames:
        # A recording that was never closed has neither a length nor an index.
        with _open_container(path) as container:
            frames = _frames_by_reading_all(container, container.streams.video[0])
    if not frames:
        raise ValueError("it has no frames")
    return [shrink(frame.to_image()).rotate(frame.rotation, expand=True) for frame in frames]


def load_sound(path: Path, rate: int) -> NDArray[np.float32]:
    """Return the first `AUDIO_SECONDS` of a sound or video file, in mono, at `rate` samples a second."""
    most_samples = rate * AUDIO_SECONDS
    pieces = []
    sample_count = 0
    with _open_container(path) as container:
        if not container.streams.audio:
            raise ValueError("it has no sound")
        frames = _decode_stream(container, container.streams.audio[0])
        for piece in _resample(frames, rate):
            pieces.append(piece)
            sample_count += len(piece)
            if sample_count >= most_samples:
                break
    if sample_count == 0:
        raise ValueError("its sound is empty")

    samples = np.nan_to_num(np.concatenate(pieces)[:most_samples])
    # Encoders need a window or two of samples, so a tenth of a second is the least.
    padding = max(0, rate // 10 - len(samples))
    return np.pad(samples, (0, padding))


def _frames_by_seeking(container: InputContainer, stream: av.VideoStream) -> list[av.VideoFrame]:
    """Return a frame from each of `FRAMES` even steps. Return [] if the length is unknown, or half cannot be read."""
    # Times are in the stream's own ticks.
    if stream.duration:
        length = stream.duration
    elif container.duration:
        seconds = container.duration / av.time_base
        length = int(seconds / (stream.time_base or 1))
    else:
        return []

    start = stream.start_time or 0
    frames = []
    for step in range(FRAMES):
        # The middles of the steps, since a clip often starts and ends in black.
        middle = start + length * (2 * step + 1) // (2 * FRAMES)
        frame = _frame_at(container, stream, middle)
        if frame is not None:
            frames.append(frame)
    if len(frames) <= FRAMES / 2:
        return []
    return frames


def _frame_at(container: InputContainer, stream: av.VideoStream, time: int) -> av.VideoFrame | None:
    with suppress(av.FFmpegError):
        # This goes to the keyframe before the time, which may be long before.
        container.seek(time, stream=stream)
        for frame in _decode_stream(container, stream):
            frame_end = (frame.pts or 0) + (frame.duration or 0)
            if frame_end >= time:
                return frame
    return None


def _frames_by_reading_all(container: InputContainer, stream: av.VideoStream) -> list[av.VideoFrame]:
    """Return evenly spaced frames of a video of unknown length. Over `FRAMES`, every second frame kept is dropped."""
    frames = []
    stride = 1
    for number, frame in enumerate(_decode_stream(container, stream)):
        if number % stride == 0:
            frames.append(frame)
        if len(frames) > FRAMES:
            frames = frames[::2]
            stride *= 2
    return frames


def _resample(frames: Iterator[av.AudioFrame], rate: int) -> Iterator[NDArray[Any]]:
    """Yield the frames' samples as mono floats, a piece at a time."""
    # A resampler takes one format, and a damaged or joined file may change it half way.
    for _, frames_of_one_format in groupby(frames, key=_sound_format):
        resampler = av.AudioResampler("flt", "mono", rate)
        for frame in frames_of_one_format:
            for resampled in resampler.resample(frame):
                yield resampled.to_ndarray()[0]


def _sound_format(frame: av.AudioFrame) -> tuple[str, str, int]:
    return frame.format.name, frame.layout.name, frame.sample_rate


def _decode_stream(container: InputContainer, stream: Any) -> Iterator[Any]:
    """Yield a stream's frames. Like a player, this skips a bad packet, and stops where the file is cut off."""
    with suppress(av.FFmpegError):
        for packet in container.demux(stream):
            with suppress(av.FFmpegError):
                yield from packet.decode()


@contextmanager
def _open_container(path: Path) -> Iterator[InputContainer]:
    options = {"format_whitelist": _CONTAINERS}
    with path.open("rb") as file, av.open(file, "r", container_options=options, metadata_errors="replace") as container:
        yield container
