"""End-to-end tests of third-party backbones and custom heads, from training to nopad-detect."""

import json
import subprocess
import sys
from copy import deepcopy
from pathlib import Path

import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision
from PIL import Image
from timm.layers import StdConv2d
from torch import nn
from torchvision.models._utils import IntermediateLayerGetter
from torchvision.models.detection import FasterRCNN, MaskRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.feature_extraction import create_feature_extractor
from torchvision.models.swin_transformer import SwinTransformer
from torchvision.ops import FeaturePyramidNetwork, MultiScaleRoIAlign
from transformers import Dinov2Backbone, Dinov2Config

import nopad
from models import (
    assert_same_detections,
    detect_unbatched,
    make_random_images,
    make_random_targets,
    randomize_weights,
)

pytestmark = [pytest.mark.cpu_only, pytest.mark.filterwarnings("error::UserWarning")]

SIZES = [(97, 131), (150, 83)]
FPN_CHANNELS = 16

# "tv/" marks a torchvision model, and other names are timm's. SWEEP_BACKBONES need `-m sweep`.
CI_BACKBONES = "tv/mobilenet_v2 tf_efficientnet_lite0 convnextv2_atto"
SWEEP_BACKBONES = """
    tv/efficientnet_b0 tv/convnext_tiny tv/regnet_y_400mf tv/densenet121 tv/mnasnet0_5 tv/vgg11_bn
    tv/squeezenet1_1 tf_efficientnet_b0 tf_efficientnetv2_b0 seresnext26d_32x4d hrnet_w18_small
    cspdarknet53 res2net50_48w_2s mobilenetv4_conv_small repvgg_a0 ecaresnet26t dla34 dpn68
    ese_vovnet19b_dw ghostnet_100 lcnet_050 rexnet_100 xception41 inception_v3 resnetv2_50x1_bit
    nf_resnet26 mixnet_s fbnetc_100 hgnetv2_b0 mobileone_s0 selecsls42 gernet_s inception_next_atto
    focalnet_tiny_srf starnet_s050 fasternet_t0 repghostnet_050 poolformer_s12
"""


class TimmFpnBackbone(nn.Module):
    """A feature pyramid on the last two stages of a timm model."""

    def __init__(self, name, **options):
        super().__init__()
        self.body = timm.create_model(name, features_only=True, **options)
        self.fpn = FeaturePyramidNetwork(self.body.feature_info.channels()[-2:], FPN_CHANNELS)
        self.out_channels = FPN_CHANNELS

    def forward(self, images):
        return self.fpn(dict(zip("01", self.body(images)[-2:], strict=True)))


def make_torchvision_backbone(name):
    model = torchvision.models.get_model(name)
    if "regnet" in name:
        body = nn.Sequential(model.stem, model.trunk_output)
    else:
        body = model.layers if "mnasnet" in name else model.features
    body.out_channels = body.eval()(torch.zeros(1, 3, 64, 64)).shape[1]
    return body


def make_rcnn(backbone, detector_class=FasterRCNN, **kwargs):
    level_count = 2 if hasattr(backbone, "fpn") else 1
    defaults = {
        "min_size": 128,
        "max_size": 224,
        "rpn_anchor_generator": AnchorGenerator([(24, 48), (64, 96)][:level_count], (0.5, 2.0)),
        "rpn_post_nms_top_n_test": 12,
        "box_roi_pool": MultiScaleRoIAlign(
            ["0", "1"], output_size=3, sampling_ratio=2, canonical_scale=56
        ),
        "box_head": TwoMLPHead(backbone.out_channels * 9, 24),
        "box_predictor": FastRCNNPredictor(24, num_classes=4),
        "box_batch_size_per_image": 8,
    }
    return detector_class(backbone, **defaults | kwargs)


@torch.no_grad()
def calibrate_activations(reference):
    """Scale each convolution's output to unit variance, so that scores depend on the image."""

    def rescale(layer, inputs, output):
        if layer not in calibrated_layers and output[0, 0].numel() > 1:
            calibrated_layers.add(layer)
            factor = output.std().clamp_min(1e-20).reciprocal()
            for parameter in layer.parameters():
                parameter *= factor
            return output * factor
        return None

    # StdConv2d standardizes its weight, so rescaling would change only its bias.
    layers = randomize_weights(reference).backbone.modules()
    convs = [x for x in layers if isinstance(x, nn.Conv2d) and type(x) is not StdConv2d]
    calibrated_layers = set()
    hooks = [conv.register_forward_hook(rescale) for conv in convs]
    reference.eval()(make_random_images(SIZES[:1]))
    for hook in hooks:
        hook.remove()
    return reference


def run_nopad_detect(model_path, images, directory):
    paths = [directory / f"{index}.png" for index in range(len(images))]
    for image, path in zip(images, paths, strict=True):
        Image.fromarray((image * 255).round().byte().permute(1, 2, 0).numpy()).save(path)
    program = Path(sys.executable).with_name("nopad-detect")
    json_path = directory / "detections.json"
    command = [program, "--model", model_path, "--threshold", "0.05", "--json", json_path, *paths]
    subprocess.run(command, check=True, capture_output=True)
    results = json.loads(json_path.read_text())
    json_key_by_result_key = {"boxes": "box", "scores": "score", "labels": "label"}
    return [
        {
            key: torch.tensor([item[json_key] for item in result["detections"]])
            for key, json_key in json_key_by_result_key.items()
        }
        for result in results
    ]


def run_training_step(model, images):
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    sum(model.train()(images, make_random_targets(images, box_counts=(2, 1))).values()).backward()
    assert nn.utils.clip_grad_norm_(model.backbone.parameters(), 1) > 0
    optimizer.step()
    optimizer.zero_grad()


def check_train_save_detect_and_reload(reference, directory):
    images = [(image * 255).round() / 255 for image in make_random_images(SIZES)]
    model = nopad.from_torchvision(reference, size_divisible=32)
    model_path = directory / "model.safetensors"
    run_training_step(model, images)
    nopad.save(model, model_path)
    expected = detect_unbatched(reference.eval(), images)
    expected_json = [{key: item[key] for key in ("boxes", "scores", "labels")} for item in expected]
    assert_same_detections(run_nopad_detect(model_path, images, directory), expected_json)
    assert_same_detections(model.eval()(images), expected)

    loaded = nopad.load(model_path)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert_same_detections(loaded.eval()(images), expected)
    for trained_model in (model, loaded):
        torch.manual_seed(1)
        run_training_step(trained_model, images)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=1e-3, atol=1e-4)
    assert_same_detections(
        nopad.Detector(loaded)(images),
        detect_unbatched(nopad.to_torchvision(loaded).eval(), images),
    )


@pytest.mark.parametrize(
    "name",
    [
        *CI_BACKBONES.split(),
        *(pytest.param(name, marks=pytest.mark.sweep) for name in SWEEP_BACKBONES.split()),
    ],
)
def test_conv_backbone_trains_saves_and_detects(name, tmp_path):
    backbone = (
        make_torchvision_backbone(name.removeprefix("tv/"))
        if name.startswith("tv/")
        else TimmFpnBackbone(name)
    )
    check_train_save_detect_and_reload(calibrate_activations(make_rcnn(backbone)), tmp_path)


class TransformerFpnBackbone(nn.Module):
    """A feature pyramid on a Swin or DINOv2 model."""

    def __init__(self, name):
        super().__init__()
        self.name = name
        swin_kwargs = {"embed_dim": 8, "depths": [2, 2, 2], "num_heads": [1, 2, 2]}
        if name == "tv/swin":
            self.body = SwinTransformer(
                patch_size=[4, 4], window_size=[7, 7], **swin_kwargs
            ).features
        elif name == "timm/swin":
            self.body = timm.create_model(
                "swin_tiny_patch4_window7_224",
                features_only=True,
                out_indices=(1, 2),
                strict_img_size=False,
                **swin_kwargs,
            )
        elif name == "dinov2":
            config = Dinov2Config(
                hidden_size=16,
                num_hidden_layers=2,
                num_attention_heads=2,
                patch_size=8,
                image_size=40,
                out_indices=[1, 2],
            )
            self.body = Dinov2Backbone(config)
        else:
            self.body = Dinov2Backbone.from_pretrained(name, out_indices=[6, 12])
        hidden_size = getattr(getattr(self.body, "config", None), "hidden_size", None)
        self.fpn = FeaturePyramidNetwork([hidden_size or 16, hidden_size or 32], FPN_CHANNELS)
        self.out_channels = FPN_CHANNELS
        for key, parameter in self.body.named_parameters():
            if "relative_position" in key:
                nn.init.normal_(parameter)

    def forward(self, images):
        if "dinov2" in self.name:
            fine, coarse = self.body(images).feature_maps
            return self.fpn({"0": fine, "1": F.max_pool2d(coarse, 2)})
        if self.name == "tv/swin":
            fine = self.body[:4](images)
            features = [fine, self.body[4:](fine)]
        else:
            features = self.body(images)
        return self.fpn({str(index): x.permute(0, 3, 1, 2) for index, x in enumerate(features)})


@pytest.mark.parametrize("name", ["tv/swin", "timm/swin", "dinov2", "facebook/dinov2-small"])
def test_transformer_backbone_trains_saves_and_detects(name, tmp_path):
    backbone = TransformerFpnBackbone(name)
    weights = deepcopy(backbone.body.state_dict())
    reference = calibrate_activations(make_rcnn(backbone))
    if name.startswith("facebook"):
        backbone.body.load_state_dict(weights)
        # torchvision would round these strides to 16 and 32.
        reference.roi_heads.box_roi_pool.scales = [1 / 14, 1 / 28]
    check_train_save_detect_and_reload(reference, tmp_path)


@pytest.mark.parametrize("name", ["tv/swin", "timm/swin", "dinov2"])
def test_transformer_backbone_outputs_and_gradients_match_unbatched(name):
    backbone = TransformerFpnBackbone(name).double().eval()
    images = make_random_images([(132, 76), (40, 20)], torch.float64)
    nopad.from_torchvision(make_rcnn(backbone).double())  # Adds ImageBatch support.
    # `actual` and `expected` are indexed as [level][image].
    actual = [level.unbind() for level in backbone(nopad.ImageBatch.from_list(images)).values()]
    unbatched = [backbone(image[None]) for image in images]
    expected = [[levels[key][0] for levels in unbatched] for key in unbatched[0]]
    torch.testing.assert_close(actual, expected)

    def compute_gradients(levels):
        loss = sum(features.sin().sum() for level in levels for features in level)
        return torch.autograd.grad(loss, list(backbone.parameters()), materialize_grads=True)

    torch.testing.assert_close(
        compute_gradients(actual), compute_gradients(expected), rtol=1e-5, atol=1e-6
    )


class GatedBoxHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.gate = nn.Conv2d(FPN_CHANNELS, 8, 3, padding=1), nn.Linear(8, 8)
        self.fc, self.norm = nn.Linear(8 * 9, 24), nn.LayerNorm(24)
        self.register_buffer("shift", torch.randn(24), persistent=False)

    def forward(self, features):
        features = F.gelu(self.conv(features))
        features = features * self.gate(features.mean((2, 3))).sigmoid()[:, :, None, None]
        hidden = self.norm(self.fc(features.view(features.size(0), -1)))
        return F.dropout(hidden, 0.2, self.training) + self.shift


class CosinePredictor(nn.Module):
    def __init__(self):
        super().__init__()
        self.prototypes, self.boxes = nn.Parameter(torch.randn(4, 24)), nn.Linear(24, 16)

    def forward(self, hidden):
        logits = 5 * F.linear(F.normalize(hidden), F.normalize(self.prototypes))
        return logits, self.boxes(hidden) / 4


class TwoScaleMaskHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.downsample = nn.Conv2d(FPN_CHANNELS, 8, 3, 2, 1)
        self.fuse = nn.Conv2d(FPN_CHANNELS + 8, 8, 3, padding="same")
        self.norm = nn.GroupNorm(2, 8)

    def forward(self, features):
        coarse = F.silu(self.downsample(features))
        coarse = F.interpolate(coarse, features.shape[-2:], mode="bilinear")
        return self.norm(self.fuse(torch.cat([features, coarse], 1))).relu_()


def test_custom_heads_train_save_and_detect(tmp_path):
    reference = make_rcnn(
        TimmFpnBackbone("resnet10t"),
        MaskRCNN,
        box_head=GatedBoxHead(),
        box_predictor=CosinePredictor(),
        mask_roi_pool=MultiScaleRoIAlign(
            ["0", "1"], output_size=6, sampling_ratio=2, canonical_scale=56
        ),
        mask_head=TwoScaleMaskHead(),
        mask_predictor=nn.Sequential(
            nn.ConvTranspose2d(8, 8, 4, 2, 1), nn.Mish(), nn.Conv2d(8, 4, 1)
        ),
    )
    check_train_save_detect_and_reload(calibrate_activations(reference), tmp_path)


@pytest.mark.parametrize("is_reloaded", [False, True])
@pytest.mark.parametrize("regularizer", ["stochastic depth", "dropout"])
def test_dropout_masks_change_each_step_and_match_eager_mode(regularizer, is_reloaded, tmp_path):
    drop_path_rate = 0.6 if regularizer == "stochastic depth" else 0.0
    reference = make_rcnn(TimmFpnBackbone("efficientnet_lite0", drop_path_rate=drop_path_rate))
    if regularizer == "dropout":
        reference.roi_heads.box_head = nn.Sequential(reference.roi_heads.box_head, nn.Dropout(0.5))
    model = nopad.from_torchvision(calibrate_activations(reference), size_divisible=32)
    images = make_random_images(SIZES)
    if is_reloaded:
        nopad.save(model, tmp_path / "model.safetensors")
        model = nopad.load(tmp_path / "model.safetensors")
    # Fix the sort keys that select the sampled boxes, so that only the regularizer is random.
    model.generate_sampler_keys = lambda *boxes: torch.linspace(
        0, 1, sum(len(batch.values) for batch in boxes)
    )
    targets = make_random_targets(images, box_counts=(2, 1))

    def compute_loss():
        return model(images, targets)["loss_classifier"].item()

    model.train()
    torch.manual_seed(2)
    losses = [compute_loss() for _ in range(4)]
    assert len(set(losses)) == 4
    torch.manual_seed(2)
    assert compute_loss() == losses[0]
    hook = model.backbone.register_forward_hook(lambda *_: None)  # A hook forces eager mode.
    torch.manual_seed(2)
    assert compute_loss() == pytest.approx(losses[0], rel=1e-4)
    hook.remove()
    torch.testing.assert_close(model.eval()(images), model(images), rtol=0, atol=0)


def test_profiler_events_are_named_after_modules():
    reference = calibrate_activations(make_rcnn(TimmFpnBackbone("resnet10t")))
    model = nopad.from_torchvision(reference)
    for detector in (nopad.Detector(deepcopy(model)), model):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            detector(make_random_images(SIZES))
        names = {event.key for event in profile.key_averages()}
        assert names >= {"backbone.body.layer3.0.conv1", "roi_heads.box_head.fc6"}


def test_from_torchvision_rejects_untested_transformers_version(monkeypatch):
    reference = make_rcnn(TransformerFpnBackbone("dinov2"))
    monkeypatch.setattr("transformers.__version__", "5.99.0")
    with pytest.raises(ImportError, match=r"tested with transformers 5\.27, and this is 5\.99"):
        nopad.from_torchvision(reference)


def test_fx_inlined_swin_error_suggests_a_working_alternative():
    class SingleLevelBackbone(nn.Module):
        out_channels = 16

        def __init__(self, body):
            super().__init__()
            self.body = body

        def forward(self, images):
            return self.body(images)["0"].permute(0, 3, 1, 2)

    swin = SwinTransformer(
        patch_size=[4, 4], embed_dim=8, depths=[2, 2], num_heads=[1, 2], window_size=[7, 7]
    )
    images = make_random_images(SIZES)
    reference = calibrate_activations(
        make_rcnn(SingleLevelBackbone(create_feature_extractor(swin, {"features.3": "0"})))
    )
    expected = detect_unbatched(reference, images)
    with pytest.raises(ValueError, match=r'IntermediateLayerGetter\(swin\.features, {"3": "0"}\)'):
        nopad.from_torchvision(reference)
    reference.backbone.body = IntermediateLayerGetter(swin.features, {"3": "0"})
    assert_same_detections(nopad.Detector(nopad.from_torchvision(reference))(images), expected)
