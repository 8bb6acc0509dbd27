"""Tests of `nopad.Detector`, the C++ inference runtime: determinism, threading and dtypes."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torchvision.ops import box_iou

import nopad
from models import assert_same_detections, detect_unbatched, make_random_images, make_small_rcnn
from threads import run_with_threads


def assert_bitwise_equal(actual, expected):
    assert all(len(result["scores"]) for result in expected)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("size_divisible", "precision"), [(1, "exact"), (32, "exact"), (1, "fast"), (32, "int8")]
)
@pytest.mark.parametrize("resnet", ["basic", "bottleneck"])
def test_detector_is_bitwise_invariant_to_batch_order_and_thread_count(
    resnet, size_divisible, precision
):
    torchvision_model = make_small_rcnn(
        resnet, rpn_pre_nms_top_n_test=101, rpn_post_nms_top_n_test=37
    )
    detector = nopad.Detector(
        nopad.from_torchvision(torchvision_model, size_divisible), precision=precision
    )
    images = make_random_images()
    unbatched = run_with_threads(1, lambda: [detector([image])[0] for image in images])
    for threads, order in ((1, (0, 1, 2, 3)), (2, (3, 1, 1)), (16, (2, 0, 3, 1, 0))):
        batch = [images[index] for index in order]
        actual = run_with_threads(threads, lambda batch=batch: detector(batch))
        assert_bitwise_equal(actual, [unbatched[index] for index in order])


@pytest.mark.cpu_only
def test_group_norm_on_mostly_constant_image_matches_float64():
    norm = partial(torch.nn.GroupNorm, 8)
    torchvision_model = make_small_rcnn(norm=norm, stages=(1,), min_size=800, max_size=1066)
    image = torch.ones(3, 800, 1066)
    image[:, 250:550, 400:700] = torch.rand(3, 300, 300)
    model = nopad.from_torchvision(torchvision_model, size_divisible=32)
    expected, actual = (nopad.Detector(model, threads=count)([image]) for count in (1, 2))
    assert_bitwise_equal(actual, expected)
    assert_same_detections(expected, detect_unbatched(torchvision_model.double(), [image.double()]))


@pytest.mark.cpu_only
def test_chunked_mask_and_keypoint_heads_match_unchunked():
    """The heads process more than 1024 boxes in chunks."""
    rpn_options = {
        "rpn_pre_nms_top_n_test": 1100,
        "rpn_post_nms_top_n_test": 1100,
        "rpn_nms_thresh": 1,
    }
    torchvision_model = make_small_rcnn(
        stages=(1,), heads=("mask", "keypoint"), box_score_thresh=0, box_nms_thresh=1, **rpn_options
    )
    model, images = nopad.from_torchvision(torchvision_model), make_random_images([(60, 80)])
    (expected,), (actual,) = (
        nopad.Detector(model, detections_per_image=max_detections, compact_masks=True)(images)
        for max_detections in (1000, 1100)
    )
    assert len(actual["box_masks"]) == len(actual["keypoints"]) == 1100
    assert_bitwise_equal([{key: value[:1000] for key, value in actual.items()}], [expected])


@pytest.mark.cpu_only
def test_detector_with_sub_batches_preserves_image_order():
    torchvision_model = make_small_rcnn(stages=(1,), min_size=800, max_size=1000)
    detector = nopad.Detector(nopad.from_torchvision(torchvision_model))
    images = make_random_images()
    images += images[:1]
    assert_bitwise_equal(detector(images), [detector([image])[0] for image in images])


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("image_count", "options", "expected_threads"),
    [(4, {}, 2), (3, {}, 1), (4, {"batch_pixels": 1}, 1)],
)
def test_sub_batches_run_in_parallel_only_when_balanced(image_count, options, expected_threads):
    """With 2 threads, 4 equal images split evenly into sub-batches, but 3 do not."""
    detector = nopad.Detector(nopad.from_torchvision(make_small_rcnn()), threads=2, **options)
    images = [torch.rand(3, 90, 120) for _ in range(image_count)]
    with torch.profiler.profile() as profile, torch.autocast("cpu"):
        actual = detector(images)
    anchor_events = [event for event in profile.events() if event.name == "nopad::grid_anchors"]
    assert len({event.thread for event in anchor_events}) <= expected_threads
    # Each sub-batch generates its anchors once. With batch_pixels=1, each image is a sub-batch.
    assert len(anchor_events) == (image_count if options else expected_threads)
    assert_bitwise_equal(actual, [detector([image])[0] for image in images])


@pytest.mark.cpu_only
def test_detector_propagates_error_from_any_thread():
    detector = nopad.Detector(nopad.from_torchvision(make_small_rcnn()), threads=2)
    valid_image, overflowing_image = torch.rand(3, 90, 120), torch.full((3, 90, 120), -3e38)
    threads = torch.get_num_threads()
    for images in ([valid_image, overflowing_image], [overflowing_image, valid_image]):
        with pytest.raises(ValueError, match="not finite"):
            detector(images)
    assert torch.get_num_threads() == threads
    assert_bitwise_equal(detector([valid_image, valid_image]), detector([valid_image]) * 2)


@pytest.mark.cpu_only
def test_concurrent_calls_match_sequential_calls():
    detector = nopad.Detector(nopad.from_torchvision(make_small_rcnn()))
    images = make_random_images() * 4
    expected = [detector([image])[0] for image in images]
    with ThreadPoolExecutor(4) as pool:
        assert_bitwise_equal(list(pool.map(lambda image: detector([image])[0], images)), expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_detector_returns_float32_boxes_close_to_reference(device, dtype):
    model, images = nopad.from_torchvision(make_small_rcnn(stages=(1, 2))), make_random_images()[:2]
    results = nopad.Detector(model, device=device, dtype=dtype)(images)
    for actual, expected in zip(results, nopad.Detector(model, device=device)(images), strict=True):
        assert (actual["boxes"].dtype, actual["scores"].dtype) == (torch.float32, torch.float32)
        assert not torch.equal(actual["scores"], expected["scores"])
        assert box_iou(expected["boxes"], actual["boxes"]).amax(1).median() > 0.9


def test_detector_rejects_integer_dtype():
    with pytest.raises(ValueError, match="dtype must be float32, bfloat16 or float16, got Int"):
        nopad.Detector(dtype=torch.int32)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "int4"}, 'precision must be "exact", "fast" or "int8", got \'int4\''),
        ({"precision": "fast", "dtype": torch.bfloat16}, "so dtype must be float32, got BFloat16"),
    ],
)
def test_detector_rejects_unsupported_precision(options, message):
    with pytest.raises(ValueError, match=message):
        nopad.Detector(**options)


@pytest.mark.cpu_only
def test_detector_rejects_unknown_cpu_feature_in_environment_variable(monkeypatch):
    monkeypatch.setenv("NOPAD_CPU_WITHOUT", "sse")
    with pytest.raises(ValueError, match="NOPAD_CPU_WITHOUT must be amx, vnni or mmla, got sse"):
        nopad.Detector(precision="fast")
