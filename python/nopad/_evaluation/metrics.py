"""Computes the metrics of a detector on a dataset."""

import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from nopad import _C
from nopad._data.labels import Annotation, Id, LabeledDataset
from nopad._data.labels.masks import to_rle
from nopad._data.labels.types import JsonObject
from nopad._detector import Detector
from nopad._evaluation.class_mapping import describe_assumed_match, match_classes
from nopad._evaluation.coco_eval import (
    IOU_50,
    MAX_DETECTIONS,
    ClassResult,
    IouType,
    Metrics,
    Pair,
    Record,
    evaluate_classes,
    summarize_ap,
)
from nopad._evaluation.error_analysis import THRESHOLDS, MatchResult, PrCurve, match_detections
from nopad._evaluation.inference import make_record, predict_dataset
from nopad._utils.distributed import DistributedContext


@dataclass
class Evaluation:
    """The metrics of the classes in both model and dataset. Labels are the model's indices."""

    dataset: LabeledDataset
    means: Metrics = field(default_factory=dict)  # the AP metrics, averaged over classes
    names: dict[int, str] = field(default_factory=dict)  # label -> class name
    classes: dict[int, Metrics] = field(default_factory=dict)  # label -> metrics of that class
    curves: dict[int, NDArray[np.float64]] = field(default_factory=dict)  # precision at 101 recalls
    pr_curve: PrCurve = field(default_factory=lambda: PrCurve([], 0))
    threshold: float | None = None  # the score threshold with the best F1 over all objects
    images: dict[int, MatchResult] = field(default_factory=dict)  # by image index, at `threshold`
    milliseconds: dict[str, float] = field(default_factory=dict)  # per image, by --precision

    def to_json(self) -> JsonObject:
        classes = {self.names[label]: row for label, row in self.classes.items()}
        best = self.pr_curve.get_metrics(self.pr_curve.find_best_index())
        result: JsonObject = self.means | best
        result |= {"threshold": self.threshold, "classes": classes}
        if self.milliseconds:
            result["milliseconds"] = self.milliseconds
        return result


def evaluate_detector(
    detector: Detector, dataset: LabeledDataset, world: DistributedContext
) -> Evaluation:
    """Detect on all ranks, and compute the metrics on rank 0. Other ranks get empty results."""
    label_by_id = match_classes(detector.native, dataset)
    if selected := detector.selected_labels:
        label_by_id = {id: label for id, label in label_by_id.items() if label in selected}
        if not label_by_id:
            names = [detector.class_names[label] for label in selected]
            raise ValueError(f"{dataset.source} has none of the selected classes: {names}")
    object_counts = (
        sum(item.category in label_by_id for item in image.annotations) for image in dataset.images
    )
    native = detector.native.for_measuring_ap(max(object_counts, default=0))  # low score threshold
    detections = predict_dataset([native], dataset, world)[0].records
    if not world.is_main_process:
        return Evaluation(dataset)
    return evaluate_predictions(native, dataset, label_by_id, detections)


def evaluate_predictions(
    native: _C.Detector,
    dataset: LabeledDataset,
    label_by_id: dict[Id, int],
    detections: Sequence[Record],
) -> Evaluation:
    items = [
        (index, item)
        for index, image in enumerate(dataset.images)
        for item in image.annotations
        if item.category in label_by_id
    ]
    iou_types: list[IouType] = ["bbox"]
    if native.has_masks() and any(item.mask for _, item in items):
        iou_types.append("segm")
    if dataset.keypoint_count and dataset.keypoint_count == native.keypoint_count():
        iou_types.append("keypoints")
    names = dict(
        sorted({label: dataset.categories[id] for id, label in label_by_id.items()}.items())
    )
    evaluation = Evaluation(dataset, names=names, classes={label: {} for label in names})
    for iou_type in iou_types:
        ground_truth = [
            _make_ground_truth(iou_type, index, item, label_by_id[item.category], dataset)
            for index, item in items
        ]
        results = evaluate_classes(iou_type, ground_truth, detections)
        evaluation.means |= summarize_ap(iou_type, results.values())
        for label, row in evaluation.classes.items():
            row |= summarize_ap(iou_type, [results[label]] if label in results else [])
        if iou_type == "bbox":
            _add_error_analysis(evaluation, results, ground_truth, detections)
    _warn_of_too_few_detections(items, detections, dataset)
    return evaluation


def _add_error_analysis(
    evaluation: Evaluation,
    results: dict[int, ClassResult],
    ground_truth: Sequence[Record],
    detections: Sequence[Record],
) -> None:
    pairs: dict[int, list[Pair]] = {label: [] for label in evaluation.names}
    for detection in detections:  # every detection of a class without objects is a false positive
        if detection["category_id"] in pairs and detection["category_id"] not in results:
            pairs[detection["category_id"]].append((detection, None))
    pairs |= {label: result.pairs for label, result in results.items()}
    objects = [item for item in ground_truth if not item["iscrowd"]]
    object_counts = Counter(item["category_id"] for item in objects)
    all_pairs = [pair for class_pairs in pairs.values() for pair in class_pairs]
    evaluation.pr_curve = PrCurve(all_pairs, len(objects))
    best = evaluation.pr_curve.find_best_index()
    evaluation.threshold = _get_threshold(best)
    evaluation.images = match_detections(all_pairs, objects, evaluation.threshold or 0)
    for label, row in evaluation.classes.items():
        pr_curve = PrCurve(pairs[label], object_counts[label])
        threshold = _get_threshold(pr_curve.find_best_index())
        row |= {
            "objects": object_counts[label],
            **pr_curve.get_metrics(best),
            "threshold": threshold,
        }
        if object_counts[label]:
            evaluation.curves[label] = results[label].precisions[IOU_50, :, 0]


def _get_threshold(index: int | None) -> float | None:
    return None if index is None else float(THRESHOLDS[index])


def _warn_of_too_few_detections(
    items: Sequence[tuple[int, Annotation]], detections: Sequence[Record], dataset: LabeledDataset
) -> None:
    object_counts = Counter(index for index, item in items if not item.is_crowd)
    max_count = max(Counter(record["image_id"] for record in detections).values(), default=0)
    for index, count in object_counts.most_common(1):
        if count > max_count >= MAX_DETECTIONS["bbox"]:
            _warn(
                dataset,
                f"{dataset.images[index].file.name} has {count} objects, but the model gave no "
                f"image more than {max_count} detections: use --tile or, unless a transformer's "
                "queries are the limit, raise --detections-per-image",
            )


def count_scored_objects(detector: _C.Detector, dataset: LabeledDataset) -> int:
    label_by_id = match_classes(detector, dataset)
    items = (item for image in dataset.images for item in image.annotations)
    return sum(item.category in label_by_id and not item.is_crowd for item in items)


def check_evaluable(detector: _C.Detector, dataset: LabeledDataset) -> None:
    """Raise ValueError if `detector` cannot be evaluated, and warn of labels that are ignored."""
    if detector.has_rotated_boxes():
        raise ValueError("the model gives rotated boxes, which nopad cannot score")
    label_by_id = match_classes(detector, dataset)
    if unknown := [name for id, name in dataset.categories.items() if id not in label_by_id]:
        _warn(dataset, f"skipped {len(unknown)} x a class that the model lacks: {unknown[:5]}")
    if assumption := describe_assumed_match(detector, dataset):
        _warn(dataset, assumption)
    items = [item for image in dataset.images for item in image.annotations]
    if 2 * (crowd_count := sum(item.is_crowd for item in items)) > len(items):
        _warn(dataset, f"{crowd_count} x a crowd, which is not scored without --crowds-as-objects")
    keypoint_counts = detector.keypoint_count(), dataset.keypoint_count
    if 0 not in keypoint_counts and keypoint_counts[0] != keypoint_counts[1]:
        _warn(
            dataset,
            f"keypoints are not scored: {keypoint_counts[1]} per object, not {keypoint_counts[0]}",
        )


def _warn(dataset: LabeledDataset, text: str) -> None:
    print(f"{dataset.source}: {text}", file=sys.stderr)


def _make_ground_truth(
    iou_type: str, image_index: int, item: Annotation, label: int, dataset: LabeledDataset
) -> Record:
    record: Record = make_record(image_index, label, item.box) | {"iscrowd": item.is_crowd}
    if item.area is not None:
        record["area"] = item.area
    if iou_type == "segm":
        # An object without a mask is ignored, as a crowd is.
        x1, y1, x2, y2 = item.box
        mask = item.mask or [[x1, y1, x2, y1, x2, y2, x1, y2]]
        record["segmentation"] = to_rle(mask, dataset.images[image_index].size)
        record["iscrowd"] |= not item.mask
    elif iou_type == "keypoints":
        points = item.keypoints or [0] * 3 * dataset.keypoint_count
        record["keypoints"] = points
        record["num_keypoints"] = sum(visibility > 0 for visibility in points[2::3])
    return record
