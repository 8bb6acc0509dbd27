"""Detectors and networks with precision="int8", compared with "exact" (float32)."""

import ctypes
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchvision.ops import box_iou

import nopad
from commands import SAMPLES
from dense_models import make_dense_model
from models import make_random_images
from packed_conv import KERNELS, compute_relative_error
from threads import run_with_threads

DETR_MODEL_ID = "facebook/detr-resnet-50"

pytestmark = pytest.mark.cpu_only
requires_int8_kernels = pytest.mark.skipif(
    set(KERNELS.values()) <= {"float32"}, reason="this processor has no int8 kernels"
)


@pytest.fixture(scope="module", params=["default", "yolov5n", "yolox_nano", "detr"])
def model_and_options(request):
    if request.param == "detr":
        return DETR_MODEL_ID, {"min_size": 320}
    if request.param == "default":
        # None selects the bundled default model.
        return None, {}
    return request.getfixturevalue("real_data") / f"models/{request.param}.onnx", {}


@pytest.fixture(scope="module")
def exact_detector(model_and_options):
    model, options = model_and_options
    return nopad.Detector(model, score_threshold=0.05, **options)


@pytest.fixture(scope="module", params=KERNELS, ids=KERNELS.values())
def int8_detector(request, model_and_options):
    model, options = model_and_options
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NOPAD_CPU_WITHOUT", request.param)
        return nopad.Detector(model, score_threshold=0.05, precision="int8", **options)


def assert_all_matched(detections, candidates, min_score):
    """Assert that each detection with score >= `min_score` has a matching candidate."""
    is_confident = detections["scores"] >= min_score
    ious = box_iou(detections["boxes"][is_confident], candidates["boxes"])
    labels_match = detections["labels"][is_confident, None] == candidates["labels"]
    score_errors = (detections["scores"][is_confident, None] - candidates["scores"]).abs()
    assert ((ious > 0.75) & labels_match & (score_errors < 0.1)).any(1).all()


def make_test_images():
    sample = nopad.read_image(SAMPLES / "astronaut.png")
    padding = (256, 256, 64, 64)
    return {
        "photo": sample,
        "very dark": sample // 8,
        "photo with black border": F.pad(sample, padding),
        "photo with white border": F.pad(sample, padding, value=255),
        "all black": torch.zeros_like(sample),
        "all white": torch.full_like(sample, 255),
    }


@pytest.mark.parametrize("image_name", make_test_images())
def test_int8_detections_match_exact(model_and_options, exact_detector, int8_detector, image_name):
    image = make_test_images()[image_name]
    (expected,), (actual,) = exact_detector(image), int8_detector(image)
    if image_name not in ("all black", "all white"):
        assert_all_matched(expected, actual, expected["scores"][0])
    # DETR's low scores are sensitive to rounding, so compare at its standard threshold of 0.9.
    min_score = 0.9 if model_and_options[0] == DETR_MODEL_ID else 0.5
    assert_all_matched(expected, actual, min_score)
    assert_all_matched(actual, expected, min_score)


def test_int8_detector_is_bitwise_invariant_to_batch_and_thread_count(int8_detector):
    image = make_test_images()["photo"]
    batch = [image[:, :90, :300], image, 255 - image]
    expected = run_with_threads(1, lambda: int8_detector(image)[0])
    actual = run_with_threads(3, lambda: int8_detector(batch)[1])
    assert len(expected["boxes"]) > 0
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@requires_int8_kernels
@pytest.mark.parametrize("architecture", ["retinanet", "fcos", "ssd"])
def test_int8_one_stage_detector_is_close_to_exact_and_differs_from_fast(architecture):
    model, images = nopad.from_torchvision(make_dense_model(architecture)), make_random_images()[:1]
    exact, fast, int8 = (
        nopad.Detector(model, precision=precision)(images)[0]
        for precision in ("exact", "fast", "int8")
    )
    assert_all_matched(exact, int8, exact["scores"][4])
    assert not torch.equal(int8["scores"], fast["scores"])


@requires_int8_kernels
def test_c_api_int8_matches_python():
    library = ctypes.CDLL(Path(nopad._C.__file__).with_name("libnopad.so"))
    pixels = make_test_images()["photo"].permute(1, 2, 0).contiguous()
    image = (ctypes.c_int64 * 5)(pixels.data_ptr(), 512, 512)  # a nopad_image struct, RGB
    detector, results = ctypes.c_void_p(), ctypes.c_void_p()
    detections, detection_count = ctypes.pointer(ctypes.c_float()), ctypes.c_size_t()
    byref, size_t = ctypes.byref, ctypes.c_size_t
    assert library.nopad_detector_load(None, b'{"precision": "int8"}', byref(detector), None) == 0
    assert library.nopad_detect(detector, image, size_t(1), byref(results), None) == 0
    assert (
        library.nopad_results_get(
            results, size_t(0), byref(detections), byref(detection_count), None
        )
        == 0
    )
    actual_box = detections[:4]
    library.nopad_results_free(results)
    library.nopad_detector_free(detector)
    fast_result, int8_result = (
        nopad.Detector(precision=precision)(pixels.numpy())[0] for precision in ("fast", "int8")
    )
    assert actual_box == int8_result["boxes"][0].tolist()
    assert actual_box != fast_result["boxes"][0].tolist()


@requires_int8_kernels
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("layer_count", [1, 2])
def test_int8_network_quantizes_all_layers_except_the_last(tmp_path, layer_count):
    module = nn.Sequential()
    for _ in range(layer_count):
        module.extend([nn.Conv2d(128, 128, 1, bias=False), nn.ReLU()])
    image = torch.randn(1, 128, 8, 8)
    torch.onnx.export(module, (image,), tmp_path / "layers.onnx", dynamo=False)
    ((actual,),) = nopad.Network(tmp_path / "layers.onnx", precision="int8")(list(image))
    error = compute_relative_error(actual, module(image).detach())
    if layer_count == 1:
        assert error < 4e-3  # only int8 has an error over 5e-3
    else:
        assert 5e-3 < error < 2e-2
