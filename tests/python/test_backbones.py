"""Compares unmodified torchvision and timm backbones on an ImageBatch and on dense tensors."""

import pytest
import torch
import torchvision
from torch import nn
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator

import nopad
from losses import assert_same_training
from roi_inputs import make_random_batch

pytestmark = pytest.mark.cpu_only

TORCHVISION_MODELS = (
    "mobilenet_v2 mobilenet_v3_small efficientnet_b0 regnet_y_400mf densenet121 "
    "convnext_tiny mnasnet0_5 squeezenet1_1 vgg11_bn"
)
TIMM_MODELS = (
    "resnet10t seresnext26d_32x4d res2net50_48w_2s mobilenetv3_small_050 mobilenetv4_conv_small "
    "efficientnet_b0 regnety_002 densenet121 convnext_atto convnext_atto_rms convnextv2_atto "
    "cspdarknet53 repvgg_a0"
)


def make_torchvision_backbone(name):
    model = torchvision.models.get_model(name)
    if "regnet" in name:
        return nn.Sequential(model.stem, model.trunk_output)
    return model.layers if "mnasnet" in name else model.features


class TimmBackbone(nn.Module):
    def __init__(self, name, **options):
        import timm

        super().__init__()
        self.body = timm.create_model(name, features_only=True, **options)
        self.out_channels = self.body.feature_info.channels()[-1]

    def forward(self, images):
        return self.body(images)[-1]


@pytest.mark.parametrize(
    ("make_backbone", "name"),
    [(make_torchvision_backbone, name) for name in TORCHVISION_MODELS.split()]
    + [(TimmBackbone, name) for name in TIMM_MODELS.split()],
)
def test_backbone_outputs_and_gradients_match_unbatched(make_backbone, name):
    backbone = make_backbone(name).double().eval()
    batch = make_random_batch([(64, 33), (40, 70)], 3, dtype=torch.float64)
    actual = backbone(batch).values
    expected = nopad.ImageBatch.from_list(backbone(image[None])[0] for image in batch).values
    assert (actual - expected).abs().max() < 1e-9 * expected.abs().max()
    grad_output, parameters = torch.randn_like(actual), list(backbone.parameters())
    gradients = (
        torch.autograd.grad(y, parameters, grad_output, materialize_grads=True)
        for y in (actual, expected)
    )
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize(
    "make_backbone",
    [
        lambda: make_torchvision_backbone("convnext_tiny"),
        lambda: TimmBackbone("efficientnet_b0", drop_path_rate=0.5),
    ],
)
def test_stochastic_depth_and_batch_statistics_match_dense_batch(make_backbone):
    backbone = make_backbone().double().train()
    nchw_images = torch.randn(4, 3, 40, 33, dtype=torch.float64)
    results = []
    for images in (nchw_images, nopad.ImageBatch.from_list(nchw_images)):
        torch.manual_seed(1)
        results.append(list(backbone(images)))
    torch.testing.assert_close(*results)


def make_faster_rcnn(backbone):
    return FasterRCNN(
        backbone,
        num_classes=4,
        min_size=96,
        max_size=160,
        rpn_anchor_generator=AnchorGenerator(((24, 48),), ((0.5, 1, 2),)),
        box_batch_size_per_image=8,
    )


def test_convnext_detector_training_matches_torchvision():
    assert_same_training(
        make_faster_rcnn(TimmBackbone("convnext_atto")),
        box_counts=(2, 1, 0, 1),
        size_divisible=32,
        device="cpu",
    )


def test_unsupported_backbone_error_names_the_module():
    with pytest.raises(ValueError, match=r"\(MobileVitBlock\): "):
        nopad.from_torchvision(make_faster_rcnn(TimmBackbone("mobilevit_xxs")))


def test_image_batch_rejects_operations_on_the_wrong_axis():
    batch = make_random_batch([(3, 3)], 3)
    permuted = batch.permute(0, 2, 3, 1)
    for invalid_call in (
        lambda: nn.Conv2d(3, 3, 1)(permuted),
        lambda: permuted + batch,
        lambda: permuted * torch.ones(3, 1, 1),
        lambda: nn.Linear(3, 3)(batch),
        lambda: nn.LayerNorm(3)(batch),
        lambda: batch.permute(0, 1, 3, 2),
        lambda: batch.mean(2),
        lambda: batch.mean(),
        lambda: batch.mean(1),
    ):
        with pytest.raises((ValueError, NotImplementedError), match="ImageBatch"):
            invalid_call()
