"""The torchvision classes that nopad wraps. Each wrapper subclasses the class that it wraps."""

from typing import TypeAlias

from torchvision.models.detection import FCOS, FasterRCNN, RetinaNet
from torchvision.models.detection.ssd import SSD

OneStage: TypeAlias = RetinaNet | FCOS | SSD
TorchvisionModel: TypeAlias = FasterRCNN | OneStage
