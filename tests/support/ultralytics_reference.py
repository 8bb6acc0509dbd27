"""Exports models with Ultralytics, and saves the results of its `predict` on the `.pt` file.

It runs as a program, since importing Ultralytics patches torch and Pillow. Each argument after the
directory is a JSON list: a config name, the export's arguments and, optionally, the class count.
"""

import json
import os
import sys
from pathlib import Path

DIRECTORY = Path(sys.argv[1])
os.environ |= {
    "YOLO_OFFLINE": "true",
    "YOLO_AUTOINSTALL": "false",
    "YOLO_CONFIG_DIR": str(DIRECTORY),
}

import torch  # noqa: E402
from torch import nn  # noqa: E402
from ultralytics import YOLO, settings  # noqa: E402
from ultralytics.nn.tasks import yaml_model_load  # noqa: E402

IMAGES = torch.load(DIRECTORY / "images.pt")
IMAGE_SIZE = max(IMAGES[0].shape)


@torch.no_grad()
def write_weights(file, config, class_count=3):
    """Save random weights, calibrated on the images so that they detect a few dozen objects."""
    torch.manual_seed(0)
    yolo = YOLO(f"{config}.yaml")
    model = yolo.model = type(yolo.model)(
        yaml_model_load(f"{config}.yaml"), nc=class_count, verbose=False
    )
    model.names = dict(enumerate(["cat", "café", "cup", *map(str, range(3, class_count))]))
    model.args, model.task = {}, yolo.task
    for norm in (module for module in model.modules() if isinstance(module, nn.BatchNorm2d)):
        norm.momentum = 1
        norm.weight.uniform_(0.3, 0.6)
        norm.bias.uniform_(0.2, 0.8)

    def make_calibration_hook(name):
        def hook(conv, inputs):
            mean, std = 0, 1
            if "cv3" in name:  # The class branch.
                mean, std = -3 if class_count == 3 else -6.5, 1.1
            elif "cv2" in name:  # The box branch.
                mean, std = 1.5, 0.7
            conv.bias.zero_()
            conv.weight.normal_()
            conv.weight *= std / conv.forward(*inputs).std((0, 2, 3))[:, None, None, None]
            conv.bias += mean - conv.forward(*inputs).mean((0, 2, 3))
            if "cv2" in name and len(conv.bias) > 4:
                conv.bias -= torch.arange(16).repeat(4) / 2

        return hook

    head = model.model[-1]
    convs = ((name, module) for name, module in head.named_modules() if type(module) is nn.Conv2d)
    hooks = [
        conv.register_forward_pre_hook(make_calibration_hook(name))
        for name, conv in convs
        if conv.bias is not None
    ]
    resized = [
        nn.functional.interpolate(image[None] / 255, (IMAGE_SIZE, IMAGE_SIZE)) for image in IMAGES
    ]
    model.train()(torch.cat(resized))
    for hook in hooks:
        hook.remove()
    torch.save({"model": model.eval(), "train_args": {"task": yolo.task}}, file)


def to_nopad_result(result):
    if result.obb is not None:
        boxes, fields = result.obb, {"rotated_boxes": result.obb.xywhr}
    else:
        boxes, fields = result.boxes, {}
    if result.masks is not None:  # The masks include the letterbox padding.
        (height, width), masks = result.orig_shape, result.masks.data
        top, left = (masks.shape[1] - height) // 2, (masks.shape[2] - width) // 2
        fields["masks"] = masks[:, None, top : top + height, left : left + width].bool()
    if result.keypoints is not None:
        fields["keypoints"] = result.keypoints.data
    return fields | {"boxes": boxes.xyxy, "scores": boxes.conf, "labels": boxes.cls.long()}


def main():
    settings.update(sync=False)
    for index, (config, export, *class_count) in enumerate(map(json.loads, sys.argv[2:])):
        write_weights(file := DIRECTORY / f"{index}.pt", config, *class_count)
        YOLO(file).export(format="onnx", imgsz=IMAGE_SIZE, **export)
        options = {
            key: export[key] for key in ("conf", "iou", "agnostic_nms", "max_det") if key in export
        }
        options |= {"nms": False} if export.get("nms") is False else {}
        arrays = (image.permute(1, 2, 0).flip(2).contiguous().numpy() for image in IMAGES)
        model = YOLO(file)
        results = [
            model.predict(image, imgsz=IMAGE_SIZE, verbose=False, **options)[0] for image in arrays
        ]
        torch.save(list(map(to_nopad_result, results)), DIRECTORY / f"{index}.predictions")


main()
