"""The metadata that the ONNX importer adds: attribution, and the settings that it guessed."""

import json
from functools import cache

from nopad import _C

# The keys of an ONNX file's metadata that are copied into the model file.
ATTRIBUTION_KEYS = ("author", "date", "description", "docs", "license", "version")

COCO_NAMES_WARNING = (
    "the model's 80 classes have no names, so they get COCO's; to override them, pass "
    "--class-names, or class_names in Python"
)


@cache
def get_coco_names() -> tuple[str, ...]:
    """Return COCO's 80 class names in id order, which is the order of YOLO labels."""
    # torchvision is slow to import, and a model with its own class names does not need it.
    from torchvision.models.detection import FasterRCNN_ResNet50_FPN_Weights

    _, *names = FasterRCNN_ResNet50_FPN_Weights.COCO_V1.meta["categories"]
    return tuple(name for name in names if name != "N/A")


def read_assumptions(file: _C.ModelFile) -> list[str]:
    """Return which of "input_range", "channel_order" and "class_names" the importer assumed."""
    return list(json.loads(file.metadata.get("assumptions", "[]")))
