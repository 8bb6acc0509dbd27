"""Frames are rotated, scaled and color-converted as in a player. Tests read --draw's video."""

from fractions import Fraction

import av
import numpy as np
import pytest

from video_fixtures import decode_video, encode_video, run_detect

RED, GREEN, BLUE, GRAY = (200, 40, 40), (40, 200, 40), (40, 40, 200), (128, 128, 128)


def make_quadrants(colors, height=32, width=48):
    return np.array(colors, np.uint8).repeat(height // 2, 0).repeat(width // 2, 1)


QUADRANTS = make_quadrants([[RED, GREEN], [BLUE, GRAY]])


def detect_and_draw(video):
    """Return the JSON entries, and the first frame of the --draw video, which has no boxes."""
    directory = video.parent
    result, entries = run_detect(directory, "--threshold", 1, "--draw", directory, video)
    assert result.returncode == 0, result.stderr
    drawing_path = directory / f"{video.stem}.boxes.mp4"
    with av.open(drawing_path) as container:
        assert container.streams.video[0].sample_aspect_ratio in (0, 1)
    return entries, decode_video(drawing_path)[0][1].astype(int)


def assert_quadrant_colors(video, colors, height=32, width=48):
    (entry, *_), pixels = detect_and_draw(video)
    assert (entry["height"], entry["width"]) == pixels.shape[:2] == (height, width)
    centers = pixels[height // 4 :: height // 2, width // 4 :: width // 2]
    np.testing.assert_allclose(centers, colors, atol=8)


def make_display_matrix(a, b, c, d):
    """Return MP4's fixed-point matrix that maps (x, y) to (ax + cy, bx + dy), with y downward."""
    return [round(value * 65536) for value in (a, b, 0, c, d, 0, 0, 0, 16384)]


@pytest.mark.parametrize(
    ("matrix", "colors"),
    [
        ((-1, 0, 0, 1), [[GREEN, RED], [GRAY, BLUE]]),
        ((1, 0, 0, -1), [[BLUE, GRAY], [RED, GREEN]]),
        ((-1, 0, 0, -1), [[GRAY, BLUE], [GREEN, RED]]),
        ((0, 1, 1, 0), [[RED, BLUE], [GREEN, GRAY]]),
        ((0, 1, -1, 0), [[BLUE, RED], [GRAY, GREEN]]),
        ((0, -1, 1, 0), [[GREEN, GRAY], [RED, BLUE]]),
        ((0, -1, -1, 0), [[GRAY, GREEN], [BLUE, RED]]),
        ((0, 0, 0, 0), [[RED, GREEN], [BLUE, GRAY]]),
    ],
    ids=str,
)
def test_display_matrix_flips_and_rotates_frames(tmp_path, matrix, colors):
    def configure_stream(stream):
        stream.set_display_matrix(make_display_matrix(*matrix))

    video = encode_video(tmp_path / "clip.mp4", [QUADRANTS], configure=configure_stream)
    assert_quadrant_colors(video, colors, *((48, 32) if matrix[1] else (32, 48)))


def test_display_matrix_rotates_by_45_degrees(tmp_path):
    def configure_stream(stream):
        stream.set_display_matrix(make_display_matrix(*np.array([1, 1, -1, 1]) / 2**0.5))

    frame = make_quadrants([[RED, GREEN], [BLUE, GRAY]], 48, 48)
    _, pixels = detect_and_draw(
        encode_video(tmp_path / "clip.mp4", [frame], configure=configure_stream)
    )
    clockwise_from_top = pixels[[17, 34, 51, 34], [34, 51, 34, 17]]
    np.testing.assert_allclose(clockwise_from_top, [RED, GREEN, GRAY, BLUE], atol=12)


def make_aspect_ratio_setter(aspect_ratio, rotation=0):
    def configure_stream(stream):
        stream.codec_context.sample_aspect_ratio = aspect_ratio
        stream.set_display_rotation(rotation)

    return configure_stream


@pytest.mark.parametrize(
    ("name", "codec", "aspect_ratio", "width"),
    [
        ("clip.mp4", "h264", Fraction(2), 96),
        ("clip.ts", "h264", Fraction(2, 3), 32),
        ("clip.avi", "mpeg4", Fraction(4, 3), 64),
        ("clip.mkv", "h264", Fraction(1000), 48),
    ],
    ids=str,
)
def test_aspect_ratio_scales_frame_width(tmp_path, name, codec, aspect_ratio, width):
    video = encode_video(
        tmp_path / name, [QUADRANTS] * 3, codec, configure=make_aspect_ratio_setter(aspect_ratio)
    )
    assert_quadrant_colors(video, [[RED, GREEN], [BLUE, GRAY]], height=32, width=width)


def test_aspect_ratio_applies_before_rotation(tmp_path):
    video = encode_video(
        tmp_path / "clip.mp4",
        [QUADRANTS],
        configure=make_aspect_ratio_setter(Fraction(2), rotation=-90),
    )
    assert_quadrant_colors(video, [[BLUE, RED], [GRAY, GREEN]], height=96, width=32)


def test_container_aspect_ratio_overrides_codec(tmp_path):
    video = encode_video(
        tmp_path / "clip.mp4", [QUADRANTS], configure=make_aspect_ratio_setter(Fraction(2))
    )
    # "pasp" is MP4's pixel aspect ratio box. Change it from 2:1 to 3:1.
    original_box, patched_box = (
        b"pasp" + bytes([0, 0, 0, numerator, 0, 0, 0, 1]) for numerator in (2, 3)
    )
    video.write_bytes(video.read_bytes().replace(original_box, patched_box))
    assert_quadrant_colors(video, [[RED, GREEN], [BLUE, GRAY]], height=32, width=144)


def test_concatenated_recordings_have_continuous_times_and_separate_aspect_ratios(tmp_path):
    recordings = [
        encode_video(
            tmp_path / f"{n}.ts", [QUADRANTS] * 5, configure=make_aspect_ratio_setter(Fraction(n))
        )
        for n in (1, 2)
    ]
    (video := tmp_path / "clip.ts").write_bytes(b"".join(path.read_bytes() for path in recordings))
    entries = [entry for entry in run_detect(tmp_path, video)[1] if "frame" in entry]
    assert [(entry["frame"], entry["time"], entry["width"]) for entry in entries] == [
        (n, pytest.approx(n / 10), 48 if n < 5 else 96) for n in range(10)
    ]


def write_solid_color(
    file, rgb, size=(32, 48), luma_weights=(0.299, 0.114), is_full_range=False, **color_tags
):
    """Encode one frame of `rgb` in [0, 1] as YCbCr, with the `luma_weights` of R and B."""
    (r, g, b), (kr, kb) = rgb, luma_weights
    y = kr * r + (1 - kr - kb) * g + kb * b
    values = np.array([y, (b - y) / (2 - 2 * kb), (r - y) / (2 - 2 * kr)])
    if is_full_range:
        values = values * 255 + [0, 128, 128]
    else:
        values = values * [219, 224, 224] + [16, 128, 128]
    yuv = np.tile(values.round().astype(np.uint8)[:, None, None], (1, *size))
    frame = av.VideoFrame.from_ndarray(yuv, "yuv444p")

    def configure_stream(stream):
        stream.codec_context.pix_fmt = "yuv444p"
        for name, tag in color_tags.items():
            setattr(stream.codec_context, name, tag)
            setattr(frame, name, tag)

    return encode_video(
        file, [frame], options={"qp": "0", "preset": "ultrafast"}, configure=configure_stream
    )


# The integers are FFmpeg's enum values. Color spaces: 1 is BT.709, 6 is BT.601, 9 is BT.2020.
@pytest.mark.parametrize(
    "color_options",
    [
        {"luma_weights": (0.2126, 0.0722), "colorspace": 1},
        {"luma_weights": (0.2627, 0.0593), "colorspace": 9},
        {"is_full_range": True, "color_range": 2},
        {"luma_weights": (0.2126, 0.0722), "size": (720, 48)},
        {"colorspace": 6, "size": (720, 48)},
        {"colorspace": 3, "color_trc": 3, "color_primaries": 3},
        {"colorspace": 14, "color_trc": 9, "color_primaries": 22},
    ],
    ids=["709", "2020", "full", "untagged HD", "601 HD", "reserved", "unsupported"],
)
def test_color_matrix_comes_from_tags_or_frame_size(tmp_path, color_options):
    _, pixels = detect_and_draw(
        write_solid_color(tmp_path / "clip.mkv", np.divide(GREEN, 255), **color_options)
    )
    np.testing.assert_allclose(pixels[16, 24], GREEN, atol=4)
    with av.open(tmp_path / "clip.boxes.mp4") as container:
        assert container.streams.video[0].codec_context.colorspace == (
            1 if "size" in color_options else 6
        )


def test_hdr_reference_white_maps_to_255(tmp_path):
    # ITU-R BT.2408 puts reference white at 58% of the PQ curve.
    color_tags = {"colorspace": 9, "color_trc": 16, "color_primaries": 9}
    _, pixels = detect_and_draw(write_solid_color(tmp_path / "clip.mkv", [0.58] * 3, **color_tags))
    np.testing.assert_allclose(pixels[16, 24], 255, atol=8)


@pytest.mark.parametrize("name", ["clip.mp4", "clip.mkv", "clip.avi"])
def test_non_utf8_metadata_loses_no_frame(tmp_path, name):
    def configure_stream(stream):
        stream.metadata["title"] = stream.metadata["handler_name"] = "Entree"
        stream.container.metadata["title"] = "Entree"

    video = encode_video(tmp_path / name, [QUADRANTS] * 3, "mpeg4", configure=configure_stream)
    video.write_bytes(video.read_bytes().replace(b"Entree", "Entrée".encode("cp1252")))
    assert [entry["frame"] for entry in detect_and_draw(video)[0]] == [0, 1, 2]


def write_cropped_video(path, frame, element_id, margin):
    """Replace Matroska's Colour element by one of its PixelCrop elements, of the same length."""

    def configure_stream(stream):
        stream.codec_context.color_range = 1

    data = bytearray(encode_video(path, [frame], "mpeg4", configure=configure_stream).read_bytes())
    start = data.index(b"\x55\xb0")  # the id of the Colour element
    length = data[start + 2] & 0x7F
    data[start : start + 2] = element_id
    data[start + 3 : start + 3 + length] = margin.to_bytes(length)
    path.write_bytes(data)
    return path


@pytest.mark.parametrize(
    ("element_id", "padding"),
    [
        (b"\x54\xbb", ((16, 0), (0, 0))),
        (b"\x54\xaa", ((0, 16), (0, 0))),
        (b"\x54\xcc", ((0, 0), (16, 0))),
        (b"\x54\xdd", ((0, 0), (0, 16))),
    ],
    ids=["top", "bottom", "left", "right"],
)
def test_container_crop_is_applied(tmp_path, element_id, padding):
    frame = np.pad(QUADRANTS, (*padding, (0, 0)))
    video = write_cropped_video(tmp_path / "clip.mkv", frame, element_id, margin=16)
    assert_quadrant_colors(video, [[RED, GREEN], [BLUE, GRAY]])
