"""An imported YOLO receives the input range and channel order that it was trained on."""

import io
import json
import pickle
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

import nopad
from commands import SAMPLES, run_nopad
from models import assert_same_detections
from nopad import _C
from nopad._serialization.onnx_import import import_onnx
from single_level_yolo import (
    SingleLevelYolo,
    assert_same_scores,
    decode_output,
    export_yolo,
    make_image,
)
from tiny_yolo import export_onnx
from training_runs import BOX, record_run, write_dataset

pytestmark = pytest.mark.cpu_only

FIXTURES = Path(__file__).parents[1] / "fixtures"
MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
MEAN_NCHW, STD_NCHW = (torch.tensor(values).view(1, 3, 1, 1) for values in (MEAN, STD))
SWAP_AND_SCALE = torch.eye(3).flip(0).view(3, 3, 1, 1) / 255

# Each case is (the graph's preprocessing, the maximum input value, the implied channel order).
PREPROCESSING = {
    "none": (lambda x: x, 1, "rgb"),
    "divide": (lambda x: x / 255, 255, "rgb"),
    "multiply and clip": (lambda x: (x * (1 / 255)).clamp(0, 1), 255, "rgb"),
    "center": (lambda x: x / 127.5 - 1, 255, "rgb"),
    "normalize": (lambda x: (x - MEAN_NCHW) / STD_NCHW, 1, "rgb"),
    "normalize bytes": (lambda x: (x - 255 * MEAN_NCHW) / (255 * STD_NCHW), 255, "rgb"),
    "normalize bgr": (lambda x: (x - MEAN_NCHW.flip(1)) / STD_NCHW.flip(1), 1, "bgr"),
    "gather": (lambda x: x[:, [2, 1, 0]], 1, "bgr"),
    "flip and divide": (lambda x: x.flip(1) / 255, 255, "bgr"),
    "split": (lambda x: torch.cat((x / 255).split(1, 1)[::-1], 1), 255, "bgr"),
    "convolution": (lambda x: F.conv2d(x, SWAP_AND_SCALE), 255, "bgr"),
    "divide and gamma": (lambda x: (x / 255).sqrt(), 255, "rgb"),
    "divide and gray": (lambda x: torch.cat(3 * [(x / 255).mean(1, keepdim=True)], 1), 255, "rgb"),
    "16 bits": (lambda x: x / 65535, 65535, "rgb"),
    "normalize 12 bits": (lambda x: (x - 4095 * MEAN_NCHW) / (4095 * STD_NCHW), 4095, "rgb"),
}


@pytest.mark.parametrize("name", PREPROCESSING)
def test_detector_applies_graph_preprocessing_once(tmp_path, name):
    preprocess, max_value, channel_order = PREPROCESSING[name]
    module, image = SingleLevelYolo(preprocess=preprocess), make_image()
    path = export_yolo(tmp_path / "model.onnx", module)
    pixels = (image.flip(0) if channel_order == "bgr" else image) * (max_value / 255)
    expected = decode_output(module(pixels[None])[0])
    assert_same_scores(nopad.Detector(path)(image)[0], expected)
    assert_same_scores(nopad.load(path).eval()([image])[0], expected)


def test_detector_supports_graph_that_drops_fourth_channel(tmp_path):
    module, image = (
        SingleLevelYolo(preprocess=lambda x: x[:, :3] / 255),
        make_image(channel_count=4),
    )
    path = export_onnx(module, tmp_path / "model.onnx", torch.rand(1, 4, 64, 64))
    expected = decode_output(module(image[None].float())[0])
    assert_same_scores(nopad.Detector(path)(image)[0], expected)


def test_convert_reports_input_range_and_order_as_assumed_after_nonlinear_preprocessing(tmp_path):
    module = SingleLevelYolo(preprocess=lambda x: x - x.mean((2, 3), keepdim=True))
    path = export_yolo(tmp_path / "model.onnx", module, version="8.4.277")
    stdout = run_nopad("convert", path, "--output", tmp_path / "model.safetensors").stdout
    assert stdout.count("(assumed;") == 2


def test_training_keeps_input_convention_and_estimates_max_pixel_value(tmp_path):
    module = SingleLevelYolo(preprocess=lambda x: x.flip(1) / 255)
    source_path = export_yolo(tmp_path / "model.onnx", module, version="8.4.277")
    data = write_dataset(tmp_path / "data", 2 * [f"0 {BOX}"])
    for path in (tmp_path / "data/images").iterdir():
        pixels = make_image(channel_count=1)[0].numpy().astype(np.uint16) * 15 + 7
        Image.fromarray(pixels).save(path)
    args = ("--data", data, "--epochs", 1, "--val-fraction", 0, "--output", tmp_path / "run")
    record_run("--weights", source_path, *args)
    imported_config, trained_config = (
        json.loads(file.metadata["config"])
        for file in (
            import_onnx(source_path, "detector"),
            _C.ModelFile.read(tmp_path / "run/model.safetensors"),
        )
    )
    # "white" is the pixel value that maps to 1.0 in images with more than 8 bits.
    assert (
        imported_config["transform"].pop("white"),
        trained_config["transform"].pop("white"),
    ) == (65536, 4096)
    assert (
        trained_config["transform"]["channel_order"],
        trained_config["transform"]["std"][0],
    ) == ("bgr", 1 / 255)
    assert trained_config == imported_config


def prepend_swap_and_scale(source_path, target_path, factor):
    model = onnx.load(source_path)
    graph, name = model.graph, model.graph.input[0].name
    constants = {"order": np.array([2, 1, 0]), "factor": np.float32(factor)}
    graph.initializer.extend(
        onnx.numpy_helper.from_array(array, key) for key, array in constants.items()
    )
    graph.node.insert(0, onnx.helper.make_node("Gather", ["pixels", "order"], ["swapped"], axis=1))
    graph.node.insert(1, onnx.helper.make_node("Mul", ["swapped", "factor"], [name]))
    graph.input[0].name = "pixels"
    onnx.save(model, target_path)
    return target_path


@pytest.mark.filterwarnings("ignore:.*80 classes")
@pytest.mark.parametrize(("name", "factor"), [("yolov5n", 1 / 255), ("yolox_nano", 255)])
def test_real_model_with_prepended_preprocessing_matches_original(
    real_data, tmp_path, name, factor
):
    source_path, image_path = real_data / f"models/{name}.onnx", SAMPLES / "astronaut.png"
    edited = prepend_swap_and_scale(source_path, tmp_path / "edited.onnx", factor)
    assert_same_detections(
        nopad.Detector(edited)(image_path), nopad.Detector(source_path)(image_path)
    )


def test_input_options_override_inferred_convention_and_are_stored(tmp_path):
    module, image, output = SingleLevelYolo(), make_image(), tmp_path / "model.safetensors"
    path = export_yolo(tmp_path / "model.onnx", module)
    expected = decode_output(module((image.flip(0) / 255 - MEAN_NCHW) / STD_NCHW)[0])
    options = {"mean": MEAN, "std": STD, "channel_order": "bgr"}

    stdout = run_nopad("convert", path, "--output", output).stdout
    assert "Input values: 0 to 1 (assumed; override with --mean and --std)" in stdout
    assert "Channel order: rgb (assumed; override with --channel-order)" in stdout
    assumptions = json.loads(_C.ModelFile.read(output).metadata["assumptions"])
    assert assumptions == ["input_range", "channel_order"]
    for model in (path, output):
        detector = pickle.loads(pickle.dumps(nopad.Detector(model, **options)))
        assert_same_scores(detector(image)[0], expected)

    args = ("--mean", *MEAN, "--std", *STD, "--channel-order", "bgr")
    assert "assumed" not in run_nopad("convert", path, "--output", output, *args).stdout
    assert_same_scores(nopad.Detector(output)(image)[0], expected)
    assert "0 to 255\n" in run_nopad("convert", path, "--output", output, "--std", "1/255").stdout


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mean": [123.7, 116.3, 103.5]}, "mean is for values from 0 to 1"),
        ({"std": 255}, "std is for values from 0 to 1"),
        ({"std": float("nan")}, "std is for values from 0 to 1"),
        ({"mean": [0.5, 0.5]}, "each of the 3 channels, got 2"),
        ({"channel_order": "gbr"}, 'must be "rgb" or "bgr", got "gbr"'),
    ],
    ids=str,
)
def test_detector_rejects_invalid_input_option(options, message):
    with pytest.raises(ValueError, match=message):
        nopad.Detector(FIXTURES / "version_3_yolo_detect.safetensors", **options)


@pytest.mark.filterwarnings("ignore:.*80 classes")
@pytest.mark.parametrize(
    "options", [{}, {"channel_order": "rgb"}, {"mean": [0, 0.05, 0.2]}], ids=str
)
def test_model_format_3_yolox_matches_new_import(real_data, options):
    """The file in format version 3 converts RGB to BGR in its graph, and not in its config."""
    format_3_detections, onnx_detections = (
        nopad.Detector(real_data / "models" / name, **options)(SAMPLES / "astronaut.png")
        for name in ("yolox_nano_23a20ff.safetensors", "yolox_nano.onnx")
    )
    assert_same_detections(format_3_detections, onnx_detections)


@pytest.mark.parametrize("channel_order", [[2, 1, 0, 3], [0, 1], [0, 1, 2, 3, 4]], ids=str)
def test_multichannel_input_order_matches_ultralytics(tmp_path, channel_order):
    module, image = (
        SingleLevelYolo(channel_count=len(channel_order)),
        make_image(len(channel_order)),
    )
    path = export_yolo(tmp_path / "model.onnx", module, author="Ultralytics", version="8.4.190")
    expected, detector = (
        decode_output(module(image[channel_order][None] / 255)[0]),
        nopad.Detector(path),
    )
    assert_same_scores(detector(image)[0], expected)
    (detections,) = detector.native.detect([image.permute(1, 2, 0).contiguous()])
    assert [detection.score for detection in detections] == pytest.approx(
        expected["scores"].tolist(), abs=1e-4
    )


def test_16_bit_input_keeps_high_byte(tmp_path):
    """The network receives `pixel >> 8`, as in Ultralytics, even if the image uses only 12 bits."""
    module, pixels = SingleLevelYolo(channel_count=1), make_image(channel_count=1).int() * 15 + 7
    path = export_yolo(tmp_path / "model.onnx", module, version="8.4.277")
    Image.fromarray(pixels[0].numpy().astype(np.uint16)).save(tmp_path / "a.png")
    expected = decode_output(module((pixels >> 8)[None] / 255)[0], nms_threshold=1)
    assert_same_scores(nopad.Detector(path, nms_threshold=1)(tmp_path / "a.png")[0], expected)


def test_size_dependent_model_is_padded_to_exported_size(tmp_path):
    module = SingleLevelYolo(block=lambda x: x - x.sum((2, 3), keepdim=True) / 64)
    path, image = export_yolo(tmp_path / "model.onnx", module), make_image(size=(20, 64))
    with pytest.warns(UserWarning, match="padded to the exported size of 64 x 64"):
        (actual,) = nopad.Detector(path)(image)
    expected = decode_output(module(F.pad(image, (0, 0, 22, 22), value=114)[None] / 255)[0])
    assert_same_scores(actual, expected)
    with warnings.catch_warnings(action="ignore"), pytest.raises(ValueError, match="only at its"):
        nopad.Detector(path, max_size=128)


def test_detector_accepts_encoded_image_bytes_and_files(tmp_path):
    detector, image = nopad.Detector(FIXTURES / "version_3_yolo_detect.safetensors"), make_image()
    Image.fromarray(image.permute(1, 2, 0).numpy()).save(path := tmp_path / "a.png")
    data, expected = path.read_bytes(), detector(image)
    for encoded in (data, bytearray(data), memoryview(data), io.BytesIO(data)):
        torch.testing.assert_close(detector(encoded), expected, rtol=0, atol=0)
    with path.open("rb") as file:
        torch.testing.assert_close(detector([data, file]), 2 * expected, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["model.onnx", "MODEL.ONNX"])
def test_save_and_convert_reject_onnx_output_path(tmp_path, name):
    source_path, output = export_yolo(tmp_path / "source.onnx", SingleLevelYolo()), tmp_path / name
    with pytest.raises(ValueError, match=r"use the name \w+\.safetensors"):
        nopad.save(nopad.load(source_path), output)
    assert "does not export ONNX" in run_nopad("convert", source_path, "--output", output).stderr
    assert not output.exists()
