"""With default arguments, a wrapped, saved or loaded model matches the torchvision original."""

from copy import deepcopy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.ops import MultiScaleRoIAlign

import nopad
from commands import data_flags, run_nopad, write_squares
from dense_models import make_dense_model
from families import make_wrapped_model
from models import (
    assert_same_detections,
    detect_unbatched,
    make_random_images,
    make_small_rcnn,
    randomize_weights,
)
from query_models import make_smooth_images

pytestmark = [pytest.mark.cpu_only, pytest.mark.filterwarnings("error::UserWarning:nopad")]


def assert_all_runtimes_match(model, images, expected, directory):
    nopad.save(model, model_path := directory / "model.safetensors")
    for detect in (model.eval(), nopad.Detector(model_path), nopad.load(model_path).eval()):
        assert_same_detections(detect(images), expected)
    assert_same_detections(
        detect_unbatched(nopad.to_torchvision(nopad.load(model_path)).eval(), images), expected
    )


@pytest.mark.parametrize("size_divisible", [1, 32, 64])
@pytest.mark.parametrize("architecture", ["rcnn", "fcos"])
def test_wrapper_uses_size_divisible_of_torchvision_model(architecture, size_divisible, tmp_path):
    torchvision_model = (
        make_small_rcnn(stages=(1, 2)) if architecture == "rcnn" else make_dense_model(architecture)
    )
    model, images = nopad.from_torchvision(torchvision_model), make_random_images()[:2]
    torchvision_model.transform.size_divisible = size_divisible
    assert_all_runtimes_match(model, images, detect_unbatched(torchvision_model, images), tmp_path)


def test_resumed_run_keeps_size_divisible(tmp_path):
    data_flags(tmp_path, write_squares(tmp_path, 2))  # Writes labels.json.
    for name, overrides, expected in (("default", {}, 32), ("unpadded", {"size_divisible": 1}, 1)):
        settings = {"images": tmp_path, "annotations": tmp_path / "labels.json"}
        settings |= {"output": tmp_path / name, "min_size": 40}
        nopad.train(make_small_rcnn(stages=(1,)), **settings, **overrides, epochs=1)
        model_path = nopad.train(make_small_rcnn(stages=(1,)), **settings, epochs=2, resume=True)
        assert nopad.load(model_path).size_divisible == expected


class AveragePoolBackbone(nn.Module):
    """A backbone that average-pools the grayscale image at each of `strides`."""

    out_channels = 1

    def __init__(self, strides, upsample_factor):
        super().__init__()
        self.strides = strides
        self.upsample_factor = upsample_factor
        self.gray = nn.Conv2d(3, 1, 1, bias=False)
        nn.init.constant_(self.gray.weight, 1 / 3)

    def forward(self, images):
        levels = (F.avg_pool2d(self.gray(images), stride) for stride in self.strides)
        return {
            str(i): F.interpolate(x, scale_factor=self.upsample_factor)
            for i, x in enumerate(levels)
        }


def make_average_pool_rcnn(strides, upsample_factor=1):
    return FasterRCNN(
        AveragePoolBackbone(strides, upsample_factor),
        min_size=672,
        max_size=1344,
        image_mean=[0] * 3,
        image_std=[1] * 3,
        rpn_anchor_generator=AnchorGenerator(((64,),) * len(strides), (1.0,)),
        rpn_post_nms_top_n_train=1,
        rpn_post_nms_top_n_test=9,
        box_roi_pool=MultiScaleRoIAlign(["0", "1", "2"], output_size=2, sampling_ratio=2),
        box_head=TwoMLPHead(4, 8),
        box_predictor=FastRCNNPredictor(8, num_classes=2),
    )


@pytest.mark.parametrize(
    ("strides", "upsample_factor"),
    [([14], 1), ([14, 28, 56], 1), ([14, 28], 4), ([48], 1), ([(8, 16)], 1), ([16, 32], 1)],
)
@pytest.mark.parametrize("box_width", [100, 1000])
def test_roi_pooling_uses_exact_stride(strides, upsample_factor, box_width, tmp_path):
    model, pooled_features = (
        nopad.from_torchvision(make_average_pool_rcnn(strides, upsample_factor)),
        [],
    )
    nopad.save(model, tmp_path / "model")
    image = ((torch.arange(1344) + 0.5) / 1344).expand(3, 672, 1344)  # value = x / width
    target = {
        "boxes": torch.tensor([[1200.0 - box_width, 10, 1200, 660]]),
        "labels": torch.tensor([1]),
    }
    for variant in (model, nopad.load(tmp_path / "model")):
        variant.roi_heads.box_head.register_forward_pre_hook(
            lambda _, x: pooled_features.append(x[0])
        )
        variant.train()([image], [target])
        # The pooled mean is the box's center x. ROI align with aligned=False shifts it by half a
        # feature cell, and nearest upsampling shifts it further.
        assert -7 <= pooled_features[-1][-1].mean() * 1344 - (1200 - box_width / 2) <= 28.5


def test_stride_14_gives_same_detections_in_all_runtimes(tmp_path):
    torchvision_model = randomize_weights(make_average_pool_rcnn([14, 28])).eval()
    model, images = (
        nopad.from_torchvision(deepcopy(torchvision_model)),
        make_smooth_images([(90, 160)]),
    )
    images, pooler = [image / 255 for image in images], torchvision_model.roi_heads.box_roi_pool
    with_estimated_strides = detect_unbatched(torchvision_model, images)
    pooler.scales = [1 / 14, 1 / 28]
    assert_all_runtimes_match(model, images, detect_unbatched(torchvision_model, images), tmp_path)
    model.roi_heads.box_roi_pool.strides = [16, 32]
    assert_all_runtimes_match(model, images, with_estimated_strides, tmp_path)


def test_min_size_option_sets_short_side(tmp_path):
    torchvision_model = make_small_rcnn(stages=(1,), min_size=40, max_size=60)
    images = make_random_images([(30, 100)])
    nopad.save(nopad.from_torchvision(torchvision_model), model_path := tmp_path / "model")
    torchvision_model.transform.min_size, torchvision_model.transform.max_size = (90,), 10**6
    assert_same_detections(
        nopad.Detector(model_path, min_size=90)(images), detect_unbatched(torchvision_model, images)
    )
    torchvision_model.transform.max_size = 120
    capped_detector = nopad.Detector(model_path, min_size=90, max_size=120)
    assert_same_detections(capped_detector(images), detect_unbatched(torchvision_model, images))

    dataset_flags = data_flags(tmp_path, write_squares(tmp_path, 2))
    flags = ("--weights", model_path, "--output", tmp_path / "run", "--min-size", 90)
    assert run_nopad("train", *dataset_flags, *flags, "--epochs", 1).returncode == 0
    assert nopad.load(tmp_path / "run/model.safetensors").transform.max_size == 360


def test_detector_rejects_min_size_for_ssd():
    with pytest.raises(ValueError, match="SSD has a fixed size"):
        nopad.Detector(nopad.from_torchvision(make_dense_model("ssd")), min_size=200)


@pytest.mark.parametrize("family", ["rcnn", "detr"])
def test_float_image_in_0_to_255_range_is_rejected(family):
    model = make_wrapped_model(family).eval()
    small_image, large_image = make_random_images([(40, 50), (90, 90)])
    large_image[:, 0, 0] = 300  # One outlier pixel must not be mistaken for a range of 0 to 255.
    for detect in (model, nopad.Detector(model)):
        assert len(detect([large_image])) == 1
        with pytest.raises(ValueError, match=r"image 1 has floats up to 25.* divide it by 255"):
            detect([large_image, small_image * 255])


def test_float_image_in_0_to_255_range_is_accepted_with_matching_mean():
    torchvision_model = make_small_rcnn(
        stages=(1,), image_mean=[124, 116, 104], image_std=[58, 57, 57]
    )
    images = [image * 255 for image in make_random_images()[:2]]
    assert_same_detections(
        nopad.from_torchvision(torchvision_model)(images),
        detect_unbatched(torchvision_model, images),
    )


def test_load_keeps_custom_pooler_stride_close_to_backbone_stride(tmp_path):
    model = nopad.from_torchvision(randomize_weights(make_average_pool_rcnn([14], 4))).eval()
    model.roi_heads.box_roi_pool.strides = [4]
    images = [image / 255 for image in make_smooth_images([(90, 160)])]
    nopad.save(model, model_path := tmp_path / "model")
    assert_same_detections(
        nopad.load(model_path).eval()(images), nopad.Detector(model_path)(images)
    )
