"""Replaces a detector's ResNet with a timm network."""

from typing import Any

import torch
from torch import Tensor, nn
from torchvision.ops.feature_pyramid_network import LastLevelP6P7

from nopad._models.torchvision_types import TorchvisionModel

_EXAMPLE_SIZE = 64


class TimmBody(nn.Module):
    def __init__(self, network: nn.Module, names: list[str]) -> None:
        super().__init__()
        self.network, self.names = network, names
        self.has_channels_last = getattr(network, "output_fmt", None) == "NHWC"

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        features = self.network(images)
        if self.has_channels_last:
            features = [feature.permute(0, 3, 1, 2) for feature in features]
        return dict(zip(self.names, features, strict=True))


def use_timm_backbone(detector: TorchvisionModel, name: str, pretrained: bool) -> None:
    """Replace the ResNet with the timm network `name`. `pretrained` also freezes batch norms."""
    try:
        import timm
    except ImportError as error:
        raise ImportError("--backbone needs timm: pip install timm") from error
    backbone, name = detector.backbone, name.removeprefix("hf_hub:").removeprefix("timm/")
    if not hasattr(getattr(backbone, "body", None), "layer2"):
        raise ValueError("--backbone replaces a ResNet: choose an --arch that has one")
    if not timm.is_model(name):
        raise ValueError(f"--backbone: timm has no network {name!r}")
    with torch.no_grad():
        features = backbone.body.eval()(torch.zeros(1, 3, _EXAMPLE_SIZE, _EXAMPLE_SIZE))
    strides = [_EXAMPLE_SIZE // feature.shape[-1] for feature in features.values()]
    size_options = {"strict_img_size": False} if name.startswith("swin_") else {}

    def create_network(**options: object) -> Any:
        try:
            return timm.create_model(name, features_only=True, **size_options, **options)
        except (RuntimeError, OSError) as error:
            raise ValueError(f"--backbone {name}: {error}") from error

    feature_info = create_network().feature_info
    stage_by_stride = dict(zip(feature_info.reduction(), feature_info.out_indices, strict=True))
    if missing := set(strides) - stage_by_stride.keys():
        raise ValueError(
            f"--backbone: {name} has no stage of stride {min(missing)}, which --arch needs"
        )
    out_indices = [stage_by_stride[stride] for stride in strides]
    network = create_network(pretrained=pretrained, out_indices=out_indices)
    if pretrained:
        network = timm.layers.freeze_batch_norm_2d(network)
        detector.transform.image_mean = list(network.pretrained_cfg["mean"])
        detector.transform.image_std = list(network.pretrained_cfg["std"])
    backbone.body, fpn = TimmBody(network, list(features)), backbone.fpn
    for block, channels in zip(fpn.inner_blocks, network.feature_info.channels(), strict=True):
        block[0] = nn.Conv2d(channels, block[0].out_channels, 1, bias=block[0].bias is not None)
    if isinstance(fpn.extra_blocks, LastLevelP6P7):  # its input may have been ResNet's layer4
        fpn.extra_blocks = LastLevelP6P7(backbone.out_channels, backbone.out_channels)
