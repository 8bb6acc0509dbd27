"""Small nopad models of each architecture in `FAMILIES`, and input batches for them."""

import torch

import nopad
from dense_models import make_dense_model
from models import make_random_images, make_random_targets, make_small_rcnn

FAMILIES = (
    "rcnn",
    "retinanet",
    "fcos",
    "ssd",
    "detr",
    "deformable",
    "rt_detr_v2",
    "d_fine",
    "rf_detr",
)


def make_wrapped_model(family):
    if family == "rcnn":
        torchvision_model = make_small_rcnn(
            stages=(1, 2),
            heads=("mask", "keypoint"),
            min_size=40,
            max_size=140,
            box_detections_per_img=5,
        )
        return nopad.from_torchvision(torchvision_model)
    if family in ("retinanet", "fcos", "ssd"):
        torchvision_model = make_dense_model(family)
        torchvision_model.transform.min_size, torchvision_model.transform.max_size = (40,), 140
        return nopad.from_torchvision(torchvision_model)
    from query_models import make_processor, make_transformers_model

    return nopad.from_transformers(
        make_transformers_model(family), make_processor(family), min_size=64, max_size=200
    )


def make_ragged_batch(count, device="cpu"):
    """Return uint8 images with two objects each, and their targets. The first two images'
    feature maps differ in size at every level, which avoids the fast path for equal sizes."""
    sizes = [(50, 170), *((75 + 2 * index, 50) for index in range(count - 1))]
    images = make_random_images(sizes)
    targets = [
        {key: value.to(device) for key, value in target.items()}
        for target in make_random_targets(images, [2] * count)
    ]
    return [(image * 255).to(device, torch.uint8) for image in images], targets
