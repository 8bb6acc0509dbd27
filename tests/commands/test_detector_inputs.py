"""`Detector`, `read_image` and `draw` on each supported input type."""

import copy
import itertools
import pickle
import shutil
import tracemalloc

import numpy as np
import pytest
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image

import nopad
from commands import SAMPLES
from dense_models import make_dense_model
from models import make_random_images, make_small_rcnn
from mosaics import make_detection
from nopad import _C, ops
from query_models import make_processor, make_transformers_model

IMAGE_PATH = SAMPLES / "astronaut.png"


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_all_image_types_give_identical_detections():
    detector, pil_image = nopad.Detector(), Image.open(IMAGE_PATH)
    array = np.asarray(pil_image)
    tensor = torch.tensor(array).permute(2, 0, 1)
    assert torch.equal(nopad.read_image(IMAGE_PATH), tensor)
    (expected,) = detector([tensor])
    negative_stride_array = array[..., ::-1].copy()[..., ::-1]
    inputs = [
        str(IMAGE_PATH),
        IMAGE_PATH,
        pil_image,
        pil_image.convert("RGBA"),
        array,
        negative_stride_array,
        array / 255,
        array.astype(np.uint16) * 257,
    ]
    assert_identical(detector(iter([*inputs, tensor] * 2)), [expected] * 18)
    for single_image in (str(IMAGE_PATH), pil_image, array, array[None], tensor):
        assert_identical(detector(single_image), [expected])
    torch.testing.assert_close(
        detector([IMAGE_PATH, tensor / 255]), [expected] * 2, rtol=0, atol=0.01
    )
    assert_identical(*detector([pil_image.convert("L"), np.asarray(pil_image.convert("L"))]))


@pytest.mark.parametrize(
    "index",
    [np.s_[:], np.s_[..., ::-1], np.s_[9:300, 40:], np.s_[9:, :333, ::-1], np.s_[::2], np.s_[::-1]],
    ids=["whole", "reversed", "crop", "reversed crop", "every other row", "flipped"],
)
@pytest.mark.parametrize("tile", [0, 320])
def test_array_view_gives_detections_of_its_tensor(index, tile):
    detector = nopad.Detector(tile=tile, score_threshold=0.01)
    view = np.asarray(Image.open(IMAGE_PATH))[index]
    expected = detector([torch.tensor(view.copy()).permute(2, 0, 1)])
    assert len(expected[0]["scores"]) > 0
    assert_identical(detector([view, view]), expected * 2)


def test_cropped_bgr_frame_is_not_copied():
    detector, frame = nopad.Detector(), np.zeros((2000, 3000, 3), np.uint8)
    frame = pickle.loads(pickle.dumps(frame))  # This also makes a new dtype object.
    tracemalloc.start()
    detector(frame[10:, 10:, ::-1])
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < frame.nbytes / 10


@pytest.mark.parametrize(
    ("image", "error", "message"),
    [
        ("absent.jpg", ValueError, "absent.jpg: no such file"),
        (
            np.zeros((3, 40, 50), np.uint8),
            ValueError,
            r"image 1 must be an array of .* got \(3, 40, 50\)",
        ),
        (np.zeros((0, 5, 3)), ValueError, "image 1 must be an array"),
        (np.full((9, 9, 3), -2.0), ValueError, "image 1: float64 pixel values"),
        (np.array([["a"]]), TypeError, "image 1 must be an array of numbers"),
        (None, TypeError, "image 1 must be a path"),
    ],
)
def test_invalid_image_error_mentions_index(image, error, message):
    with pytest.raises(error, match=message):
        nopad.Detector()([IMAGE_PATH, image])


def test_wrong_option_type_error_mentions_option():
    with pytest.raises(TypeError, match="invalid type for threads: str '2'"):
        nopad.Detector(threads="2")


def test_exif_orientation_is_applied_to_pil_image(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # Rotate 90 degrees clockwise.
    Image.new("RGB", (50, 30)).save(file := tmp_path / "phone.jpg", exif=exif)
    assert nopad.read_image(file).shape == (3, 50, 30)
    assert nopad.draw(Image.open(file), {"boxes": torch.zeros(0, 4)}).size == (30, 50)


@pytest.mark.parametrize("family", ["rcnn", "one-stage", "detr"])
def test_per_call_score_threshold_overrides_default(family):
    model = {
        "rcnn": lambda: nopad.from_torchvision(make_small_rcnn(stages=(1,))),
        "one-stage": lambda: nopad.from_torchvision(make_dense_model("fcos")),
        "detr": lambda: nopad.from_transformers(
            make_transformers_model("detr"), make_processor("detr")
        ),
    }[family]()
    images = make_random_images()[:1]
    scores = nopad.Detector(model, score_threshold=0)(images)[0]["scores"]
    detector = nopad.Detector(model, score_threshold=scores[5].item())
    for threshold, expected_count in ((scores[9].item(), 9), (scores[2].item(), 2), (None, 5)):
        assert_identical(
            detector(images, score_threshold=threshold)[0]["scores"], scores[:expected_count]
        )
    with pytest.raises(ValueError, match="score_threshold must be from 0 to 1"):
        detector(images, score_threshold=50)


def test_pickled_detector_keeps_model_and_options(tmp_path):
    model, images = nopad.from_torchvision(make_small_rcnn(stages=(1,))), make_random_images()
    nopad.save(model, file := tmp_path / "model")
    detectors = [
        nopad.Detector(model_source, tile=64, detections_per_image=4)
        for model_source in (model, file, file.read_bytes())
    ]
    pickles = [pickle.dumps(detector) for detector in detectors]
    shutil.copy(_C.default_model_path(), file)
    for clone in (
        *map(pickle.loads, pickles),
        copy.copy(detectors[1]),
        copy.deepcopy(detectors[0]),
    ):
        assert_identical(clone(images), detectors[0](images))
    with pytest.raises(ValueError, match="has changed since"):
        pickle.dumps(detectors[1])


def test_draw_filters_by_threshold_and_preserves_input():
    image, masks = np.zeros((100, 200, 3), np.uint8), torch.zeros(2, 1, 100, 200)
    masks[:, :, 60:70, 40:50] = 1
    boxes = torch.tensor([[20.0, 20, 90, 90], [120, 20, 190, 90]])
    detections = {
        "boxes": boxes,
        "labels": torch.tensor([1, 1]),
        "scores": torch.tensor([0.9, 0.4]),
        "masks": masks,
    }
    is_drawn = np.asarray(nopad.draw(image, detections, ["background", "cat"])).any(2)
    assert is_drawn[80, 20]  # box outline
    assert is_drawn[65, 45]  # mask
    assert not is_drawn[75, 45]  # inside the box, outside the mask
    assert not is_drawn[:, 100:].any()  # the detection below the threshold
    assert np.asarray(nopad.draw(image, detections, score_threshold=0.3))[80, 120].any()
    assert not image.any()
    numpy_detections = {key: value.numpy() for key, value in detections.items()}
    assert nopad.draw(image, numpy_detections).tobytes() == nopad.draw(image, detections).tobytes()
    for overrides, message in (
        ({"boxes": boxes * torch.nan}, "not finite"),
        ({"masks": masks[..., :9]}, "masks must be"),
    ):
        with pytest.raises(ValueError, match=message):
            nopad.draw(image, detections | overrides)


@given(
    top_left_corners=st.lists(st.tuples(st.integers(-20, 220), st.integers(-20, 120)), max_size=30)
)
def test_box_text_labels_do_not_overlap_or_leave_image(top_left_corners):
    detections = [make_detection([x, y, x + 30, y + 30], 0.5, 0) for x, y in top_left_corners]
    box_labels = _C.draw_detections(
        torch.zeros(100, 200, 3, dtype=torch.uint8), detections, _C.ClassMetadata([], []), None
    )
    # Each text label is 12 x 50 pixels (height x width), in an image of 100 x 200.
    positions = _C.position_box_labels(box_labels, [(12, 50)] * len(detections), (100, 200))
    assert all(positions[:2])
    for x, y in filter(None, positions):
        assert 0 <= x <= 150
        assert 0 <= y <= 88
    for (x, y), (other_x, other_y) in itertools.combinations(filter(None, positions), 2):
        assert abs(x - other_x) >= 50 or abs(y - other_y) >= 12


def test_ops_exports_all_torchvision_names():
    assert all(hasattr(ops, name) for name in torchvision.ops.__all__)
    assert ops.box_iou is torchvision.ops.box_iou
    assert ops.nms is not torchvision.ops.nms


def test_detector_unpickles_state_of_earlier_release():
    detector_options = {"device": "cpu", "precision": "exact", "dtype": torch.float32, "threads": 1}
    state = (
        _C.default_model_path().read_bytes(),
        detector_options | {"classes": [1], "min_size": 64},
    )
    detector = object.__new__(nopad.Detector)
    detector.__setstate__(state)
    assert_identical(detector(IMAGE_PATH), nopad.Detector(min_size=64)(IMAGE_PATH))
    assert b"cnopad._detector\nDetector\n" in pickle.dumps(detector, protocol=2)
    assert detector.__getstate__() == state
