"""COCO's average precision.

The results equal those of pycocotools' `COCOeval`, which visits every pair of a detection and an
object 40 times in Python. This visits only the pairs that overlap enough to match.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from pycocotools import mask as coco_mask
from pycocotools.cocoeval import Params

from nopad._data.labels.types import JsonObject

IouType = Literal["bbox", "segm", "keypoints"]
Record = JsonObject  # an annotation or a detection in COCO's format
Pair = tuple[Record, Record | None]  # a detection, and its matched ground truth or None
Metrics = dict[str, float | None]

# COCO's `maxDets`. There is no limit if an image of the dataset has more objects than this.
MAX_DETECTIONS = {"bbox": 100, "segm": 100, "keypoints": 20}

_PREFIXES = {"bbox": "", "segm": "mask_", "keypoints": "keypoint_"}
_SIZES = ("small", "medium", "large")
IOU_50, _IOU_75 = 0, 5  # indices into COCO's IoU thresholds 0.5:0.05:0.95

# COCO has an OKS sigma for each of its 17 keypoints. Other skeletons use about their mean.
_KEYPOINT_SIGMA = 0.067

# A pair that can match: the indices of a detection and of an object, and their IoU.
_CANDIDATE = np.dtype([("detection", np.int64), ("object", np.int64), ("iou", np.float64)])
_Candidates = NDArray[np.void]


@dataclass
class ClassResult:
    # The shape is [IoU thresholds, recalls, area ranges], with -1 where there is no object.
    precisions: NDArray[np.float64]
    pairs: list[Pair]  # at an IoU of 0.5, without the ignored detections


def evaluate_classes(
    iou_type: IouType, ground_truth: Sequence[Record], detections: Sequence[Record]
) -> dict[int, ClassResult]:
    object_counts = Counter(record["image_id"] for record in ground_truth if not record["iscrowd"])
    exceeds_limit = max(object_counts.values(), default=0) > MAX_DETECTIONS[iou_type]
    max_detections = None if exceeds_limit else MAX_DETECTIONS[iou_type]
    detections_by_class = _group_by(detections, "category_id")
    return {
        label: _evaluate_class(iou_type, objects, detections_by_class[label], max_detections)
        for label, objects in sorted(_group_by(ground_truth, "category_id").items())
    }


def summarize_ap(iou_type: str, results: Iterable[ClassResult]) -> Metrics:
    """Return COCO's AP metrics, averaged over the classes of `results`."""
    size_names = _SIZES[1:] if iou_type == "keypoints" else _SIZES
    # The shape is [classes, IoU thresholds, area ranges]. Area range 0 has all objects.
    table = np.reshape(
        [result.precisions.mean(1) for result in results], (-1, 10, 1 + len(size_names))
    )
    slices = {"AP": table[..., 0], "AP50": table[:, IOU_50, 0], "AP75": table[:, _IOU_75, 0]}
    slices |= {f"AP_{size}": table[..., index] for index, size in enumerate(size_names, 1)}
    means = {name: float(ap[ap >= 0].mean()) for name, ap in slices.items() if (ap >= 0).any()}
    return {_PREFIXES[iou_type] + name: means.get(name) for name in slices}


def _group_by(records: Sequence[Record], key: str) -> defaultdict[int, list[Record]]:
    groups = defaultdict(list)
    for record in records:
        groups[record[key]].append(record)
    return groups


def _evaluate_class(
    iou_type: IouType, objects: list[Record], detections: list[Record], max_detections: int | None
) -> ClassResult:
    params = Params(iou_type)
    ranked: list[Record] = []  # by image, and then by descending score
    for _, records in sorted(_group_by(detections, "image_id").items()):
        ranked += sorted(records, key=lambda record: -record["score"])[:max_detections]
    candidates = _find_candidates(iou_type, objects, ranked, params.iouThrs[0])
    is_crowd = [bool(record["iscrowd"]) for record in objects]
    is_unscored = np.array(is_crowd) | [record.get("num_keypoints") == 0 for record in objects]
    object_areas = np.array([record["area"] for record in objects])
    detection_areas = np.array([record["area"] for record in ranked])
    score_order = np.argsort([-record["score"] for record in ranked], kind="stable")

    precisions = np.full((len(params.iouThrs), len(params.recThrs), len(params.areaRng)), -1.0)
    pairs: list[Pair] = []
    for area_index, (min_area, max_area) in enumerate(params.areaRng):
        is_ignored = is_unscored | (object_areas < min_area) | (object_areas > max_area)
        is_in_range = (detection_areas >= min_area) & (detection_areas <= max_area)
        ordered = _sort_by_preference(candidates, is_ignored)
        for iou_index, min_iou in enumerate(params.iouThrs):
            matches = _match_greedily(ordered[ordered["iou"] >= min_iou], len(ranked), is_crowd)
            is_scored = np.where(matches < 0, is_in_range, ~is_ignored[matches])
            if object_count := np.count_nonzero(~is_ignored):
                is_correct = matches[score_order[is_scored[score_order]]] >= 0
                precisions[iou_index, :, area_index] = _interpolate_precision(
                    is_correct, int(object_count), params.recThrs
                )
            if (area_index, iou_index) == (0, IOU_50):
                pairs = [
                    (ranked[index], objects[matches[index]] if matches[index] >= 0 else None)
                    for index in np.flatnonzero(is_scored)
                ]
    return ClassResult(precisions, pairs)


def _find_candidates(
    iou_type: IouType, objects: list[Record], detections: list[Record], min_iou: float
) -> _Candidates:
    """Return the pairs of a detection and an object of one image with at least `min_iou`."""
    indices: defaultdict[int, tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
    for side, records in enumerate((detections, objects)):
        for index, record in enumerate(records):
            indices[record["image_id"]][side].append(index)
    parts = [np.empty(0, _CANDIDATE)]
    for detection_indices, object_indices in filter(all, indices.values()):
        ious = _compute_ious(
            iou_type,
            [detections[index] for index in detection_indices],
            [objects[index] for index in object_indices],
        )
        rows, columns = np.nonzero(ious >= min_iou)
        part = np.empty(len(rows), _CANDIDATE)
        part["detection"] = np.take(detection_indices, rows)
        part["object"] = np.take(object_indices, columns)
        part["iou"] = ious[rows, columns]
        parts.append(part)
    return np.concatenate(parts)


def _compute_ious(
    iou_type: IouType, detections: list[Record], objects: list[Record]
) -> NDArray[np.float64]:
    """Return [detections, objects]. For a crowd, the union is the detection's own area."""
    if iou_type == "keypoints":
        points = np.reshape(
            [record["keypoints"] for record in detections], (len(detections), -1, 3)
        )
        return np.stack([_compute_oks(points[..., :2], record) for record in objects], axis=1)
    key = "segmentation" if iou_type == "segm" else "bbox"
    shapes: list[Any] = [[record[key] for record in records] for records in (detections, objects)]
    is_crowd: Any = [int(record["iscrowd"]) for record in objects]
    return np.asarray(coco_mask.iou(shapes[0], shapes[1], is_crowd))


def _compute_oks(points: NDArray[np.float64], target: Record) -> NDArray[np.float64]:
    """Return the object keypoint similarities to `target`. `points` is [detections, count, 2]."""
    target_points = np.reshape(target["keypoints"], (-1, 3))
    sigmas = Params("keypoints").kpt_oks_sigmas
    if len(target_points) != len(sigmas):
        sigmas = np.full(len(target_points), _KEYPOINT_SIGMA)
    is_labeled = target_points[:, 2] > 0
    if is_labeled.any():
        offsets, sigmas = (points - target_points[:, :2])[:, is_labeled], sigmas[is_labeled]
    else:  # COCO then measures the distance to the box, enlarged by its own size on each side.
        corner, size = np.reshape(target["bbox"], (2, 2))
        offsets = points - points.clip(corner - size, corner + 2 * size)
    errors = np.square(offsets).sum(2) / (2 * sigmas) ** 2 / (target["area"] + np.spacing(1)) / 2
    similarities: NDArray[np.float64] = np.exp(-errors).mean(1)
    return similarities


def _sort_by_preference(candidates: _Candidates, is_ignored: NDArray[np.bool_]) -> _Candidates:
    """Sort by detection. It prefers a scored object, then a higher IoU, then a later object."""
    objects = candidates["object"]
    keys = (candidates["detection"], is_ignored[objects], -candidates["iou"], -objects)
    return candidates[np.lexsort(keys[::-1])]


def _match_greedily(
    candidates: _Candidates, detection_count: int, is_crowd: list[bool]
) -> NDArray[np.int64]:
    """Return the index of each detection's object, or -1. Only a crowd can match several."""
    matches, is_available = [-1] * detection_count, [True] * len(is_crowd)
    for detection_index, object_index, _ in candidates.tolist():
        if matches[detection_index] < 0 and is_available[object_index]:
            matches[detection_index] = object_index
            is_available[object_index] = is_crowd[object_index]
    return np.array(matches, np.int64)


def _interpolate_precision(
    is_correct: NDArray[np.bool_], object_count: int, recalls: NDArray[np.float64]
) -> NDArray[np.float64]:
    """Return the best precision at or above each of `recalls`. `is_correct` is in score order."""
    correct_counts = np.cumsum(is_correct)
    precisions = correct_counts / (np.arange(1, len(is_correct) + 1) + np.spacing(1))
    envelope = np.maximum.accumulate(np.append(precisions, 0)[::-1])[::-1]
    return envelope[np.searchsorted(correct_counts / object_count, recalls)]
