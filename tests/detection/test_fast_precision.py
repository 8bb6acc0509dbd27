"""precision="fast" (16-bit GEMMs) must be more accurate than bfloat16 on a pretrained DETR."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import nopad
from commands import SAMPLES
from nopad import _C, ImageBatch, read_image
from packed_conv import KERNELS, compute_relative_error

DETR_MODEL_ID = "facebook/detr-resnet-50"

# KERNELS maps a CPU feature to disable to the instruction set that is then used.
pytestmark = [
    pytest.mark.cpu_only,
    pytest.mark.parametrize("disabled_feature", KERNELS, ids=KERNELS.values()),
]


@pytest.fixture(scope="module")
def image():
    return read_image(SAMPLES / "chelsea.png")


@pytest.fixture(scope="module")
def detr_and_processor():
    model = transformers.DetrForObjectDetection.from_pretrained(DETR_MODEL_ID)
    processor = transformers.AutoImageProcessor.from_pretrained(
        DETR_MODEL_ID, size={"shortest_edge": 256, "longest_edge": 400}
    )
    return model, processor


@torch.no_grad()
def test_fast_layer_errors_are_below_bfloat16(
    disabled_feature, detr_and_processor, image, monkeypatch
):
    monkeypatch.setenv("NOPAD_CPU_WITHOUT", disabled_feature)
    error_ratios = []

    def record_error_ratio(layer, inputs):
        features, weight = inputs[0], layer.weight
        if not features.any():
            return
        if isinstance(layer, nn.Linear):
            features, weight = features.flatten(0, -2).T[None, ..., None], weight[..., None, None]
            conv_args = ((1, 1), (0, 0), (1, 1), 1)
        else:
            conv_args = (layer.stride, layer.padding, layer.dilation, layer.groups)
        expected = F.conv2d(features.double(), weight.double(), None, *conv_args)[0]
        bfloat16_operands = (tensor.bfloat16().float() for tensor in (features, weight))
        bfloat16_output = F.conv2d(*bfloat16_operands, None, *conv_args)[0].bfloat16()
        packed = _C.PackedConv(weight, None, *conv_args, _C.Precision.FAST)
        # The arguments are input, residual, activation and residual_after_activation.
        fast_output = packed(ImageBatch.from_list(features.unbind()), None, "none", False)[0]
        fast_error = compute_relative_error(fast_output, expected)
        error_ratios.append(fast_error / compute_relative_error(bfloat16_output, expected))

    model, processor = detr_and_processor
    layers = [module for module in model.modules() if isinstance(module, nn.Conv2d | nn.Linear)]
    hooks = [layer.register_forward_pre_hook(record_error_ratio) for layer in layers]
    model(**processor([image], return_tensors="pt"))
    for hook in hooks:
        hook.remove()
    assert len(error_ratios) > 140
    assert max(error_ratios) < 1


def test_fast_box_error_is_below_bfloat16(disabled_feature, detr_and_processor, image, monkeypatch):
    monkeypatch.setenv("NOPAD_CPU_WITHOUT", disabled_feature)
    make_detector = partial(
        nopad.Detector, nopad.from_transformers(*detr_and_processor), score_threshold=0
    )
    fast_detector = make_detector(precision="fast")
    expected, actual = make_detector()([image])[0], fast_detector([image])[0]
    assert fast_detector.class_names[actual["labels"][0]] == "cat"

    def compute_box_error(detections):
        return torch.cdist(expected["boxes"], detections["boxes"]).amin(1).mean()

    bfloat16_detections = make_detector(dtype=torch.bfloat16)([image])[0]
    assert compute_box_error(actual) < compute_box_error(bfloat16_detections)
    batched = fast_detector([image[:, :200, :150], image])[1]
    torch.testing.assert_close(batched, actual, rtol=0, atol=0)
