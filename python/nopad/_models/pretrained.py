"""Loads torchvision's COCO models and transformers checkpoints by name."""

from pathlib import Path

import torch
import torchvision

from nopad._models.conversion import from_torchvision
from nopad._models.downloads import explain_download_errors
from nopad._models.model import Model
from nopad._models.query.library import is_transformers_checkpoint
from nopad._models.query.model import load_transformers_model
from nopad._models.wrapped import WrappedModel


def load_named_model(name: str | Path) -> Model | None:
    """Load a transformers checkpoint or torchvision model, or return None for other names."""
    if is_transformers_checkpoint(name):
        return load_transformers_model(str(name))
    is_detector_name = name in torchvision.models.list_models(torchvision.models.detection)
    return load_pretrained(str(name)) if is_detector_name and not Path(name).is_file() else None


def load_pretrained(name: str) -> WrappedModel:
    """Load the weights with torchvision's loader, which checks torch's hub cache first."""
    weights = torchvision.models.get_model_weights(name).DEFAULT
    with explain_download_errors(
        name, f"copy {weights.url} into {torch.hub.get_dir()}/checkpoints"
    ):
        detector = torchvision.models.get_model(name, weights=weights)
    model: WrappedModel = from_torchvision(detector)
    model.class_names = list(weights.meta["categories"])
    return model
