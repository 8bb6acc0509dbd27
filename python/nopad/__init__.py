"""Object detection on batches of differently sized images, with no padding."""

from nopad import _torch_check  # noqa: F401  # isort: skip

from importlib import import_module
from typing import TYPE_CHECKING

from nopad import ops
from nopad._batches.box_batch import BoxBatch
from nopad._batches.image_batch import ImageBatch
from nopad._batches.token_batch import TokenBatch
from nopad._detector import Detector
from nopad._images.drawing import draw
from nopad._images.inputs import find_images, read_image
from nopad._network import Network
from nopad._supervision import to_supervision

if TYPE_CHECKING:
    from nopad._evaluation.evaluation import evaluate
    from nopad._models.conversion import from_torchvision, to_torchvision
    from nopad._models.query.model import from_transformers
    from nopad._models.rcnn import RCNN
    from nopad._models.targets import collate
    from nopad._serialization.files import load, save
    from nopad._training.api import train

__all__ = [
    "RCNN",
    "BoxBatch",
    "Detector",
    "ImageBatch",
    "Network",
    "TokenBatch",
    "collate",
    "draw",
    "evaluate",
    "find_images",
    "from_torchvision",
    "from_transformers",
    "load",
    "ops",
    "read_image",
    "save",
    "to_supervision",
    "to_torchvision",
    "train",
]

# {name: module}. They are imported lazily, because they need libraries that inference does not.
# torchvision alone takes as long to import as torch.
_LAZY_IMPORTS = {
    "RCNN": "nopad._models.rcnn",
    "collate": "nopad._models.targets",
    "evaluate": "nopad._evaluation.evaluation",
    "from_torchvision": "nopad._models.conversion",
    "from_transformers": "nopad._models.query.model",
    "load": "nopad._serialization.files",
    "save": "nopad._serialization.files",
    "to_torchvision": "nopad._models.conversion",
    "train": "nopad._training.api",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _LAZY_IMPORTS:
            raise AttributeError(f"module 'nopad' has no attribute {name!r}")
        return getattr(import_module(_LAZY_IMPORTS[name]), name)

    def __dir__() -> list[str]:
        return [*globals(), *_LAZY_IMPORTS]
