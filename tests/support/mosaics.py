"""Inputs for tests of tiled detection: a mosaic of annotated images, and single detections."""

import json

import numpy as np
import torch
from PIL import Image

from nopad import _C


def write_mosaic(image_directory, coco, output_directory, width=4000):
    """Pack the unscaled images of `coco` into one mosaic.jpg, and write its labels to val.json."""
    origins, x, y, height = {}, 0, 0, 0
    for image in coco["images"]:
        if x + image["width"] > width:
            x, y = 0, height
        origins[image["id"]] = (x, y)
        x, height = x + image["width"], max(height, y + image["height"])
    mosaic = Image.new("RGB", (width, height), "gray")
    for image in coco["images"]:
        mosaic.paste(Image.open(image_directory / image["file_name"]), origins[image["id"]])
    mosaic.save(output_directory / "mosaic.jpg", quality=95)
    annotations = []
    for annotation in coco["annotations"]:
        (left, top), (x, y, *size) = origins[annotation["image_id"]], annotation["bbox"]
        ids = {"id": annotation["id"], "category_id": annotation["category_id"], "image_id": 1}
        annotations.append(ids | {"bbox": [left + x, top + y, *size]})
    mosaic_coco = {"images": [{"id": 1, "file_name": "mosaic.jpg"}], "annotations": annotations}
    mosaic_coco["categories"] = coco["categories"]
    (output_directory / "val.json").write_text(json.dumps(mosaic_coco))


def make_detection(box, score, label, box_mask=(), keypoints=()):
    """Return a `_C.Detection`. `keypoints` is a sequence of (x, y, score)."""
    points = torch.tensor(np.array(keypoints)).reshape(-1, 3)
    fields = {"boxes": box, "scores": score, "labels": label, "box_masks": box_mask}
    fields |= {"keypoints": points, "keypoints_scores": points[:, 2]}
    tensors = {key: torch.as_tensor(value)[None] for key, value in fields.items()}
    return _C.unpack_detections(tensors)[0]
