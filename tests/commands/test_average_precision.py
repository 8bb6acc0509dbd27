"""Compares the matches and precisions of random detections with those of pycocotools."""

import copy
import random

import numpy as np
import pytest
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from nopad._evaluation.coco_eval import MAX_DETECTIONS, evaluate_classes

IMAGE_SIZE, IMAGE_COUNT, CLASS_COUNT = 256, 3, 2


def make_record(rng, keypoint_count):
    """Return a record on a coarse grid, so that IoUs tie, and areas lie on the ranges' bounds."""
    x, y = rng.choices([0, 8, 16], k=2)
    width, height = rng.choice([(24, 24), (32, 32), (32, 48), (64, 48), (96, 96), (96, 128)])
    box = np.array([[x, y, width, height]], float)
    keypoints = []
    for index in range(keypoint_count):
        keypoints += [x + index + rng.choice([0, 1, 3]), y + rng.choice([0, 2, 90]), 2]
    return {
        "image_id": rng.randrange(IMAGE_COUNT),
        "category_id": rng.randrange(CLASS_COUNT),
        "bbox": box[0].tolist(),
        "area": width * height,
        "segmentation": coco_mask.frPyObjects(box, IMAGE_SIZE, IMAGE_SIZE)[0],
        "keypoints": keypoints,
    }


def make_object(rng, iou_type, keypoint_count):
    record = make_record(rng, keypoint_count) | {"iscrowd": rng.random() < 0.15}
    if iou_type == "keypoints":
        labeled_fraction = rng.choice([0, 0.3, 1])
        labeled = [rng.random() < labeled_fraction for _ in range(keypoint_count)]
        record["keypoints"][2::3] = [2 * is_labeled for is_labeled in labeled]
        record["num_keypoints"] = sum(labeled)
    return record


def run_pycocotools(iou_type, objects, detections, keypoint_count):
    datasets = [COCO(), COCO()]
    for coco, records in zip(datasets, (objects, detections), strict=True):
        size = {"height": IMAGE_SIZE, "width": IMAGE_SIZE}
        coco.dataset = {
            "images": [{"id": index, **size} for index in range(IMAGE_COUNT)],
            "categories": [{"id": index} for index in range(CLASS_COUNT)],
            "annotations": copy.deepcopy(records),
        }
        coco.createIndex()
    evaluator = COCOeval(*datasets, iou_type)
    evaluator.params.maxDets = [MAX_DETECTIONS[iou_type]]
    if keypoint_count != 17:
        evaluator.params.kpt_oks_sigmas = np.full(keypoint_count, 0.067)
    evaluator.evaluate()
    evaluator.accumulate()
    return evaluator


def get_matched_ids(evaluator, label):
    """Return (detection id, object id or 0) at an IoU of 0.5, for objects of any size."""
    return [
        (detection_id, object_id)
        for image in filter(None, evaluator.evalImgs)
        if image["category_id"] == label and image["aRng"] == evaluator.params.areaRng[0]
        for detection_id, object_id, is_ignored in zip(
            image["dtIds"], image["dtMatches"][0], image["dtIgnore"][0], strict=True
        )
        if not is_ignored
    ]


@pytest.mark.parametrize(
    ("iou_type", "keypoint_count"), [("bbox", 0), ("segm", 0), ("keypoints", 17), ("keypoints", 4)]
)
def test_matches_and_precisions_equal_pycocotools(iou_type, keypoint_count):
    rng = random.Random(0)
    for object_count, detection_count in [
        (1, 0),
        (2, 3),
        (9, 5),
        (20, 40),
        (30, 40),
        (20, 700),
    ] * 2:
        objects = [make_object(rng, iou_type, keypoint_count) for _ in range(object_count)]
        detections = [
            make_record(rng, keypoint_count) | {"score": rng.randrange(20) / 20}
            for _ in range(detection_count)
        ]
        for index, record in enumerate([*objects, *detections]):
            record["id"] = index + 1
        evaluator = run_pycocotools(iou_type, objects, detections, keypoint_count)
        results = evaluate_classes(iou_type, objects, detections)
        assert results.keys() == {record["category_id"] for record in objects}
        for label, result in results.items():
            expected = evaluator.eval["precision"][:, :, label, :, 0]
            np.testing.assert_array_equal(result.precisions, expected)
            matched_ids = [
                (detection["id"], match["id"] if match else 0) for detection, match in result.pairs
            ]
            assert matched_ids == get_matched_ids(evaluator, label)
