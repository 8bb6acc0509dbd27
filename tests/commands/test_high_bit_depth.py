"""Scaling of high-bit-depth pixels to uint8.

The white level (`white`, --white) is the value that maps to 255. A hot pixel is a sensor defect
with an outlying value.
"""

from itertools import pairwise

import numpy as np
import pytest
import tifffile
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import nopad
from commands import data_flags, run_nopad, write_squares
from models import make_small_rcnn
from nopad._images.inputs import convert_to_chw
from nopad._training.trainer import Trainer

pytestmark = pytest.mark.filterwarnings("ignore:.*are interpreted")


def convert_to_uint8(pixels):
    return convert_to_chw(pixels, channels=1, name="image")[0].numpy().astype(int)


@given(
    bit_depth=st.integers(8, 14),
    hot_value=st.integers(0, 65535),
    hot_pixel_count=st.integers(1, 16),
)
def test_hot_pixels_do_not_change_integer_scale(bit_depth, hot_value, hot_pixel_count):
    expected = np.random.default_rng(0).integers(256, size=(40, 60))
    pixels = (expected << bit_depth - 8).astype(np.uint16)
    pixels[0, :hot_pixel_count] = hot_value
    assert (convert_to_uint8(pixels)[1:] == expected[1:]).all()


@pytest.mark.parametrize(("white_level", "outlier"), [(1, 20), (1, -3), (1, np.inf), (255, 1e4)])
def test_single_outlier_does_not_change_float_scale(white_level, outlier):
    expected = np.random.default_rng(0).integers(256, size=(40, 60))
    pixels = (expected * white_level / 255).astype(np.float32)
    pixels[0, 0] = outlier
    assert (convert_to_uint8(pixels)[1:] == expected[1:]).all()


def test_small_bright_object_sets_bit_depth():
    pixels = np.full((1500, 1500), 980, np.uint16)
    pixels[100:110, 200:210] = 3500
    actual = convert_to_uint8(pixels)
    assert (actual[0, 0], actual[105, 205]) == (980 // 16, 3500 // 16)  # scaled as 12-bit data


def test_brightness_changes_gradually_with_hot_pixel_count():
    pixels, brightness_levels = np.full((128, 128), 4000, np.uint16), []
    for hot_pixel_count in range(200):
        pixels[::2].flat[:hot_pixel_count] = 65535
        brightness_levels.append(convert_to_uint8(pixels)[-1, -1])
    assert (brightness_levels[0], brightness_levels[-1]) == (250, 15)
    assert all(current >= 0.95 * previous - 1 for previous, current in pairwise(brightness_levels))


def test_trained_model_stores_and_applies_dataset_white_level(detect, tmp_path, monkeypatch):
    dataset_flags = data_flags(tmp_path, write_squares(tmp_path, 2))
    for name, max_value in (("0.png", 4000), ("1.png", 800)):  # a bright and a dark image
        pixels = np.full(Image.open(tmp_path / name).size[::-1], max_value, np.uint16)
        pixels[10:30, 20:40] //= 2
        Image.fromarray(pixels).save(tmp_path / name)
    nopad.save(nopad.from_torchvision(make_small_rcnn(stages=(1,))), tmp_path / "initial")
    original_step, max_values = Trainer.step, []

    def record_max_and_step(trainer, images, *args):
        max_values.extend(int(image.max()) for image in images)
        return original_step(trainer, images, *args)

    monkeypatch.setattr(Trainer, "step", record_max_and_step)
    flags = ("--weights", tmp_path / "initial", "--output", tmp_path / "run", "--epochs", 1)
    # --augment with no values disables augmentation.
    result = run_nopad("train", *dataset_flags, *flags, "--augment")
    assert ("0 to 4095" in result.stdout, "interpreted as 10" in result.stderr) == (True, False)
    assert sorted(max_values) == [50, 250]
    run_nopad(
        "train",
        *dataset_flags,
        *flags,
        "--augment",
        "--white",
        8192,
        "--output",
        tmp_path / "other",
    )
    assert sorted(max_values[2:]) == [25, 125]

    model_path, dark_image = tmp_path / "run/model.safetensors", tmp_path / "1.png"
    detector = nopad.Detector(model_path)
    (expected,) = detector(torch.from_numpy(pixels // 16).byte().expand(3, -1, -1))
    torch.testing.assert_close(detector([dark_image, pixels]), [expected] * 2, rtol=0, atol=0)
    (entry,) = detect("--model", model_path, dark_image).entries
    assert [detection["box"] for detection in entry["detections"]] == expected["boxes"].tolist()
    assert ("warnings" in entry, nopad.load(model_path).white) == (False, 4096)


def test_evaluate_applies_white_level_of_model(tmp_path):
    model = nopad.from_torchvision(make_small_rcnn(stages=(1,), box_detections_per_img=3))
    model.white, model.class_names = 4096, ["background", "a", "b", "c"]
    pixels = np.random.default_rng(0).integers(1000, size=(60, 80), dtype=np.uint16)
    tifffile.imwrite(tmp_path / "a.tif", pixels)
    (result,) = nopad.Detector(model)(torch.from_numpy(pixels // 16).byte().expand(3, -1, -1))
    boxes = torch.cat([result["boxes"][:, :2], result["boxes"][:, 2:] - result["boxes"][:, :2]], 1)
    boxes_and_labels = zip(boxes.tolist(), result["labels"].tolist(), strict=True)
    document = {
        "images": [{"id": 1, "file_name": "a.tif"}],
        "categories": [{"id": id, "name": name} for id, name in enumerate("abc", 1)],
        "annotations": [
            {"image_id": 1, "category_id": id, "bbox": box} for box, id in boxes_and_labels
        ],
    }
    annotations_path = data_flags(tmp_path, document)[-1]
    assert nopad.evaluate(model, images=tmp_path, annotations=annotations_path)[
        "AP"
    ] == pytest.approx(1)


def test_saturated_image_uses_estimated_white_level(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", np.full((40, 60), 200 * 256, np.uint16))
    with pytest.warns(UserWarning, match="interpreted as 16-bit"):
        assert nopad.read_image(tmp_path / "a.tif", white=4096).unique().tolist() == [200]
