"""Decoding images, videos and sounds as phones and editors write them."""

import av
import numpy as np
import pytest
from PIL import Image

from pipeline.features import media, recordings
from tests.pipeline.features.samples import SAMPLE_RATE, tone

RED = (250, 0, 0)
BLUE = (0, 0, 250)


def test_an_image_that_would_blow_up_memory_is_refused(tmp_path):
    Image.new("1", (9000, 9000)).save(tmp_path / "huge.png")
    with pytest.raises(ValueError, match="over the limit"):
        media.load_image(tmp_path / "huge.png")
    Image.new("RGB", (30_000, 1)).save(tmp_path / "strip.png")
    assert media.load_image(tmp_path / "strip.png").size == (4, 1)


def write_fading_clip(path, colour, rotation=0):
    """Write nine seconds of H.264 with one keyframe, which is black. The left half fades in, and the right stays so."""
    with av.open(path, "w") as container:
        video = container.add_stream("libx264", rate=25, width=96, height=64, options={"sc_threshold": "0"})
        video.set_display_rotation(rotation)
        for number in range(225):
            brightness = min(1, number / 25)
            image = Image.new("RGB", (96, 64))
            image.paste(tuple(int(channel * brightness) for channel in colour), (0, 0, 48, 64))
            container.mux(video.encode(av.VideoFrame.from_image(image)))
        container.mux(video.encode())


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "ts"])
def test_clips_that_fade_in_are_sampled_by_time(suffix, tmp_path):
    path = tmp_path / f"clip.{suffix}"
    for colour in (RED, BLUE):
        write_fading_clip(path, colour)
        frames = recordings.load_frames(path)
        assert len(frames) > recordings.FRAMES / 2
        left_pixels = [frame.getpixel((10, 10)) for frame in frames]
        assert np.median(left_pixels, axis=0) == pytest.approx(colour, abs=20)


def test_a_phones_rotation_is_honoured(tmp_path):
    write_fading_clip(tmp_path / "upright.mp4", RED, rotation=-90)
    frame = recordings.load_frames(tmp_path / "upright.mp4")[-1]
    # A quarter turn clockwise brings the left half to the top.
    assert frame.size == (64, 96)
    red = frame.getchannel("R")
    assert red.getpixel((32, 10)) > 200
    assert red.getpixel((32, 86)) < 50


def write_song(path, codec):
    """Write four seconds of a tone, with a title."""
    with av.open(path, "w") as container:
        container.metadata["title"] = "Am#lie"
        sound = container.add_stream(codec, rate=SAMPLE_RATE, layout="mono")
        frame = av.AudioFrame.from_ndarray(np.tile(tone(440), 4)[None], "s16", "mono")
        frame.sample_rate = SAMPLE_RATE
        container.mux(sound.encode(frame))
        container.mux(sound.encode())


@pytest.mark.parametrize(("name", "codec"), [("song.mp3", "mp3"), ("song.m4a", "aac"), ("song.flac", "flac")])
def test_a_bad_packet_or_a_latin_1_tag_does_not_lose_the_sound(name, codec, tmp_path):
    path = tmp_path / name
    write_song(path, codec)
    whole = path.read_bytes()
    assert b"Am#lie" in whole

    middle = len(whole) // 2
    with_latin_1_tag = whole.replace(b"Am#lie", b"Am\xe9lie")
    with_bad_packet = whole[:middle] + b"\xff" * 600 + whole[middle + 600 :]
    for content in (with_latin_1_tag, with_bad_packet):
        path.write_bytes(content)
        assert len(recordings.load_sound(path, 16_000)) > 3 * 16_000


def test_a_text_that_does_not_decode_is_refused(tmp_path):
    path = tmp_path / "item.txt"
    path.write_bytes("Amélie".encode("utf-16"))
    assert media.load_text(path) == "Amélie"
    path.write_bytes("Amélie".encode("cp1252"))
    with pytest.raises(ValueError, match="UTF-8"):
        media.load_text(path)
