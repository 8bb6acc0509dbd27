"""Serializes torch's and torchvision's built-in modules, so that `nopad.load` can rebuild them."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torchvision.models._utils import IntermediateLayerGetter
from torchvision.models.detection import fcos, retinanet, ssd, ssdlite
from torchvision.models.detection.anchor_utils import AnchorGenerator, DefaultBoxGenerator
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.models.detection.faster_rcnn import (
    FastRCNNConvFCHead,
    FastRCNNPredictor,
    TwoMLPHead,
)
from torchvision.models.detection.keypoint_rcnn import KeypointRCNNHeads, KeypointRCNNPredictor
from torchvision.models.detection.mask_rcnn import MaskRCNNHeads, MaskRCNNPredictor
from torchvision.models.detection.rpn import RPNHead
from torchvision.models.mobilenetv3 import InvertedResidual
from torchvision.models.resnet import BasicBlock, Bottleneck
from torchvision.ops import (
    Conv2dNormActivation,
    FeaturePyramidNetwork,
    FrozenBatchNorm2d,
    SqueezeExcitation,
)
from torchvision.ops.feature_pyramid_network import LastLevelMaxPool, LastLevelP6P7

from nopad._batches.functions import to_pair
from nopad._graph import Json
from nopad._models.override_checks import find_patched_methods
from nopad._tracing.replay import TracedModule

# These modules are rebuilt by their constructors. Each value lists the argument names.
_LEAF_MODULES: dict[type[nn.Module], str] = {
    nn.Conv2d: (
        "in_channels out_channels kernel_size stride padding dilation groups bias padding_mode"
    ),
    nn.ConvTranspose2d: (
        "in_channels out_channels kernel_size stride padding output_padding groups bias dilation"
    ),
    nn.Linear: "in_features out_features bias",
    nn.BatchNorm2d: "num_features eps momentum affine track_running_stats",
    FrozenBatchNorm2d: "num_features eps",
    nn.GroupNorm: "num_groups num_channels eps affine",
    nn.MaxPool2d: "kernel_size stride padding dilation ceil_mode",
    nn.AdaptiveAvgPool2d: "output_size",
    nn.ReLU: "inplace",
    nn.ReLU6: "inplace",
    nn.Hardswish: "inplace",
    nn.Hardsigmoid: "inplace",
    nn.Flatten: "start_dim end_dim",
    nn.Dropout: "p inplace",
    nn.Identity: "",
    LastLevelMaxPool: "",
    AnchorGenerator: "sizes aspect_ratios",
    DefaultBoxGenerator: "aspect_ratios scales steps clip",
}

# The constructors of these modules would create children, so each is rebuilt as unpickling does:
# without its constructor, from the attributes that its value lists.
_CONTAINERS: dict[type[nn.Module], str] = {
    nn.Sequential: "",
    nn.ModuleList: "",
    Conv2dNormActivation: "out_channels",
    BasicBlock: "stride downsample",
    Bottleneck: "stride downsample",
    InvertedResidual: "use_res_connect out_channels",
    SqueezeExcitation: "",
    IntermediateLayerGetter: "return_layers",
    FeaturePyramidNetwork: "extra_blocks",
    LastLevelP6P7: "use_P5",
    BackboneWithFPN: "out_channels",
    RPNHead: "",
    TwoMLPHead: "",
    FastRCNNPredictor: "",
    FastRCNNConvFCHead: "",
    MaskRCNNHeads: "",
    MaskRCNNPredictor: "",
    KeypointRCNNHeads: "",
    KeypointRCNNPredictor: "up_scale out_channels",
    retinanet.RetinaNetHead: "",
    retinanet.RetinaNetClassificationHead: "num_classes num_anchors BETWEEN_THRESHOLDS",
    retinanet.RetinaNetRegressionHead: "",
    fcos.FCOSHead: "",
    fcos.FCOSClassificationHead: "num_classes num_anchors",
    fcos.FCOSRegressionHead: "",
    ssd.SSDFeatureExtractorVGG: "",
    ssd.SSDHead: "",
    ssd.SSDClassificationHead: "num_columns",
    ssd.SSDRegressionHead: "num_columns",
    ssdlite.SSDLiteFeatureExtractorMobileNet: "",
    ssdlite.SSDLiteHead: "",
    ssdlite.SSDLiteClassificationHead: "num_columns",
    ssdlite.SSDLiteRegressionHead: "num_columns",
}

_ATTRIBUTES = {cls: names.split() for cls, names in (_LEAF_MODULES | _CONTAINERS).items()}
_TYPES = {cls.__name__: cls for cls in _ATTRIBUTES}

# These modules are rebuilt from the config. Here they are only placeholder parents of their layers.
_CONFIG_MODULES = ("rpn", "roi_heads")
TRACED = "Traced"  # The stored type of a module that is rebuilt from its traced graph.


def describe_layers(prefix: str, root: nn.Module) -> list[Json] | None:
    """Return a JSON entry for each module in `root`, or None if those cannot rebuild `root`."""
    if len([*root.parameters()]) != len([*root.named_parameters(remove_duplicate=False)]):
        return None  # The entries cannot express tied weights.
    entries = []
    for name, module in root.named_modules(prefix=prefix, remove_duplicate=False):
        cls = nn.BatchNorm2d if type(module) is nn.SyncBatchNorm else type(module)
        if cls not in _ATTRIBUTES or any(find_patched_methods(module, type(module))):
            return None
        try:
            settings = {key: _read_attribute(module, key) for key in _ATTRIBUTES[cls]}
        except AttributeError:
            return None
        entries.append({"name": name, "type": cls.__name__, "settings": settings})
        with torch.device("meta"):
            rebuilt = _build_layer(entries[-1])
        if _list_tensor_names(rebuilt) != _list_tensor_names(module):
            return None
    return entries


def _list_tensor_names(module: nn.Module) -> set[str]:
    parameters = dict(module.named_parameters(recurse=False))
    return parameters.keys() | dict(module.named_buffers(recurse=False, remove_duplicate=False))


def _read_attribute(module: nn.Module, key: str) -> object:
    if key == "bias":
        return module.bias is not None
    if key == "num_features" and isinstance(module, FrozenBatchNorm2d):
        return len(module.weight)
    value = getattr(module, key)
    if isinstance(module, nn.MaxPool2d | nn.AdaptiveAvgPool2d) and key != "ceil_mode":
        return to_pair(value)
    # An optional child, such as `downsample`, is None here and is set by the child's entry.
    return None if isinstance(value, nn.Module) else value


def build_layers(
    entries: Iterable[Json], graphs: Json, tensors: dict[str, Tensor]
) -> dict[str, nn.Module]:
    """Build the module tree, and return each module by its qualified name."""
    layers: dict[str, nn.Module] = {name: nn.Module() for name in ("", *_CONFIG_MODULES)}
    for entry in entries:
        name = entry["name"]
        if entry["type"] == TRACED:
            layers[name] = TracedModule(name, graphs[name], tensors)
        elif name not in _CONFIG_MODULES:
            # The sizes come from an untrusted file, so nothing is allocated or initialized.
            with torch.device("meta"):
                layers[name] = _build_layer(entry)
        parent, _, key = name.rpartition(".")
        setattr(layers[parent], key, layers[name])
    return layers


def _build_layer(entry: Json) -> nn.Module:
    if entry["type"] not in _TYPES:
        raise ValueError(f"{entry['name']} has the unknown type {entry['type']}")
    cls = _TYPES[entry["type"]]
    settings = {key: entry["settings"][key] for key in _ATTRIBUTES[cls]}
    if cls in _LEAF_MODULES:
        module = cls(**{k: tuple(v) if isinstance(v, list) else v for k, v in settings.items()})
    else:
        module = object.__new__(cls)
        nn.Module.__init__(module)
        vars(module).update(settings)
    if cls is ssd.SSDFeatureExtractorVGG:
        module.scale_weight = nn.Parameter(torch.empty(512))
    return module
