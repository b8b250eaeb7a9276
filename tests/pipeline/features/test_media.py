"""Decoding videos and sounds as phones and editors write them."""

import av
import numpy as np
import pytest
from PIL import Image

from pipeline.features import media
from tests.pipeline.features.test_features import tone


def write_fading_clip(path, colour, rotation=0):
    """Nine seconds of H.264 with one keyframe, which is black. The left half fades in, and the right stays black."""
    with av.open(path, "w") as container:
        video = container.add_stream("libx264", rate=25, width=96, height=64, options={"sc_threshold": "0"})
        video.set_display_rotation(rotation)
        for frame in range(225):
            image = Image.new("RGB", (96, 64))
            image.paste(tuple(int(part * min(1, frame / 25)) for part in colour), (0, 0, 48, 64))
            container.mux(video.encode(av.VideoFrame.from_image(image)))
        container.mux(video.encode())


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "ts"])
def test_clips_that_fade_in_are_sampled_by_time(suffix, tmp_path):
    for colour in ((250, 0, 0), (0, 0, 250)):
        write_fading_clip(path := tmp_path / f"clip.{suffix}", colour)
        frames = media.load_frames(path)
        assert len(frames) > media.FRAMES / 2
        assert np.median([frame.getpixel((10, 10)) for frame in frames], 0) == pytest.approx(colour, abs=20)


def test_a_phones_rotation_is_honoured(tmp_path):
    write_fading_clip(tmp_path / "upright.mp4", (250, 0, 0), rotation=-90)
    frame = media.load_frames(tmp_path / "upright.mp4")[-1]
    # A quarter turn clockwise brings the left half to the top.
    assert frame.size == (64, 96)
    assert frame.getpixel((32, 10))[0] > 200 > 50 > frame.getpixel((32, 86))[0]


def write_song(path, codec):
    with av.open(path, "w") as container:
        container.metadata["title"] = "Am#lie"
        sound = container.add_stream(codec, rate=22_050, layout="mono")
        frame = av.AudioFrame.from_ndarray(np.tile(tone(440), 4)[None], "s16", "mono")
        frame.sample_rate = 22_050
        container.mux([*sound.encode(frame), *sound.encode()])
    return path.read_bytes()


@pytest.mark.parametrize(("name", "codec"), [("song.mp3", "mp3"), ("song.m4a", "aac"), ("song.flac", "flac")])
def test_a_bad_packet_or_a_latin_1_tag_does_not_lose_the_sound(name, codec, tmp_path):
    whole = write_song(path := tmp_path / name, codec)
    middle = len(whole) // 2
    assert b"Am#lie" in whole
    for content in (whole.replace(b"Am#lie", b"Am\xe9lie"), whole[:middle] + b"\xff" * 600 + whole[middle + 600 :]):
        path.write_bytes(content)
        assert len(media.load_sound(path, 16_000)) > 3 * 16_000
