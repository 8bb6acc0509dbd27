"""Tiled detection in large images: the tile layout, merging, and the `tile` option.

A fragment is the part of an object that one tile detects. The first tile rect is the full image.
If the last argument of `_C.compute_tile_rects` is False, tiles may be smaller than `tile_size`.
"""

import itertools
import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import nopad
from commands import SAMPLES
from dense_models import make_dense_model
from families import make_wrapped_model
from models import assert_same_detections, make_random_images, make_small_rcnn
from mosaics import make_detection, write_mosaic
from nopad import _C
from query_models import make_smooth_images

image_lengths = st.integers(1, 1500)
MASK_SIZE = 28


@given(
    size=st.tuples(image_lengths, image_lengths),
    tile_size=st.integers(32, 700),
    use_full_tile_size=st.booleans(),
)
def test_tiles_cover_image_and_overlap_by_a_quarter(size, tile_size, use_full_tile_size):
    full_image, *tiles = _C.compute_tile_rects(size, tile_size, use_full_tile_size)
    assert (full_image.y, full_image.x, full_image.size) == (0, 0, size)
    assert bool(tiles) == (max(size) > tile_size)
    if not tiles:
        return
    for axis, image_length in enumerate(size):
        starts_and_lengths = sorted({((tile.y, tile.x)[axis], tile.size[axis]) for tile in tiles})
        assert (starts_and_lengths[0][0], sum(starts_and_lengths[-1])) == (0, image_length)
        for (start, length), (next_start, _) in itertools.pairwise(starts_and_lengths):
            assert start + length - next_start >= tile_size // 4
            assert (
                length == tile_size if use_full_tile_size else tile_size // 2 < length <= tile_size
            )


def clip_to_tile(box, rect):
    """Return the part of `box` that is inside `rect`, in the coordinates of `rect`."""
    return (box - np.array([rect.x, rect.y] * 2)).clip(0, rect.size[::-1] * 2)


def make_ellipse_mask(ellipse_box, mask_box):
    """Return a flat mask that spans `mask_box`: 1 in the ellipse inscribed in `ellipse_box`."""
    xs, ys = (np.linspace(*mask_box[axis::2], 2 * MASK_SIZE + 1)[1::2] for axis in (0, 1))
    x, y = (ellipse_box[:2] + ellipse_box[2:]) / 2
    radius_x, radius_y = (ellipse_box[2:] - ellipse_box[:2]) / 2
    is_inside = ((xs - x) / radius_x) ** 2 + ((ys[:, None] - y) / radius_y) ** 2 < 1
    return is_inside.astype(float).ravel()


def simulate_exact_detections(rect, box, label):
    """Return the noise-free detection in `rect` of an ellipse with keypoints at two box corners."""
    origin, clipped = np.array([rect.x, rect.y]), clip_to_tile(box, rect)
    if min(clipped[2:] - clipped[:2]) < 8:
        return []
    keypoints = []
    for point in (box[:2] + 1 - origin, box[2:] - 1 - origin):
        is_visible = (clipped[:2] <= point).all() and (point <= clipped[2:]).all()
        keypoints.append((*point, 5 if is_visible else -5))
    mask = make_ellipse_mask(box, clipped + np.tile(origin, 2))
    return [make_detection(clipped, 0.9, label, mask, keypoints)]


@given(
    seed=st.integers(0, 2**31),
    max_box_length=st.sampled_from([40, 120, 400]),
    has_full_image_detections=st.booleans(),
)
def test_merge_of_exact_fragments_returns_each_object_once(
    seed, max_box_length, has_full_image_detections
):
    rng, size, tile_size = np.random.default_rng(seed), (600, 900), 256
    xs, ys = (range(0, length - max_box_length, max_box_length + 5) for length in size[::-1])
    boxes = [
        np.array([x, y, x, y])
        + rng.uniform(0, 0.3, 4) * max_box_length
        + np.array([0, 0, 0.7, 0.7]) * max_box_length
        for x, y in itertools.product(xs, ys)
    ]
    rects = _C.compute_tile_rects(size, tile_size, False)
    detections = [[] for _ in rects]
    for tile_detections, rect in zip(detections, rects, strict=True):
        for index, box in enumerate(boxes):
            tile_detections += simulate_exact_detections(rect, box, label=index % 2)
    if not has_full_image_detections:
        detections[0] = []
    merged = _C.merge_tile_detections(rects, detections, tile_size)
    assert len(merged) == len(boxes)
    for actual in merged:
        index = np.abs(np.array(boxes) - actual.box).max(1).argmin()
        box = boxes[index]
        assert (actual.box, actual.label) == (pytest.approx(box, abs=0.01), index % 2)
        assert [(point.x, point.y) for point in actual.keypoints] == [
            pytest.approx(expected, abs=0.01) for expected in (box[:2] + 1, box[2:] - 1)
        ]
        assert np.mean((np.array(actual.box_mask) > 0.5) == make_ellipse_mask(box, box)) > 0.95


def simulate_noisy_detections(rect, box, rng):
    """Return the part of `box` in `rect`, with Gaussian noise (std 3% of its size) on each edge."""
    clipped = clip_to_tile(box, rect)
    lengths = np.tile(clipped[2:] - clipped[:2], 2)
    noisy_box = (clipped + rng.normal(0, 0.03, 4) * lengths).clip(0, rect.size[::-1] * 2)
    score = rng.uniform(0.6, 1)
    return [make_detection(noisy_box, score, label=1)] if lengths.min() >= 4 else []


@pytest.mark.parametrize("has_full_image_detections", [False, True])
def test_merge_of_noisy_fragments_recovers_long_thin_objects(has_full_image_detections):
    rng, rects = np.random.default_rng(0), _C.compute_tile_rects((1200, 1200), 256, False)
    failure_count = 0
    for trial in range(1000):
        size = np.array([rng.uniform(200, 1000), rng.uniform(10, 40)])
        if trial % 2:
            size = size[::-1]
        corner = rng.uniform(0, 1200 - size)
        box = np.r_[corner, corner + size]
        detections = [simulate_noisy_detections(rect, box, rng) for rect in rects]
        if not has_full_image_detections:
            detections[0] = []
        merged = _C.merge_tile_detections(rects, detections, 256)
        if len(merged) != 1 or (np.abs(merged[0].box - box) > 0.15 * np.tile(size, 2)).any():
            failure_count += 1
    assert failure_count < 10


@pytest.mark.parametrize("score", [0.9, 0.3])
@pytest.mark.parametrize("boundary_gap", [0, 6, 20])
def test_merge_prefers_full_box_to_fragment_near_boundary(boundary_gap, score):
    rects = _C.compute_tile_rects((256, 832), 256, False)
    full_box, fragment_box = (40, 100, 800, 120), (40, 100, 256 - boundary_gap, 120)
    detections = [
        [make_detection(full_box, score, label=1)],
        [make_detection(fragment_box, score=0.95, label=1)],
    ]
    (actual,) = _C.merge_tile_detections(rects, [*detections, [], [], []], 256)
    assert actual.box == full_box
    assert actual.score > 0.8


def test_merge_drops_narrower_fragment_inside_full_box():
    rects = _C.compute_tile_rects((448, 256), 256, False)  # the second tile starts at y = 192
    fragment, full_box = (
        make_detection([80, 170, 110, 254], score=0.99, label=1),
        (50, 170, 150, 340),
    )
    detections = [[make_detection(full_box, score=0.9, label=1)], [fragment], []]
    (actual,) = _C.merge_tile_detections(rects, detections, 256)
    assert actual.box == full_box


@pytest.mark.parametrize("has_full_image_detections", [False, True])
def test_merge_of_noisy_fragments_joins_diagonal_lines(has_full_image_detections):
    rng, rects = np.random.default_rng(0), _C.compute_tile_rects((1000, 1000), 400, False)
    failure_count = 0
    for _ in range(500):
        points, detections = np.linspace(*rng.uniform(20, 980, (2, 2)), 300), []
        for rect in rects:
            origin = np.array([rect.x, rect.y])
            visible = points[((points > origin) & (points < origin + rect.size[::-1])).all(1)]
            is_detected = len(visible) > 0 and np.ptp(visible, axis=0).max() > 70
            box = np.r_[visible.min(0) - 5, visible.max(0) + 5] if is_detected else np.zeros(4)
            detections.append(simulate_noisy_detections(rect, box, rng))
        if not has_full_image_detections:
            detections[0] = []
        if len(_C.merge_tile_detections(rects, detections, 400)) > 1:
            failure_count += 1
    assert failure_count < 10


def test_merge_drops_fragment_where_neighboring_tile_detects_nothing():
    rects = _C.compute_tile_rects((100, 175), 100, False)
    fragment = make_detection([0, 10, 12, 40], score=0.9, label=1)
    interior_detection = make_detection([20, 50, 30, 90], score=0.9, label=1)
    merged = _C.merge_tile_detections(rects, [[], [interior_detection], [fragment]], 100)
    assert [detection.box for detection in merged] == [(20, 50, 30, 90)]


@pytest.mark.parametrize("compact", [False, True])
def test_image_smaller_than_tile_matches_untiled_result(compact):
    model = nopad.from_torchvision(make_small_rcnn(stages=(1, 2), heads=("mask", "keypoint")))
    images = make_random_images()
    expected, actual = (
        nopad.Detector(model, tile=tile, compact_masks=compact)(images) for tile in (None, 200)
    )
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("architecture", ["fcos", "ssd"])
def test_tiled_detections_match_detections_on_cropped_tile(architecture):
    model, image = nopad.from_torchvision(make_dense_model(architecture)), torch.rand(3, 128, 224)
    (actual,) = nopad.Detector(model, tile=128)([image])
    (second_tile,) = nopad.Detector(model)([image[..., 96:]])
    boxes = second_tile["boxes"]
    # Boxes in the overlap of the tiles, and large boxes, may be merged with other detections.
    is_unambiguous = (boxes[:, 0] > 40) & ((boxes[:, 2:] - boxes[:, :2]).amax(1) < 45)
    expected = boxes[is_unambiguous] + torch.tensor([96, 0, 96, 0])
    assert len(expected) > 0
    assert torch.cdist(expected, actual["boxes"], 1).amin(1).max() < 1e-3
    (limited,) = nopad.Detector(model, tile=128, detections_per_image=3)([image])
    assert len(limited["boxes"]) == 3


@pytest.mark.parametrize("family", ["rcnn", "fcos", "detr"])
def test_tile_size_of_model_is_used_by_model_detector_and_cli(family, detect, tmp_path):
    model, (image,) = make_wrapped_model(family).eval(), make_smooth_images([(100, 230)])
    untiled, expected = (nopad.Detector(model, tile=tile)([image]) for tile in (None, 96))
    model.tile = 96
    with pytest.raises(
        (ValueError, TypeError), match=r"no tiled inference|is a transformer detector"
    ):
        nopad.to_torchvision(model)
    file = tmp_path / "model"
    nopad.save(model, file)
    for detector in (nopad.Detector(file), model, nopad.load(file).eval()):
        assert_same_detections(detector([image]), expected)
    assert_same_detections(nopad.Detector(file, tile=0)([image]), untiled)
    Image.fromarray(image.permute(1, 2, 0).numpy()).save(tmp_path / "a.png")
    (entry,) = detect("--model", file, tmp_path / "a.png").entries
    assert [detection["box"] for detection in entry["detections"]] == expected[0]["boxes"].tolist()


def test_tiled_detector_returns_compact_masks_by_default():
    model, images = make_wrapped_model("rcnn"), make_random_images([(100, 230)])
    (compact,) = nopad.Detector(model, tile=96)(images)
    (full,) = nopad.Detector(model, tile=96, compact_masks=False)(images)
    assert "masks" not in compact
    pasted = nopad.ops.paste_masks(compact["box_masks"], compact["boxes"], (100, 230))
    torch.testing.assert_close(pasted, full["masks"])


def test_detect_commands_with_tile_find_small_objects_in_large_image(detect, tmp_path):
    image = Image.new("RGB", (4000, 1500), "gray")
    corners = [(100, 80), (1700, 500), (3650, 1150)]
    for corner in corners:
        image.paste(Image.open(SAMPLES / "astronaut.png").resize((300, 300)), corner)
    file = tmp_path / "large.jpg"
    image.save(file)
    (entry,) = detect(
        "--tile", "512", "--threshold", "0.5", "--batch-pixels", "500000", file
    ).entries
    centers = (
        torch.tensor([detection["box"] for detection in entry["detections"]]).view(-1, 2, 2).mean(1)
    )
    distances = torch.cdist(centers, torch.tensor(corners) + 150.0)
    assert max(distances.amin(0).max(), distances.amin(1).max()) < 150


def test_tiled_mosaic_ap_is_close_to_that_of_separate_images(real_data, tmp_path):
    directory = real_data / "pennfudan"
    separate_metrics = nopad.evaluate(
        images=directory / "images", annotations=directory / "val.json"
    )
    write_mosaic(directory / "images", json.loads((directory / "val.json").read_text()), tmp_path)
    assert nopad.evaluate(data=tmp_path, tile=512)["AP50"] > separate_metrics["AP50"] - 0.05


@pytest.mark.parametrize("option", [{"tile": 31}, {"detections_per_image": 0}])
def test_out_of_range_option_error_mentions_option(option):
    with pytest.raises(ValueError, match=f"{next(iter(option))} must be from"):
        nopad.Detector(**option)
