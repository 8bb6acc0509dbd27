"""YOLO masks match the exporting Ultralytics release, and are equal in every output format."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw
from pycocotools import mask as coco_masks
from torch import nn

import nopad
from commands import data_flags, run_nopad
from query_models import make_smooth_images
from single_level_yolo import decode_output
from tiny_yolo import IMAGE_SIZE, TinyYolo, export_onnx, export_tiny_yolo

pytestmark = pytest.mark.cpu_only

VERSIONS = ["8.4.92", "8.4.93", "8.4.257", "8.4.277"]


@pytest.fixture(scope="module")
def onnx_paths(tmp_path_factory):
    """Map each Ultralytics version to the same ONNX model, with that version in its metadata."""
    directory = tmp_path_factory.mktemp("masks")
    model = onnx.load(export_tiny_yolo(directory / "model.onnx", "segment"))
    for version in VERSIONS:
        onnx.helper.set_model_props(model, {"author": "Ultralytics", "version": version})
        onnx.save(model, directory / f"{version}.onnx")
    return {version: directory / f"{version}.onnx" for version in VERSIONS}


def crop_to_boxes(masks, boxes, pixel_offset=0.0):
    positions = torch.arange(masks.shape[-1]) + pixel_offset
    is_inside = (positions >= boxes[:, :2, None]) & (positions < boxes[:, 2:, None])
    return masks * is_inside[:, 0, None] * is_inside[:, 1, :, None]


@torch.no_grad()
def assert_masks_match_release(detector, image, network_input, version, nms_threshold):
    """Compare the masks of `image` with a reference. The reference runs on `network_input`."""
    (output,), (prototypes,) = TinyYolo("segment")(network_input[None])
    # The channels of `output` are 4 box coordinates, 2 class scores, then mask coefficients.
    expected = decode_output(output[:6], nms_threshold)
    cell_indices = (output[4:6].amax(0) == expected["scores"][:, None]).int().argmax(1)
    logits, boxes = (
        torch.einsum("ck,chw->khw", output[6:, cell_indices], prototypes),
        expected["boxes"],
    )
    if version == "8.4.92":
        logits = crop_to_boxes(logits, boxes / 4)
    logits = F.interpolate(logits[None], (IMAGE_SIZE, IMAGE_SIZE), mode="bilinear")[0]
    if version != "8.4.92":
        logits = crop_to_boxes(logits, boxes, 0.5 if version == "8.4.277" else 0)
    masks = (logits > 0)[logits.amax((1, 2)) > 0]
    actual = detector(image)[0]["masks"][:, 0] > 0.5
    assert actual.shape == masks.shape
    assert (actual != masks).sum() <= 2 < masks.sum() / 1000


@pytest.mark.parametrize("version", VERSIONS)
def test_mask_crop_matches_ultralytics_release(onnx_paths, version):
    detector = nopad.Detector(onnx_paths[version], nms_threshold=0.7)
    (image,) = make_smooth_images([(IMAGE_SIZE, IMAGE_SIZE)])
    assert_masks_match_release(detector, image, image / 255, version, nms_threshold=0.7)


def test_model_format_4_fixture_keeps_mask_and_input_settings():
    detector = nopad.Detector(
        Path(__file__).parents[1] / "fixtures/version_4_yolo_segment.safetensors"
    )
    (image,) = make_smooth_images([(IMAGE_SIZE, IMAGE_SIZE)])
    assert_masks_match_release(
        detector, image, (image.flip(0) / 255 - 0.125) / 0.75, version="8.4.277", nms_threshold=0.5
    )
    assert detector.best_threshold == 0.375  # the stored score threshold with the highest F1


def decode_masks(rle_counts, size):
    encoded = [{"size": size, "counts": rle} for rle in rle_counts]
    return torch.tensor(np.array([coco_masks.decode(rle) for rle in encoded])).bool()


@pytest.mark.parametrize("tile", [0, 96])
@pytest.mark.parametrize("version", ["8.4.92", "8.4.93", "8.4.277"])
def test_rle_masks_match_python_masks(onnx_paths, version, tile):
    sizes = torch.randint(20, 300, (3, 2), generator=torch.Generator().manual_seed(tile)).tolist()
    detector = nopad.Detector(onnx_paths[version], tile=tile, compact_masks=False)
    for image, size in zip(make_smooth_images(sizes), sizes, strict=True):
        expected = detector(image)[0]["masks"][:, 0] > 0.5
        (detections,) = detector.native.detect([image.permute(1, 2, 0).contiguous()])
        assert decode_masks([detection.encode_mask(size) for detection in detections], size).equal(
            expected
        )


class RedSegmenter(nn.Module):
    """Outputs a full-image box for each green grid cell. Its mask is the red channel."""

    def __init__(self):
        super().__init__()
        self.distances, self.classes, self.coefficients = (
            nn.Conv2d(3, count, 32, 32) for count in (4, 1, 2)
        )
        self.prototypes = nn.Conv2d(3, 2, 4, 4)
        for parameter in self.requires_grad_(False).parameters():
            parameter.zero_()
        self.distances.bias += 40
        self.classes.weight[0, 1], self.classes.bias[0] = 20 / 32**2, -15
        self.prototypes.weight[0, 0], self.prototypes.bias[0] = 10 / 4**2, -5
        self.coefficients.bias[0] = 1

    def forward(self, images):
        centers = torch.tensor([[x + 0.5, y + 0.5] for y in range(32) for x in range(32)]).T
        top_left, bottom_right = self.distances(images).flatten(2).chunk(2, 1)
        boxes = 32 * torch.cat(
            [centers + (bottom_right - top_left) / 2, top_left + bottom_right], 1
        )
        outputs = [
            boxes,
            self.classes(images).sigmoid().flatten(2),
            self.coefficients(images).flatten(2),
        ]
        return torch.cat(outputs, 1), self.prototypes(images)


def draw_thin_line(width):
    drawing = Image.new("1", (width, 1024))
    ImageDraw.Draw(drawing).line([(40, 100), (600, 380), (width - 24, 960)], fill=1, width=6)
    gt_mask = torch.tensor(np.array(drawing))
    image = torch.zeros(3, 1024, width, dtype=torch.uint8)
    image[0], image[1, 512:544, 864:896] = 255 * gt_mask, 255
    return image, gt_mask


def compute_iou(mask_a, mask_b):
    return (mask_a & mask_b).sum() / (mask_a | mask_b).sum()


@pytest.fixture(scope="module")
def segmenter_path(tmp_path_factory):
    path, example_input = (
        tmp_path_factory.mktemp("thin") / "model.onnx",
        torch.zeros(1, 3, 1024, 1024),
    )
    return export_onnx(RedSegmenter(), path, example_input, metadata={"names": "['crack']"})


def test_thin_mask_is_preserved_in_json_and_evaluation(segmenter_path, tmp_path):
    image, gt_mask = draw_thin_line(1024)
    Image.fromarray(image.permute(1, 2, 0).numpy()).save(image_path := tmp_path / "a.png")
    run_nopad(
        "detect", "--model", segmenter_path, image_path, "--json", tmp_path / "detections.json"
    )
    (entry,) = json.loads((tmp_path / "detections.json").read_text())[0]["detections"]
    assert compute_iou(decode_masks([entry["mask"]["counts"]], [1024, 1024])[0], gt_mask) > 0.85

    rle_counts = coco_masks.encode(np.asfortranarray(gt_mask.byte().numpy()))["counts"].decode()
    annotation = {"image_id": 1, "category_id": 1, "bbox": [0, 0, 1024, 1024]}
    document = {
        "images": [{"id": 1, "file_name": "a.png"}],
        "categories": [{"id": 1, "name": "crack"}],
        "annotations": [
            annotation | {"segmentation": {"size": [1024, 1024], "counts": rle_counts}}
        ],
    }
    annotations_path = data_flags(tmp_path, document)[-1]
    metrics = nopad.evaluate(segmenter_path, images=tmp_path, annotations=annotations_path)
    assert metrics["mask_AP75"] == pytest.approx(1)


@pytest.mark.parametrize("compact_masks", [False, None])
def test_thin_mask_is_preserved_across_tiles(segmenter_path, compact_masks):
    image, gt_mask = draw_thin_line(1792)
    (result,) = nopad.Detector(segmenter_path, tile=1024, compact_masks=compact_masks)(image)
    if compact_masks is None:
        result["masks"] = nopad.ops.paste_masks(result["box_masks"], result["boxes"], gt_mask.shape)
    assert compute_iou((result["masks"][:, 0] > 0.5).any(0), gt_mask) > 0.8
