"""Counts true positives, false positives and false negatives by threshold, at an IoU of 0.5."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray
from pycocotools import mask as coco_mask

from nopad._evaluation.coco_eval import Pair, Record

LabelPair = tuple[int | None, int | None]  # the true and the predicted label; None is background

THRESHOLDS = np.arange(1000) / 1000  # the score thresholds at which metrics are computed


class PrCurve:
    """Precision, recall and F1 of the detections that score above each of THRESHOLDS."""

    def __init__(self, pairs: Sequence[Pair], object_count: int) -> None:
        def count_above(scores: list[float]) -> NDArray[np.intp]:
            return len(scores) - np.searchsorted(np.sort(scores), THRESHOLDS, "right")

        self.detection_counts = count_above([detection["score"] for detection, _ in pairs])
        true_positives = count_above([detection["score"] for detection, target in pairs if target])
        self.object_count = object_count
        self.precision = true_positives / np.maximum(self.detection_counts, 1)
        self.recall = true_positives / max(object_count, 1)
        self.f1 = 2 * true_positives / np.maximum(self.detection_counts + object_count, 1)

    def find_best_index(self) -> int | None:
        """Return the middle of the threshold range with the best F1, which generalizes best."""
        if not self.f1.any():
            return None
        # Thresholds under the lowest score are skipped: the model has dropped such detections.
        counts = self.detection_counts
        lowest_index = int(np.flatnonzero(counts == counts[0])[-1])
        first_index = lowest_index + int(self.f1[lowest_index:].argmax())
        last_index = int(np.flatnonzero(counts == counts[first_index])[-1])
        return (first_index + last_index + 1) // 2

    def get_metrics(self, index: int | None) -> dict[str, float | None]:
        index = index or 0
        return {
            "precision": float(self.precision[index]) if self.detection_counts[index] else None,
            "recall": float(self.recall[index]) if self.object_count else None,
            "F1": float(self.f1[index]) if self.object_count else None,
        }


@dataclass
class MatchResult:
    """The detections and objects of one image at one score threshold."""

    true_positives: list[Record] = field(default_factory=list)
    false_negatives: list[Record] = field(default_factory=list)
    false_positives: list[Record] = field(default_factory=list)

    @property
    def error_count(self) -> int:
        return len(self.false_negatives) + len(self.false_positives)


def match_detections(
    pairs: Sequence[Pair], objects: Sequence[Record], threshold: float
) -> dict[int, MatchResult]:
    images: dict[int, MatchResult] = defaultdict(MatchResult)
    kept = [(detection, target) for detection, target in pairs if detection["score"] > threshold]
    matched = {id(target) for _, target in kept}
    for detection, target in kept:
        image = images[detection["image_id"]]
        if target:
            image.true_positives.append(detection)
        else:
            image.false_positives.append(detection)
    for target in objects:
        if id(target) not in matched:
            images[target["image_id"]].false_negatives.append(target)
    return dict(images)


def compute_confusion_matrix(images: dict[int, MatchResult]) -> Counter[LabelPair]:
    counts: Counter[LabelPair] = Counter()
    for image in images.values():
        counts.update((record["category_id"],) * 2 for record in image.true_positives)
        false_negatives = list(image.false_negatives)
        for detection in sorted(image.false_positives, key=lambda record: -record["score"]):
            boxes = [target["bbox"] for target in false_negatives]
            ious = np.ravel(coco_mask.iou([detection["bbox"]], boxes, [0] * len(boxes)))
            confused = false_negatives.pop(ious.argmax()) if ious.max(initial=0) >= 0.5 else {}
            counts[confused.get("category_id"), detection["category_id"]] += 1
        counts.update((target["category_id"], None) for target in false_negatives)
    return counts
